"""With the flag alone, a real server shares one memory, is exact there, and hits as replayed."""

import json
import sys

import pytest
from click.testing import CliRunner
from sglang.test.ci.ci_register import register_cpu_ci

from support.servers.kl import OUR_CACHE
from support.servers.operations import read_metrics
from unified_cache.cpu.exact import ExactModel
from unified_cache.cpu.server import CpuServer
from unified_cache.tools.cli import main
from unified_cache.tools.client import Client
from unified_cache.tools.conversations import play, write_turns
from unified_cache.tools.exactness import matches_oracle

register_cpu_ci(est_time=120, suite="nightly")

FLAGS = "--chunked-prefill-size 256 --max-running-requests 4 --enable-metrics --dtype float32"
TRACKED = "--mamba-radix-cache-strategy extra_buffer --mamba-track-interval 32"
MEMORY = 512 << 10
"""With DP attention, that is little more than the longest request needs."""
LAUNCHES = {
    "windows": ("SFSF", ""),
    "states": ("MFMF", TRACKED),
    "two ranks": ("MFMF", f"{TRACKED} --page-size 16 --tp-size 2"),
    "DP attention": ("SFSF", "--tp-size 2 --attn-dp-size 2"),
}


def cache_info(client):
    info = client.server_info()
    return info.get("unified_cache") or info["internal_states"][0]["unified_cache"]


@pytest.mark.parametrize("launch", LAUNCHES)
def test_the_flag_alone_shares_and_is_exact_under_eviction(launch, tmp_path):
    pattern, more = LAUNCHES[launch]
    model, recording = ExactModel(pattern, context_length=2048), tmp_path / "traffic.jsonl"
    flags, is_alone = f"{FLAGS} {more}".split(), "--tp-size" not in more
    env = {"UNIFIED_CACHE_RECORD": str(recording)} if is_alone else {}
    with CpuServer(model, [*OUR_CACHE, *flags], memory=MEMORY, env=env) as server:
        client = Client(server.url, timeout=120)
        assert cache_info(client)["shared_memory"]
        # A replay cannot repeat how requests overlapped, which moves the hits in so small a memory.
        turns, at_once = write_turns(120, users=24), 1 if is_alone else 4
        played = list(play(client, turns, concurrency=at_once, logprobs=True))
        assert read_metrics(server.url)["evicted_tokens_total"] > 0
        client.flush()  # only an idle server can, and that looks for leaks
    assert [at for at, turn in enumerate(played) if not matches_oracle(model, turn)] == []
    assert server.log().count("SHARED_MEMORY=0 undoes that") == 1 + (launch == "DP attention")
    hits = sum(turn.reply.cached_tokens for turn in played)
    assert hits > 0
    if is_alone:
        options = f"replay {recording} --memory {MEMORY}B --only unified-cache --json --".split()
        line = ["--model-path", str(model.save(tmp_path / "model")), *flags]
        replayed = json.loads(CliRunner().invoke(main, [*options, *line]).stdout)["caches"]
        assert replayed["unified-cache"]["shared"]
        rate = hits / sum(len(turn.prompt) for turn in played)
        assert replayed["unified-cache"]["hit_rate"] == pytest.approx(rate, abs=0.03)


def test_the_variable_keeps_the_pools_separate():
    env = {"UNIFIED_CACHE_SHARED_MEMORY": "0"}
    model = ExactModel("SFSF", context_length=2048)
    with CpuServer(model, [*OUR_CACHE, *FLAGS.split()], memory=MEMORY, env=env) as server:
        assert not cache_info(Client(server.url))["shared_memory"]
    assert "do not share one memory, since UNIFIED_CACHE_SHARED_MEMORY is 0" in server.log()


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
