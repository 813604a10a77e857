"""Neither work nor memory grows with the tree, the request or the traffic so far."""

import gc
import sys
import weakref
from array import array
from statistics import mean

import pytest
from sglang.test.ci.ci_register import register_cpu_ci
from torch.overrides import TorchFunctionMode

from scripts.footprint import footprint
from scripts.leaves import LEAF_TOKENS, ONE_LEAF, Leaves, pools_for, store
from support.capabilities import HAS_CHECKPOINT_LEVELS
from support.in_process.engine import open_engine
from support.in_process.scheduler import follow_up, text
from support.in_process.scheduler_work import HOST_READS, WorkMeter
from support.in_process.traffic import Traffic, traffic
from unified_cache.core.history import history
from unified_cache.core.policies.adaptive import margins, referee, watches
from unified_cache.replay.scheduler import intercept
from unified_cache.replay.settings import CHECKPOINT_LEVEL, SHAPES, Settings

register_cpu_ci(est_time=30, suite="unit")

HYBRID = "swa+mamba"
DEPTH = 10_000


def test_a_match_and_an_eviction_cost_the_same_among_ten_times_the_leaves():
    def lines(count):
        meter, cost = WorkMeter(), {}
        with open_engine(Settings(policy="adaptive", shape=HYBRID, **pools_for(count))) as engine:
            leaves, cache = Leaves(engine), intercept(engine.cache, meter)
            for pool in ONE_LEAF:
                for age in range(10):
                    assert leaves.match(cache, age * count // 20) == LEAF_TOKENS
                    leaves.evict(cache, pool)
                    assert engine.free().full == LEAF_TOKENS
                    leaves.refill()
                cost[pool] = mean(work.lines.total() for work in meter.calls["evict"][-10:])
        return cost | {"match": mean(work.lines.total() for work in meter.calls["match_prefix"])}

    few, many = lines(1000), lines(10_000)
    assert all(0 < many[call] < 2 * few[call] for call in few), (few, many)


@pytest.mark.parametrize("shape", ["swa", HYBRID])
def test_releasing_a_long_request_does_no_more_window_work_than_a_short_one(shape):
    def window_lines(length):
        meter = WorkMeter()
        with open_engine(Settings(policy="adaptive", shape=shape, tokens=1 << 18)) as engine:
            server = Traffic(engine, wrap=meter)
            server.submit(array("q", [1]) * length, text(300))
            while not server.running:
                server.step()
            meter.calls.clear()
            server.run()
        assert "on_release" in meter.calls
        return sum(work.lines["unified_cache.core.tree.windows"] for work in meter.all())

    assert 0 < window_lines(128 << 10) <= window_lines(8 << 10)


@pytest.fixture
def shallow_stack():
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(500)
    yield
    sys.setrecursionlimit(limit)


@pytest.mark.usefixtures("shallow_stack")
@pytest.mark.parametrize("shape", ["full", HYBRID])
def test_a_very_deep_path_needs_no_recursion(shape):
    pools = {"tokens": 3 * DEPTH, "window_tokens": 3 * DEPTH, "states": 2 * DEPTH, "window": 2}
    events = {"kv_events_config": '{"publisher": "null"}'}
    settings = Settings(policy="adaptive", shape=shape, page=1, server_args=events, **pools)
    with open_engine(settings) as engine:
        server, cache, prompt = Traffic(engine), engine.cache, array("q", range(DEPTH))
        for length in range(DEPTH, 0, -1):  # longest first, so that no walk is long
            store(engine, prompt[:length])
        tree = weakref.ref(cache.contents.device.tree)
        assert sum(1 for _ in tree().nodes()) == DEPTH
        assert cache.take_events()

        assert server.serve([*prompt, *text(100)], 2).hit == DEPTH
        cache.sanity_check()
        for pool in ONE_LEAF.values():
            engine.evict(*(10 * amount for amount in pool))
        assert cache.take_events()
        engine.check_idle()

        assert sum(1 for _ in tree().nodes()) > 0.9 * DEPTH
        assert server.flush()
        assert tree() is None


class TorchCalls(TorchFunctionMode):
    """Those that would reach a GPU."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ not in {"__get__", "__len__", "numel", "size", "dim"}:
            self.names.append(function.__name__)
        return function(*args, **(kwargs or {}))

    def wrap(self, _name, method):
        def counted(*args, **kwargs):
            with self:
                return method(*args, **kwargs)

        return counted


@pytest.mark.parametrize("shape", SHAPES)
def test_fewer_torch_calls_than_stock_and_no_host_read(shape):
    def torch_calls(**cache):
        calls, pools = TorchCalls(), {"tokens": 8192, "window_tokens": 4096, "states": 24}
        settings = Settings(shape=shape, window=128, chunk=512, max_running=2, **pools, **cache)
        with open_engine(settings) as engine:
            server, shared = Traffic(engine, wrap=calls.wrap), text(300)
            for _ in range(8):
                request = server.serve(shared + text(1200), 70)
                for _ in range(2):
                    request = server.serve(follow_up(request, 200), 70)
        return calls.names

    ours = torch_calls(policy="adaptive")
    python_core = {"SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": "python"}
    # At its default level stock keeps no chunk ends, which takes fewer calls than we make.
    chunk_ends = {CHECKPOINT_LEVEL: 3} if shape == "mamba" and HAS_CHECKPOINT_LEVELS else {}
    stock = torch_calls(backend=None, environment=python_core, server_args=chunk_ends)
    assert 0 < len(ours) < len(stock)
    assert not HOST_READS.intersection(ours)


@pytest.mark.parametrize("shape", ["full", HYBRID])
def test_memory_stays_bounded(shape, monkeypatch):
    monkeypatch.setattr(history, "_FEWEST_BLOCKS", 128)
    monkeypatch.setattr(history, "_MOST_BLOCKS", 128)
    monkeypatch.setattr(watches, "_MOST_WATCHES", 64)
    monkeypatch.setattr(referee, "_REACH", 64)
    monkeypatch.setattr(margins, "_MOST_ENDS", 32)
    sizes = []
    with traffic("adaptive", shape=shape, tokens=2048, window_tokens=1024, states=12) as server:
        empty, kept = footprint(server.engine), text(200)
        for number in range(200):
            first = server.serve(text(300), cache_salt=str(number))
            server.serve(follow_up(first, 100), cache_salt=str(number))
            server.serve(kept + text(70))
            if number % 5 == 0:
                sizes.append(footprint(server.engine))
    for kind, base in enumerate(empty):
        held = [size[kind] - base for size in sizes]
        assert 0 < max(held[-10:]) < 1.15 * max(held[5:15]), held


@pytest.mark.parametrize("shape", ["full", HYBRID])
def test_cached_prompts_add_nothing_for_the_garbage_collector_to_visit(shape):
    def tracked_after(prompts):
        for _ in range(prompts):
            server.serve(follow_up(server.serve(text(100), 30), 70))
        for _ in range(3):  # each pass stops tracking one more level of tuples
            gc.collect()
        return len(gc.get_objects())

    with traffic(None, shape=shape, tokens=1 << 19, window_tokens=1 << 19, states=8192) as server:
        few, many = tracked_after(1100), tracked_after(400)
        assert server.engine.evictable().full == 1500 * 192
    assert many - few < 50


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
