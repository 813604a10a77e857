"""The warnings that name a flag and a value, on pools that we have sized."""

import logging
import re
import sys
from contextlib import contextmanager

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.in_process.scheduler import serving, text
from support.in_process.traffic import traffic
from unified_cache.metrics import monitor
from unified_cache.sizing.choice import Choice
from unified_cache.sizing.rule import Needs, ServerPools, Sizes

register_cpu_ci(est_time=15, suite="unit")

EVERYTHING = 1 << 30
WINDOWS = {"window": 32, "usual_window_tokens": 160, "most_window_tokens": 162}


@pytest.fixture
def sized(monkeypatch, caplog):
    """A scheduler whose pools count as our choice, where stock's would run ten times as many."""

    @contextmanager
    def sized(shape, rows, room, **settings):
        has_state = shape == "mamba"
        cost = Sizes(1, 0, 100) if has_state else Sizes(1, 1)
        needs = Needs(
            slot_bytes=cost,
            context=1024,
            **{"states_per_request": 5} if has_state else WINDOWS | {"prefill_tokens": 512},
        )
        ours = Sizes(65536, 0, 5 * rows) if has_state else Sizes(65536, 160 * room + 512)
        stock = Sizes(20000, 0, 50 * rows) if has_state else Sizes(40000, 32000)
        splits = (
            ServerPools(ours, rows, room),
            ServerPools(stock, 10 * rows if has_state else rows, 10 * room),
        )
        monkeypatch.setattr(monitor, "chosen", lambda: Choice({"ratio": 1}, (), *splits, needs))
        sizes = ours._asdict() | {"window": 32, "chunk": 256, "page": 1, "max_running": rows}
        with caplog.at_level(logging.WARNING), traffic(None, shape=shape, **sizes | settings) as it:
            yield it

    return sized


def submit(server, prompt, output):
    server.submit(prompt, text(output)).req.time_stats.set_wait_queue_entry_time()


def advice(caplog):
    return [line for line in caplog.messages if line.startswith("unified-cache")]


LIMITS = {"states": ("mamba", 4, 4), "windows": ("swa", 64, 4)}


@pytest.mark.parametrize("limit", LIMITS.values(), ids=LIMITS)
def test_requests_that_wait_for_our_limit_get_a_higher_one(sized, caplog, limit):
    with sized(*limit) as server:
        for number in range(130):
            submit(server, text(100), 40 + number % 7)
        server.run()
    (line,) = advice(caplog)
    assert "sized for 4 running requests" in line
    assert 8 <= int(re.search(r"--max-running-requests (\d+)", line)[1]) <= 40


@pytest.mark.parametrize("limit", LIMITS.values(), ids=LIMITS)
def test_a_batch_that_fits_is_no_cause_for_it(sized, caplog, limit):
    with sized(*limit) as server:
        for _ in range(33):
            for _ in range(4):
                submit(server, text(100), 5)
            server.run()
    assert advice(caplog) == []


def test_nor_is_the_operators_own_limit(sized, caplog):
    with sized(*LIMITS["states"], server_args={"max_running_requests": 4}) as server:
        for _ in range(130):
            submit(server, text(100), 5)
        server.run()
    assert advice(caplog) == []


def keep_losing(server, pool):
    prompt = text(70)
    for _ in range(65):
        server.serve(prompt)
        server.engine.evict(**{pool: EVERYTHING})


def test_kv_misses_beside_unused_room_suggest_a_lower_limit(sized, caplog):
    with sized("mamba", 128, 128) as server:
        keep_losing(server, "full")
    assert "set --max-running-requests 2 " in advice(caplog)[0]


@pytest.mark.parametrize(
    ("pool", "flags", "remedy"),
    [
        ("window", {"swa_full_tokens_ratio": 0.05}, "Raise --swa-full-tokens-ratio to 0.1."),
        ("state", {"mamba_full_memory_ratio": 0.5}, "Raise --max-mamba-cache-size to 97."),
        ("full", {"max_total_tokens": 8192}, "Raise --max-total-tokens to 16384."),
        (
            "full",
            {"mem_fraction_static": 0.88},
            "Raise --mem-fraction-static to 0.91 if the GPU has room, or lower"
            " --swa-full-tokens-ratio to 0.4 or --max-mamba-cache-size to 43.",
        ),
    ],
)
def test_misses_in_one_pool_get_a_flag_and_a_value(caplog, pool, flags, remedy):
    with (
        caplog.at_level(logging.WARNING),
        serving(policy=None, shape="swa+mamba", server_args=flags) as server,
    ):
        keep_losing(server, pool)
    assert remedy in advice(caplog)[0]


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
