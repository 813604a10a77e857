"""Real servers divide their memory as `replay` says, and the flag alone gains hits."""

import json
import re
import sys

import httpx
import pytest
from click.testing import CliRunner
from sglang.test.ci.ci_register import register_cpu_ci

from support.capabilities import CHARGES_POOLS_FOR_THE_REQUEST_TABLE, needs
from support.inputs.traces import row, write_trace
from support.servers.crowding import HOST_TIER
from support.servers.kl import OUR_CACHE
from support.servers.oracles import assert_matches_exact_model
from unified_cache.cpu.exact import ExactModel
from unified_cache.cpu.server import CpuServer
from unified_cache.tools.cli import main
from unified_cache.tools.client import Client
from unified_cache.tools.conversations import PlayedTurn
from unified_cache.tools.exactness import matches_oracle
from unified_cache.traces.reader import read_trace
from unified_cache.traces.workload import Workload

register_cpu_ci(est_time=160, suite="nightly")

MODEL = ExactModel("MSSSSF", context_length=2048, mamba_chunk_size=64)
MEMORY = 28 << 20
FLAGS = [
    *("--page-size", "64", "--chunked-prefill-size", "512", "--dtype", "float32"),
    *("--mamba-radix-cache-strategy", "extra_buffer"),
]
USERS = 30


@pytest.fixture
def trace(tmp_path):
    """Conversations that take turns, and together outgrow stock's FULL pool."""
    firsts = range(0, 10 * USERS, 10)
    rows = [row(1100, 2, [first, first + 1, first + 2]) for first in firsts]
    rows += [row(1300, 2, [first, first + 1, first + 3]) for first in firsts]
    return write_trace(tmp_path, rows)


@pytest.fixture
def replay(trace, tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_MAMBA_CONV_DTYPE", "float32")  # as in CPU mode

    def replay(cache, *flags):
        options = f"--memory {MEMORY}B --concurrency 1 --only {cache} --json".split()
        line = ["--model-path", MODEL.save(tmp_path / "model"), *FLAGS, *flags]
        result = CliRunner().invoke(main, list(map(str, ["replay", trace, *options, "--", *line])))
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout)["caches"][cache]

    return replay


def launch(*flags, model=MODEL, **options):
    return CpuServer(model, [*FLAGS, *flags], memory=MEMORY, **options)


def built_pools(server):
    """Each rank's, from the lines that SGLang itself logs."""
    tokens = re.findall(r"full_layer_tokens=(\d+), swa_layer_tokens=(\d+)", server.log())
    states = re.findall(r"max_mamba_cache_size: (\d+)", server.log()) or [None] * len(tokens)
    return [
        {"tokens": int(full), "window_tokens": int(window), "states": state and int(state)}
        for (full, window), state in zip(tokens, states, strict=True)
    ]


def hit_rate(server, trace):
    client, turns = Client(server.url), []
    for pieces, _ in Workload(read_trace(trace)):
        prompt = [1 + (97 * piece + at * (piece + 31)) % 509 for at, piece in enumerate(pieces)]
        turns.append(PlayedTurn(prompt, client.generate(prompt, 2, logprobs=True)))
    assert all(matches_oracle(MODEL, turn) for turn in turns)
    hits = sum(turn.reply.cached_tokens for turn in turns)
    return hits / sum(len(turn.prompt) for turn in turns)


def test_the_flag_alone_hits_more_than_stock_and_as_replayed(trace, replay):
    rates = {}
    for cache, flags in (("unified-cache", OUR_CACHE), ("stock", ())):
        with launch(*flags) as server:
            rates[cache] = hit_rate(server, trace)
        replayed = replay(cache)
        assert built_pools(server) == [replayed["pools"]]
        assert rates[cache] == pytest.approx(replayed["hit_rate"], abs=0.03)
        assert server.log().count("unified-cache: sized the pools") == bool(flags)
    assert rates["unified-cache"] > rates["stock"] + 0.2


def send_a_crowd(server, size):
    """In one call, so that all arrive together."""
    crowd = {
        "input_ids": [[1 + number % 500, 7, 1 + number // 500] for number in range(size)],
        "sampling_params": {"max_new_tokens": 24, "temperature": 0, "ignore_eos": True},
    }
    reply = httpx.post(f"{server.url}/generate", json=crowd, timeout=300, trust_env=False)
    assert len(reply.json()) == size


def test_separate_pools_run_as_large_a_crowd_as_stocks():
    model = ExactModel("MF", context_length=2048, mamba_chunk_size=64)
    env = {"UNIFIED_CACHE_SHARED_MEMORY": "0"}
    with CpuServer(model, [*FLAGS, *OUR_CACHE], memory=2 << 20, env=env) as server:
        (line,) = re.findall("sized the pools to .*", server.log())
        room, stocks = map(int, re.findall(r"room for ([\d]+) running", line.replace(",", "")))
        send_a_crowd(server, 2 * room)
    assert room == stocks > 128
    assert f"max_running_requests={room}," in server.log()
    assert "requests waited" not in server.log()


@needs(CHARGES_POOLS_FOR_THE_REQUEST_TABLE)
def test_shared_memory_gets_a_smaller_table_and_a_crowd_is_told():
    model = ExactModel("MF", mamba_chunk_size=64)
    with CpuServer(model, [*FLAGS, *OUR_CACHE], memory=128 << 20) as server:
        assert_matches_exact_model(Client(server.url), model, turns=4)
        send_a_crowd(server, 3 * 128)
    assert "share one memory, with room for 128 running requests" in server.log()
    assert "max_running_requests=128," in server.log()
    assert "sized for 128 running requests" in server.log()
    assert int(re.search(r"set --max-running-requests (\d+)", server.log())[1]) > 128


TYPED = "--swa-full-tokens-ratio", "0.7", "--max-mamba-cache-size", "900"


@pytest.mark.parametrize(
    ("flags", "env"), [(TYPED, {}), ((), {"UNIFIED_CACHE_SIZE_POOLS": "0"})], ids=["typed", "off"]
)
def test_typed_flags_and_the_variable_give_sglangs_sizes(replay, flags, env):
    with launch(*OUR_CACHE, *flags, env=env) as server:
        assert built_pools(server) == [replay("stock", *flags)["pools"]]
        assert "the pools keep SGLang's sizes" in server.log()


@pytest.mark.parametrize(
    ("pattern", "flags"),
    [("MSSSSF", ["--tp-size", 2, *HOST_TIER]), ("MSSFMSFF", ["--pp-size", 2])],
    ids=["tensor-host", "pipeline"],
)
def test_ranks_get_equal_pools(pattern, flags):
    """The two stages hold different layers, and alone would choose differently."""
    model = ExactModel(pattern, context_length=2048, mamba_chunk_size=64)
    with launch(*OUR_CACHE, *flags, "--max-running-requests", 8, model=model) as server:
        assert_matches_exact_model(Client(server.url, timeout=120), model, turns=8)
    sizes = re.findall(r"SWAKVPool .*swa size: (\d+), full size: (\d+)", server.log())
    states = re.findall(r"max_mamba_cache_size: (\d+)", server.log())
    assert len(sizes) == len(states) == 2
    assert len(set(sizes)) == len(set(states)) == 1
    assert int(sizes[0][0]) < 0.4 * int(sizes[0][1])
    assert server.log().count("unified-cache: sized the pools") == 1


def test_speculation_on_sized_pools(tmp_path):
    model = ExactModel("SSSF", context_length=2048)
    drafts = f"""
        --speculative-algorithm EAGLE --speculative-eagle-topk 1 --speculative-num-steps 3
        --speculative-num-draft-tokens 4 --speculative-draft-model-path {model.save_draft(tmp_path)}
        --chunked-prefill-size 512
    """
    with CpuServer(model, [*OUR_CACHE, *drafts.split()], memory=MEMORY) as server:
        assert_matches_exact_model(Client(server.url), model, turns=8)
    assert re.search(r"sized the pools to .*?room for 48 running", server.log())


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
