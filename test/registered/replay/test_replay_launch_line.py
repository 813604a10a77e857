"""`unified-cache replay TRACE --memory SIZE -- FLAGS`."""

import json
import logging
import os
import sys

import pytest
from click.testing import CliRunner
from sglang.test.ci.ci_register import register_cpu_ci

from support.capabilities import CHECKS_SHARED_BUDGET_FIRST, OVERADMITS_ON_SHARED_MEMORY
from support.inputs import configs
from support.inputs.traces import conversations, long_prompts, row, write_trace
from unified_cache.tools.cli import main

register_cpu_ci(est_time=20, suite="unit")

TOO_LITTLE_MEMORY = "cannot fit ONE" if CHECKS_SHARED_BUDGET_FIRST else "Not enough GPU memory"


@pytest.fixture
def replay(tmp_path):
    trace = write_trace(tmp_path, conversations(12, 2))
    models = {
        "window": configs.window_model(tmp_path / "window"),
        "state": configs.state_model(tmp_path / "state"),
    }

    def replay(model, options, flags=""):
        line = ["--model-path", models.get(model, model), "--page-size", "64", *flags.split()]
        words = ["replay", str(trace), *options.split(), "--", *line]
        return CliRunner().invoke(main, words, catch_exceptions=False)

    return replay


def caches(result):
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)["caches"].values()


TIGHT = "--memory 200MiB --concurrency 2"
SMALL_BATCH = "--chunked-prefill-size 512 --max-running-requests 2"


def test_each_cache_gets_its_servers_pools(replay, monkeypatch):
    assert [c["shared"] for c in caches(replay("window", f"{TIGHT} --json"))] == [True, False]
    monkeypatch.setenv("UNIFIED_CACHE_SHARED_MEMORY", "0")
    environment, handlers = dict(os.environ), logging.getLogger().handlers[:]
    ours, stock = caches(replay("window", f"{TIGHT} --json", SMALL_BATCH))
    # SGLang's ratio of 0.8, at 2 KiB per FULL token and 10 KiB per window token.
    assert stock["pools"] == {"tokens": 20480, "window_tokens": 16384, "states": None}
    assert ours["pools"]["tokens"] > 2 * 20480
    assert 2 * ours["pools"]["tokens"] + 10 * ours["pools"]["window_tokens"] <= 200 << 10
    assert ours["mean_running"] == stock["mean_running"] == 2
    assert (dict(os.environ), logging.getLogger().handlers) == (environment, handlers)


@pytest.mark.parametrize("model", ["window", "state"])
def test_a_store_is_played_in_a_row_of_its_own(replay, model):
    def with_storage(option, flags=""):
        line = f"{SMALL_BATCH} --max-total-tokens 4096 --max-mamba-cache-size 16 {flags}"
        *others, stored = caches(
            replay(model, f"{TIGHT} --json --only unified-cache {option}", line)
        )
        assert [other["storage"] for other in others] == [None]
        return stored["hit_tokens"] - others[0]["hit_tokens"], stored["storage"]

    gain, counts = with_storage("--storage unlimited")
    assert 0 < counts["hit_tokens"] < counts["read_bytes"] < counts["written_bytes"]
    assert gain >= counts["hit_tokens"]
    assert with_storage("--storage 1MiB")[0] < gain
    launched = "--enable-hierarchical-cache --hicache-ratio 2 --hicache-storage-backend mooncake"
    assert with_storage("", launched)[1] == counts


def test_the_table_shows_both_splits(replay):
    table = replay("window", TIGHT, SMALL_BATCH).stdout
    assert "stock: 20,480 FULL tokens, 16,384 SWA tokens" in table
    assert "unified-cache: " in table
    assert "Running" in table


def test_requests_beyond_the_servers_limit_wait(replay):
    options = "--memory 1GiB --concurrency 12 --json"
    for cache in caches(replay("state", options, "--max-mamba-cache-size 15")):
        assert (cache["pools"]["states"], cache["pools"]["window_tokens"]) == (15, None)
        assert cache["mean_running"] == 3


def test_shared_memory_holds_what_the_split_cannot(replay):
    options = "--memory 320MiB --concurrency 1 --only unified-cache --json"
    flags = "--chunked-prefill-size 2048 --swa-full-tokens-ratio 0.05 --max-running-requests 1"
    (split,) = caches(replay("window", options, flags))
    (shared,) = caches(replay("window", options, f"{flags} --enable-unified-memory"))
    assert shared["hit_tokens"] > split["hit_tokens"] + 4 * 1280


def test_a_policy_in_the_line_reaches_the_caches_that_have_it(replay):
    def policies(options, flags):
        result = replay("state", f"--memory 1GiB --requests 2 --json {options}", flags)
        return [cache["policy"] for cache in caches(result)]

    assert policies("", "") == ["adaptive", "lru"]
    assert policies("", "--radix-eviction-policy lru") == ["lru", "lru"]
    assert policies("", "--radix-eviction-policy frequency") == ["frequency", "lru"]
    assert policies("--policy lfu", "--radix-eviction-policy slru") == ["lfu", "slru"]


def test_a_host_tier_in_the_line_is_played(replay, monkeypatch):
    monkeypatch.setenv("UNIFIED_CACHE_SHARED_MEMORY", "0")  # as a host tier has it
    options = f"{TIGHT} --only unified-cache --json"
    (device,) = caches(replay("window", options, SMALL_BATCH))
    host = f"{SMALL_BATCH} --enable-hierarchical-cache --hicache-ratio 8"
    (with_host,) = caches(replay("window", options, host))
    assert with_host["hit_tokens"] == 12 * 1280 > device["hit_tokens"]


def test_our_result_stands_when_a_request_is_too_long_for_stock(replay, tmp_path):
    write_trace(tmp_path, [row(512 * 50, 1, list(range(50)))] * 2)
    result = replay("window", "--memory 200MiB --concurrency 1", SMALL_BATCH)
    rows = [line.split() for line in result.stdout.splitlines()]
    assert (result.exit_code, ["stock", "failed"] in rows) == (0, True)
    assert any(cells[:2] == ["unified-cache", "adaptive"] for cells in rows)
    assert "does not fit in 20,480 FULL tokens" in " ".join(result.stdout.split())
    assert replay("window", "--memory 200MiB --only stock", SMALL_BATCH).exit_code == 2


def test_our_result_stands_when_stock_runs_out_of_shared_memory(replay, tmp_path):
    """Either it admits too much, or its table of requests takes the memory."""
    write_trace(tmp_path, long_prompts())
    flags = "--enable-unified-memory --chunked-prefill-size 4096"
    result = replay("state", "--memory 200MiB --concurrency 12 --json", flags)
    assert result.exit_code == 0, result.stderr
    found = json.loads(result.stdout)
    assert (list(found["caches"]), list(found["failures"])) == (["unified-cache"], ["stock"])
    said = (
        "stock would have stopped: SGLang has"
        if OVERADMITS_ON_SHARED_MEMORY
        else "stock has no result"
    )
    assert found["failures"]["stock"].startswith(said)


def test_what_a_replay_leaves_out_is_said(replay):
    options = "--memory 1GiB --requests 2 --only stock"
    assert "played" not in replay("state", options).stderr
    flags = "--dp-size 2 --context-length 1000 --prefill-max-requests 1"
    warnings = replay("state", options, flags).stderr
    for note in ("one of the 2 replicas", "over 1,000 tokens", "--prefill-max-requests is not"):
        assert note in warnings


@pytest.mark.parametrize("model", ["window", "state"])
def test_without_the_radix_cache_nothing_hits(replay, model):
    result = replay(model, "--memory 1GiB --concurrency 1 --json", "--disable-radix-cache")
    assert [cache["hit_tokens"] for cache in caches(result)] == [0, 0]


@pytest.mark.parametrize(
    ("model", "options", "flags", "cause"),
    [
        ("state", "", "", "give both --memory"),
        ("state", "--memory 1GiB --tokens 9000", "", "settles --tokens"),
        ("state", "--memory 1GiB", "--no-such-flag", "unrecognized arguments: --no-such-flag"),
        ("state", "--memory 1GiB", "--tp-size x\x1b[2J", "--tp-size"),
        ("state", "--memory 1GiB", "--config /no/such.yaml", "such.yaml"),
        ("state", "--memory 1GiB", "--enable-lmcache", "--enable-lmcache"),
        ("state", "--memory 1GiB", "--tp-size 3", "3"),
        ("window", "--memory 1GiB", "--tp-size 3", "3 ranks cannot share 8 attention heads"),
        ("window", "--memory 900TiB", "", "more than this machine has"),
        ("window", "--memory 1GiB --stock-checkpoint-level 3", "", "with mamba states"),
        ("state", "--memory 1GiB", "--disaggregation-mode prefill", "--disaggregation-mode"),
        ("state", "--memory 1MiB", "", TOO_LITTLE_MEMORY),
        ("window", "--memory 20MiB", "--swa-full-tokens-ratio 0.8", "does not fit"),
        ("./nowhere", "--memory 1GiB", "", "a folder with a config.json"),
    ],
)
def test_a_line_that_cannot_be_played_is_refused_with_the_cause(
    replay, model, options, flags, cause
):
    result = replay(model, options, flags)
    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in result.stderr.splitlines()[-1]
    assert "\x1b" not in result.stderr


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
