"""Every prompt token is a hit, or missed for one reason."""

import logging
import re
import sys
from argparse import ArgumentParser
from collections import Counter

import pytest
from sglang.srt.environ import envs
from sglang.srt.server_args import ServerArgs
from sglang.test.ci.ci_register import register_cpu_ci

from support.in_process.engine import WITHOUT_ADMISSION
from support.in_process.host import serving_with_host
from support.in_process.points import prompt_point, resumable
from support.in_process.scheduler import follow_up, serving, text
from unified_cache.core.history.misses import REASONS, short_pool
from unified_cache.core.tree.node import key_of
from unified_cache.engine.request import notes_of
from unified_cache.replay.settings import SHAPES

register_cpu_ci(est_time=25, suite="unit")

EVERYTHING = 1 << 20


def shared_length(first, second):
    pairs = list(zip(first, second, strict=False))
    return next((at for at, (one, other) in enumerate(pairs) if one != other), len(pairs))


def why(request):
    return {r: n for r, n in zip(REASONS, notes_of(request.req).misses, strict=True) if n}


def past_its_point(server, length):
    """The misses of a known prompt that are the price of its margin."""
    tokens = resumable(server, length) - prompt_point(server, length)
    return {"no_checkpoint": tokens} if tokens else {}


@pytest.mark.parametrize(("eagle", "computed"), [(False, 1), (True, 2)])
def test_a_new_prompt_and_the_same_again(eagle, computed, policy):
    with serving(policy=policy, eagle=eagle) as server:
        prompt = text(100)
        assert why(server.serve(prompt)) == {"never_seen": 100 - computed, "alignment": computed}
        assert why(server.serve(prompt)) == {"alignment": computed}


@pytest.mark.parametrize("shape", ["full", "swa", "mamba"])
def test_the_last_page_of_a_known_prompt_is_alignment(shape, policy):
    with serving(policy=policy, shape=shape, page=16) as server:
        prompt = text(128 + 10)
        server.serve(prompt)
        assert why(server.serve(prompt)) == {"alignment": 10, **past_its_point(server, 138)}


@pytest.mark.parametrize(
    ("shape", "pool", "reason"),
    [
        ("full", "full", "kv_evicted"),
        ("swa", "window", "window_evicted"),
        ("mamba", "state", "state_evicted"),
        ("swa+mamba", "full", "kv_evicted"),
        ("swa+mamba", "window", "window_evicted"),
        ("swa+mamba", "state", "state_evicted"),
    ],
)
def test_an_evicted_turn_is_put_down_to_the_pool_that_was_short(policy, shape, pool, reason):
    with serving(policy=policy, shape=shape) as server:
        first = server.serve(text(192))
        server.evict(**{pool: EVERYTHING})
        second = server.serve(follow_up(first, 100))
        evicted = {reason: prompt_point(server, 192), **past_its_point(server, 192)}
        assert why(second) == {**evicted, "never_seen": 100, "alignment": 1}


def test_an_evicted_prompt_sent_again_is_put_down_to_its_window(policy):
    with serving(policy=policy, shape="swa") as server:
        first = server.serve(text(200))
        server.evict(window=EVERYTHING)
        assert why(server.serve(first.prompt)) == {"window_evicted": 199, "alignment": 1}


def test_a_hit_on_the_host_is_no_miss(policy):
    with serving_with_host("write_through", policy=policy, shape="swa+mamba") as server:
        first = server.serve(text(192))
        server.link.finish()
        server.evict(full=EVERYTHING)
        second = server.serve(follow_up(first, 100))
        assert second.hit == prompt_point(server, 192)
        assert why(second) == {**past_its_point(server, 192), "never_seen": 100, "alignment": 1}


def test_a_fork_between_checkpoints(policy):
    with serving(policy=policy, shape="mamba") as server:
        shared = text(80)
        server.serve(shared + text(120))
        fork = server.serve(shared + text(100))
        assert why(fork) == {"no_checkpoint": 64, "alignment": 16 + 1, "never_seen": 99}


def test_a_prefix_that_is_still_being_computed_was_not_evicted(policy):
    with serving(policy=policy, environment=WITHOUT_ADMISSION) as server:
        shared = text(96)
        twins = [server.submit(shared + text(11)) for _ in range(2)]
        server.run()
        assert why(twins[1]) == {"no_checkpoint": 96, "never_seen": 10, "alignment": 1}


def test_nor_was_one_that_many_requests_are_computing(policy):
    with serving(policy=policy, max_running=64, chunk=8192) as server:
        shared = text(96)
        server.submit(shared + text(11))
        for _ in range(50):
            server.submit(text(20))
        late = [server.submit(shared + text(11)) for _ in range(2)]
        server.run()
        assert [why(request)["no_checkpoint"] for request in late] == [96, 96]


def test_only_what_an_aborted_prefill_had_stored_can_have_been_evicted(policy):
    with serving(policy=policy) as server:
        aborted = server.submit(text(1025))
        server.prefill()
        server.prefill()
        server.abort(aborted)
        stored = server.cached(aborted.prompt)
        for _ in range(50):
            server.serve(text(20))
        server.evict(full=EVERYTHING)
        reasons = why(server.serve(aborted.prompt))
        assert 0 < stored < 1024
        assert reasons == {"kv_evicted": stored, "no_checkpoint": 1024 - stored, "alignment": 1}


@pytest.mark.parametrize(
    ("shape", "short", "reason"),
    [
        *[(shape, {}, None) for shape in SHAPES],
        *[(shape, {"tokens": 3072}, "kv_evicted") for shape in SHAPES],
        *[(shape, {"window_tokens": 768}, "window_evicted") for shape in ("swa", "swa+mamba")],
        *[(shape, {"states": 22}, "state_evicted") for shape in ("mamba", "swa+mamba")],
    ],
    ids=str,
)
def test_an_eviction_is_blamed_only_for_what_it_really_took(shape, short, reason):
    ample = {"tokens": 1 << 17, "window_tokens": 1 << 17, "states": 1024}
    with serving(policy=None, shape=shape, page=16, max_running=4, **ample | short) as server:
        server.check, evicted, requests = lambda: None, [], []
        server.engine.cache.contents.device.on_drop.append(
            lambda _, point, __: evicted.append(list(key_of(point).data.cast("q")))
        )
        for seed in range(3):
            requests += server.converse(40, seed)
        requests += [server.serve(follow_up(request)) for request in requests[::5]]
    blamed = Counter()
    for request in requests:
        reasons = why(request) if request.hit is not None else {}
        lost = {name: tokens for name, tokens in reasons.items() if name.endswith("_evicted")}
        blamed.update(lost)
        if lost:
            shared = [(shared_length(path, request.prompt), path) for path in evicted]
            deepest = max(n for n, path in shared if n == len(path) or "mamba" not in shape)
            assert request.hit + sum(lost.values()) <= deepest
    assert list(blamed) == [reason] * bool(reason)


@pytest.mark.parametrize("shape", ["full", "swa+mamba"])
def test_a_forced_miss_was_not_evicted(shape, policy):
    with serving(policy=policy, shape=shape) as server:
        first = server.serve(text(128))
        with envs.SGLANG_RADIX_FORCE_MISS.override(True):
            second = server.serve(follow_up(first, 100))
        assert why(second) == {"no_checkpoint": 128, "never_seen": 100, "alignment": 1}


@pytest.mark.parametrize(
    "settings",
    [
        {"shape": "full", "eagle": True},
        {"shape": "swa", "page": 16, "eagle": True},
        {"shape": "swa"},
        {"shape": "swa+mamba", "page": 16, "states": 24, "max_running": 4},
    ],
    ids=str,
)
def test_the_counts_add_up_through_retractions_aborts_and_a_flush(policy, settings):
    with serving(policy=policy, tokens=4096, window_tokens=2048, **settings) as server:
        requests = server.converse(20)
        before = server.engine.cache.monitor.counts()
        assert server.flush()
        assert server.engine.cache.monitor.counts() == before
        requests = [each for each in requests + server.converse(20, 2) if each.hit is not None]
        counts = server.engine.cache.monitor.counts()
    for request in requests:
        assert min(notes_of(request.req).misses) >= 0
        assert request.hit + sum(why(request).values()) == len(request.prompt)
    assert counts.hits == sum(request.hit for request in requests) > 0
    assert counts.hits + sum(counts.misses) == sum(len(request.prompt) for request in requests)


@pytest.mark.parametrize(
    ("misses", "pool"),
    [
        ([0, 60, 20, 20, 0, 900], 1),
        ([40, 40, 40, 0, 0, 0], None),
        ([0, 0, 60, 70, 0, 0], None),
        ([40, 0, 0, 0, 0, 960], None),
    ],
)
def test_a_pool_is_blamed_for_most_of_enough_misses(misses, pool):
    assert short_pool(misses, 1000) == pool


@pytest.mark.parametrize(
    ("pool", "flag"),
    [
        ("full", "--mem-fraction-static"),
        ("window", "--swa-full-tokens-ratio"),
        ("state", "--max-mamba-cache-size"),
        (None, None),
    ],
)
def test_one_line_names_the_flag(caplog, pool, flag, policy):
    with caplog.at_level(logging.WARNING), serving(policy=policy, shape="swa+mamba") as server:
        prompt = text(70)
        for _ in range(130):
            server.serve(prompt)
            if pool:
                server.evict(**{pool: EVERYTHING})
    lines = [line for line in caplog.messages if line.startswith("unified-cache")]
    assert [re.search(r"Raise (--[\w-]+)", line)[1] for line in lines] == [flag] * bool(flag)
    ServerArgs.add_cli_args(parser := ArgumentParser())
    assert set(re.findall(r"--[\w-]+", "".join(lines))) <= set(parser._option_string_actions)


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
