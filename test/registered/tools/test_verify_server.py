"""`unified-cache verify` against a real server, sound and with a planted stale state."""

import json
import os
import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.capabilities import SPLITS_PREFILL_AT_A_FORK
from support.commands import UNIFIED_CACHE, run
from support.servers.kl import OUR_CACHE
from support.servers.planted import STALE_STATE, Faults
from unified_cache.cpu.exact import ExactModel
from unified_cache.cpu.server import CpuServer
from unified_cache.tools.client import Client

register_cpu_ci(est_time=90, suite="nightly")

KEY = "key-of-the-test-server"
MODEL = ExactModel("MSFMSF")
CHUNK, GRID = 256, 32


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return Faults(tmp_path_factory.mktemp("plugin"))


@pytest.fixture(scope="module")
def server(faults):
    flags = f"--api-key {KEY} --page-size 16 --mamba-track-interval {GRID}"
    flags += f" --chunked-prefill-size {CHUNK} --mamba-radix-cache-strategy extra_buffer"
    flags += " --max-mamba-cache-size 160"  # so that nothing is evicted
    with CpuServer(MODEL, [*OUR_CACHE, *flags.split()], env=faults.env) as server:
        yield server


def verify(server, *options, key=KEY):
    command = ["verify", "--url", server.url, "--window", str(MODEL.window), *options]
    done = run(*UNIFIED_CACHE, *command, env={**os.environ, "SGLANG_API_KEY": key})
    assert KEY not in done.stdout + done.stderr
    return done


def test_a_sound_server_passes_and_keeps_what_it_had_cached(server):
    client, prompt = Client(server.url, KEY), list(range(300, 400))
    client.generate(prompt, 1)

    done = verify(server, "--json", "--threshold", "1e-9")

    assert done.returncode == 0, done.stdout + done.stderr
    result = json.loads(done.stdout)
    assert result["server"]["cache"] == "unified-cache"
    assert result["sizes"]["not_crossed"] == []
    rows = result["requests"]
    assert rows[0]["prompt_tokens"] > CHUNK
    assert rows[2]["cached_tokens"] > rows[0]["prompt_tokens"], "it resumes inside the reply"
    assert {row["kind"] for row in rows if row["cached_tokens"]} == {
        "follow-up",
        "edited message",
        "shared prompt",
        "repeated prompt",
    }
    # If a prompt has one state, that keeps a margin on a new server.
    assert client.generate(prompt, 1).cached_tokens == (96 if SPLITS_PREFILL_AT_A_FORK else 80)


def test_a_second_run_starts_cold_and_prints_a_table(server):
    done = verify(server, "--api-key", KEY, key="")

    assert done.returncode == 0, done.stdout + done.stderr
    opening = next(line for line in done.stdout.splitlines() if line.startswith("long opening"))
    assert opening.split()[3] == "0"
    assert "PASS" in done.stdout
    print(done.stdout)


@pytest.mark.parametrize(("key", "refused"), [("", "the request"), ("wrong", "the API key")])
def test_the_key_is_needed(server, key, refused):
    done = verify(server, key=key)
    assert done.returncode == 2
    assert f"refused {refused}" in done.stderr


def test_a_stale_state_fails_and_is_blamed_on_the_cache(server, faults):
    with faults.planted(STALE_STATE):
        done = verify(server)

    assert done.returncode == 1, done.stdout + done.stderr
    assert "Suspect the cache" in done.stdout
    print(done.stdout)


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
