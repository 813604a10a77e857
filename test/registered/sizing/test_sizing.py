"""The sizes that SGLang's own code arrives at with our hooks in it, from real architectures."""

import logging
import math
import sys
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.arg_groups import model_override_base
from sglang.srt.server_args import ServerArgs
from sglang.test.ci.ci_register import register_cpu_ci

from support.capabilities import CHARGES_POOLS_FOR_THE_REQUEST_TABLE, needs
from support.inputs import configs
from unified_cache.engine.flags import flag_of
from unified_cache.launch.dry_run import launched
from unified_cache.launch.line import LaunchError
from unified_cache.launch.pool_sizes import size_pools
from unified_cache.names import BACKEND
from unified_cache.sizing import choice, report
from unified_cache.sizing.budget import STATE_RATIO, WINDOW_RATIO, slot_bytes_of
from unified_cache.sizing.sharing import SHARING_VARIABLE, SIZING_VARIABLE

register_cpu_ci(est_time=25, suite="unit")

MEMORY = 16 << 30
SHARED = "--enable-unified-memory"
PLAIN = {"rope_type": "default", "rope_theta": 10000.0}
DRAFTS = """
    --speculative-algorithm NEXTN --speculative-num-steps 3 --speculative-eagle-topk 1
    --speculative-num-draft-tokens 4
"""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    window, long, state = (tmp_path_factory.mktemp("model") for _ in range(3))
    return {
        "window": configs.window_model(window),
        "long": configs.window_model(long, max_position_embeddings=1 << 20, rope_parameters=PLAIN),
        "state": configs.state_model(state),
    }


@pytest.fixture
def start(models, monkeypatch):
    monkeypatch.setenv(SHARING_VARIABLE, "0")

    def start(model, flags="", cache=BACKEND):
        line = ["--model-path", models[model], "--page-size", "64", *flags.split()]
        with launched(line, cache) as configurator:
            pools = size_pools(configurator, MEMORY)
            start.choice, start.cost = choice.chosen(), slot_bytes_of(configurator)
            start.log = start.choice and report.describe(start.choice)
        return pools

    return start


@pytest.mark.parametrize(("model", "gain"), [("window", 1.3), ("state", 1.15)])
def test_separate_pools_move_memory_to_kv(start, model, gain):
    stock = start(model, cache=None)
    assert start.choice is None
    ours = start(model)
    assert ours.sizes.tokens > gain * stock.sizes.tokens
    assert 0.999 * MEMORY < ours.sizes.bytes_at(start.cost) <= MEMORY
    assert (start.choice.ours.sizes, start.choice.stock.sizes) == (ours.sizes, stock.sizes)
    assert start.choice.ours.room >= 128
    assert ours.rows == stock.rows, "a crowd of short requests would lose its batch"
    for fact in (ours.sizes, stock.sizes, f"room for {start.choice.ours.room} running"):
        assert str(fact) in start.log


@pytest.mark.parametrize("model", ["window", "state"])
def test_the_flags_in_the_log_give_stock_the_same_pools(start, model):
    ours = start(model).sizes
    ((name, value),) = start.choice.ratios.items()
    assert f"{flag_of(name)} {value}" in start.log
    assert start(model, f"{flag_of(name)} {value}", cache=None).sizes == ours


def test_the_table_of_rows_does_not_grow_with_kv(start):
    """SGLang would add rows that its budget does not pay for."""
    stock = start("long", cache=None).rows
    assert start("long", "--swa-full-tokens-ratio 0.05", None).rows > stock
    assert start("long").rows == stock


@pytest.mark.parametrize("model", ["window", "state"])
@pytest.mark.parametrize("limit", [1, 16, 200])
def test_a_limit_is_sized_for(start, model, limit):
    assert start(model, f"--max-running-requests {limit}").rows == limit
    assert start.choice.ratios
    assert start.choice.ours.room == limit


def test_drafts_keep_their_memory_and_their_batch(start):
    stock, ours = start("state", DRAFTS, None), start("state", DRAFTS)
    assert ours.rows == stock.rows == 48
    assert ours.sizes.tokens > stock.sizes.tokens
    assert ours.sizes.bytes_at(start.cost) <= stock.sizes.bytes_at(start.cost) + start.cost.states


def test_a_limit_that_is_out_of_reach_is_named(start):
    flags = "--max-running-requests 4000"
    stock, ours = start("state", flags, cache=None), start("state", flags)
    assert ours.sizes == stock.sizes
    assert (ours.rows, stock.rows) == (ours.sizes.states // 4, ours.sizes.states // 5)
    assert "--max-running-requests would take too much from FULL" in start.log


@pytest.mark.parametrize(("head_dim", "sized"), [(64, True), (128, False)])
def test_a_draft_that_sglang_undercharges_does_not_grow(start, tmp_path, head_dim, sized):
    draft = configs.draft_model(tmp_path, head_dim)
    flags = f"{DRAFTS.replace('NEXTN', 'EAGLE')} --speculative-draft-model-path {draft}"
    assert (start("window", flags, cache=None) != start("window", flags)) is sized
    assert ("the draft model's KV" not in start.log) is sized


@pytest.mark.parametrize("model", ["window", "state"])
def test_shared_memory_raises_no_alarm(start, model):
    start(model, SHARED)
    assert "share one memory" in start.log


@needs(CHARGES_POOLS_FOR_THE_REQUEST_TABLE)
def test_a_table_of_long_rows_leaves_shared_memory_to_the_pools(start, monkeypatch):
    stock, ours = start("long", SHARED, None), start("long", SHARED)
    assert stock.rows > 2000
    assert ours.rows == 128
    assert stock.sizes.bytes_at(start.cost) < 0.51 * MEMORY
    assert ours.sizes.bytes_at(start.cost) > 0.96 * MEMORY
    assert "room for 128 running requests" in start.log
    assert f"a table for {stock.rows:,}" in start.log
    assert start("window", SHARED).sizes.bytes_at(start.cost) > 0.98 * MEMORY
    for flags in ("--max-running-requests 1000", "--max-total-tokens 100000"):
        assert start("long", f"{SHARED} {flags}") == start("long", f"{SHARED} {flags}", None)
    monkeypatch.setenv(SIZING_VARIABLE, "0")
    assert start("long", SHARED) == stock


def test_ranks_take_the_largest_ratios_and_the_fewest_rows(monkeypatch):
    def all_reduce(values, *_):
        values.copy_(values.maximum(torch.tensor([0.25, math.inf, -2470])))

    ranks = SimpleNamespace(launch_world_size=2, world_group=SimpleNamespace(cpu_group=None))
    for name, value in {"get_parallel": ranks, "ep_joiner_of": False}.items():
        monkeypatch.setattr(choice, name, lambda *_, value=value: value)
    monkeypatch.setattr(choice, "get_server_args", lambda: ServerArgs(model_path=""))
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "all_reduce", all_reduce)
    own = {WINDOW_RATIO: 0.125, STATE_RATIO: 0.5}
    assert choice._agree(own, 2536) == ({WINDOW_RATIO: 0.25}, 2470)


@pytest.mark.parametrize(
    ("model", "flags", "reason"),
    [
        ("window", "--swa-full-tokens-ratio 0.8", "--swa-full-tokens-ratio is given"),
        ("window", "--max-total-tokens 100000", "--max-total-tokens is given"),
        ("window", "--chunked-prefill-size -1", "whole prompts"),
        ("state", "--mamba-full-memory-ratio 0.9", "--mamba-full-memory-ratio is given"),
        ("state", "--max-mamba-cache-size 900", "--max-mamba-cache-size is given"),
        (
            "window",
            "--disaggregation-mode decode --disaggregation-decode-enable-radix-cache",
            "a decode server",
        ),
    ],
)
def test_where_sglang_keeps_its_sizes_the_log_says_why(start, model, flags, reason):
    assert start(model, flags, cache=None) == start(model, flags)
    assert "keep SGLang's sizes" in start.log
    assert reason in start.log


@pytest.mark.parametrize("flags", ["--disaggregation-mode prefill", "--enable-hierarchical-cache"])
def test_prefill_servers_and_host_tiers_are_sized_too(start, flags):
    assert start("window", flags).sizes == start("window").sizes


def test_a_ratio_that_the_model_sets_wins(start, monkeypatch):
    declared = model_override_base._MODEL_OVERRIDE_FNS
    own = [*declared["GptOssForCausalLM"], lambda *_: {"swa_full_tokens_ratio": 0.5}]
    monkeypatch.setitem(declared, "GptOssForCausalLM", own)
    assert start("window", cache=None) == start("window")
    assert "a ratio of its own" in start.log


def test_the_variable_turns_sizing_off(start, monkeypatch):
    monkeypatch.setenv(SIZING_VARIABLE, "0")
    assert start("state", cache=None) == start("state")
    assert SIZING_VARIABLE in start.log
    monkeypatch.setenv(SIZING_VARIABLE, "maybe")
    with pytest.raises(LaunchError, match=f"{SIZING_VARIABLE} is 'maybe'"):
        start("state")


def test_a_fault_in_sizing_leaves_sglangs_sizes(start, monkeypatch):
    monkeypatch.setattr(choice, "wanted_sizes", lambda *_: 1 / 0)
    assert start("state", cache=None) == start("state")
    assert "sizing failed (division by zero)" in start.log


def test_a_hook_that_did_not_run_is_reported_by_every_rank(caplog):
    with caplog.at_level(logging.WARNING):
        report.report(None, leads=False)
    assert "THE POOLS WERE NOT SIZED" in caplog.text


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
