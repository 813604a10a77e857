"""Two processes, each with its own cache, decide alike although their copies end at other times."""

import multiprocessing
import os
import random
import sys
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from functools import partial
from itertools import count
from unittest.mock import patch

import pytest
import torch
from sglang.test.ci.ci_register import register_cpu_ci
from torch import distributed

from support.capabilities import LEAVES_PIPELINE_SENDS_UNPROFILED, needs
from support.in_process.hints import outcomes, release, retain, set_clock
from support.in_process.scheduler import serving
from support.in_process.storage import serving_with_puppet
from unified_cache.replay import engine
from unified_cache.replay.host import host_tier

register_cpu_ci(est_time=20, suite="unit")

SMALL = {"tokens": 1024, "window_tokens": 768, "states": 16, "page": 16, "chunk": 128}


def groups(layout, rank):
    world = distributed.group.WORLD
    return {
        "alone": {},
        "tp": {"tp_cache_group": world},
        "attention_tp": {"attn_tp_cache_group": world},
        "pp": {"pp_cache_group": world, "pp_rank": rank, "pp_size": 2},
    }[layout]


def play(server, rank):
    """Return what the cache held after each step, every hit, and how many loads there were."""
    script, timing, tokens = random.Random(0), random.Random(rank), count(1)
    histories, requests, steps, loads = [[] for _ in range(8)], [], [], set()
    cache, link = server.engine.cache, server.engine.link
    for _ in range(40):
        history = script.choice(histories)
        history += [next(tokens) for _ in range(script.randint(30, 70))]
        requests.append(server.submit(history, [next(tokens) for _ in range(8)]))
        while server.unfinished > 1:
            link.delay = timing.choice([0, 1, 4])
            server.step(3)
            loads |= set(cache.ongoing_load_back)
            copies = list(cache.ongoing_write_through), list(cache.ongoing_load_back)
            steps.append((cache.all_values_flatten().tolist(), server.engine.protected(), copies))
    return steps, [request.hit for request in requests], len(loads)


def profile(server, rank):
    """Return the names of what the profiler saw in a few rounds of agreement."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        for _ in range(4):
            server.engine.cache.check_hicache_events()
    return " ".join(event.name for event in profiler.events())


def play_with_storage(server, rank):
    """As `play`, while each rank's store has its own pace and faults, and its own clock."""
    script, luck, tokens = random.Random(0), random.Random(rank), count(1)
    histories, requests, steps = [[] for _ in range(8)], [], []
    cache, puppet = server.engine.cache, server.puppet
    for _ in range(60):
        history = script.choice(histories)
        history += [next(tokens) for _ in range(script.randint(30, 70))]
        del history[400:]
        requests.append(server.submit(history, [next(tokens) for _ in range(8)]))
        while server.unfinished:
            puppet.fault = luck.choice([None] * 60 + ["fail", "garbage", "refuse"])
            puppet.now += luck.choice([0] * 30 + [1.5])
            puppet.advance(luck.choice([0, 3, 30, 100]))
            server.link.delay = luck.choice([0, 1, 4])
            server.prefill() or server.decode(3)
            host = cache.contents.host.tier
            held = [(node.end, node.kv.tolist(), node.locks) for node in host.tree.nodes()]
            steps.append((cache.all_values_flatten().tolist(), held, server.host.used()))
        if puppet.objects and luck.random() < 0.3:
            del puppet.objects[luck.choice(list(puppet.objects))]
        if script.random() < 0.4:
            puppet.heal()
            server.flush()
    puppet.heal()
    return steps, [request.hit for request in requests], server.counts()["hits"]


def play_with_hints(server, rank):
    """As `play`, while the ranks' clocks differ by a day and run at their own uneven paces."""
    script, pace, tokens = random.Random(0), random.Random(rank), count(1)
    histories, steps, ended = [[] for _ in range(8)], [], 0
    hints = server.engine.cache.contents.hints
    for _ in range(60):
        history = script.choice(histories)
        history += [next(tokens) for _ in range(script.randint(30, 70))]
        hint = script.choice([{}, release(), retain(3), retain(10), retain(30)])
        server.submit(history, [next(tokens) for _ in range(8)], **hint)
        while server.unfinished > 1:
            server.clock.seconds += pace.uniform(0, 1 + rank)
            held = hints.retention and hints.retention.tiers[server.engine.cache.contents.device]
            before = list(held.points) if held else []
            server.step(3)
            ended += sum(
                hold.earliest_end <= hints.retention.now
                for hold in before
                if hold not in held.points
            )
            holds = [(hold.number, hold.end) for hold in held.protected] if held else []
            steps.append((server.engine.cache.all_values_flatten().tolist(), holds))
    return steps, outcomes(server), ended


def run_rank(meeting, layout, write_policy, script, rank):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", meeting, timedelta(seconds=60), 2, rank)
    params = partial(engine.CacheInitParams, **groups(layout, rank))
    settings = {"policy": None, "server_args": write_policy and host_tier(write_policy, 4), **SMALL}
    if script is play_with_storage:
        opened = serving_with_puppet("timeout", **settings)
    else:
        opened = serving(shape="swa+mamba", **settings)
    with (
        patch.object(engine, "CacheInitParams", params),
        set_clock(86400.0 * rank) as clock,
        opened as server,
    ):
        server.clock = clock
        result = script(server, rank)
    distributed.barrier()
    return result


def run_both(folder, layout, write_policy, script=play):
    rank = partial(run_rank, f"file://{folder}/meeting", layout, write_policy, script)
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        return list(pool.map(rank, range(2)))


@pytest.mark.parametrize(
    ("layout", "write_policy"),
    [
        ("tp", "write_through"),
        ("tp", "write_back"),
        ("attention_tp", "write_through_selective"),
        ("pp", "write_through"),
    ],
)
def test_ranks_hold_the_same_slots_after_every_step(tmp_path, layout, write_policy):
    first, second = run_both(tmp_path, layout, write_policy)
    assert first == second
    assert first[-1] > 0, "nothing was loaded from the host"


@pytest.mark.parametrize("write_policy", ["write_through", "write_back"])
def test_ranks_load_the_same_whatever_their_stores_do(tmp_path, write_policy):
    first, second = run_both(tmp_path, "tp", write_policy, play_with_storage)
    assert first[:2] == second[:2]
    assert first[2] > 0, "nothing came from storage"


@pytest.mark.parametrize(("layout", "write_policy"), [("tp", None), ("pp", "write_back")])
def test_ranks_whose_clocks_differ_end_the_same_lifetimes(tmp_path, layout, write_policy):
    first, second = run_both(tmp_path, layout, write_policy, play_with_hints)
    assert first == second
    assert first[-1] > 0, "no lifetime ended"


@pytest.mark.parametrize("script", [play, play_with_storage, play_with_hints])
def test_without_agreement_they_would_not(tmp_path, script):
    first, second = run_both(tmp_path, "alone", "write_through", script)
    assert first[0] != second[0]


@needs(LEAVES_PIPELINE_SENDS_UNPROFILED)
def test_a_send_that_may_outlast_the_profiler_is_not_profiled(tmp_path):
    first, second = run_both(tmp_path, "pp", "write_through", profile)
    assert "recv" in second
    assert "send" not in first


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
