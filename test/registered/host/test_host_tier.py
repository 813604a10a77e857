"""The host tier on SGLang's host pools and controller. Every step checks every slot of both."""

import math
import random
import sys

import pytest
import torch
from sglang.srt.mem_cache.base_prefix_cache import InitLoadBackParams
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.test.ci.ci_register import register_cpu_ci

from support.capabilities import WRITES_BACK_WITHOUT_WAITING
from support.in_process.host import serving_with_host
from support.in_process.points import prompt_point, with_margin
from support.in_process.scheduler import follow_up, serving, text
from unified_cache.core.tree.slots import Borrowed
from unified_cache.core.tree.tier import Tier
from unified_cache.engine.ranks import Ranks
from unified_cache.names import BACKEND
from unified_cache.replay.host import WRITE_POLICIES, host_tier
from unified_cache.replay.settings import SHAPES

register_cpu_ci(est_time=25, suite="unit")

POOLS = {"page": 16, "tokens": 2048, "window_tokens": 1024, "states": 16}
LENGTH = 192


@pytest.fixture(params=SHAPES)
def shape(request):
    return request.param


@pytest.fixture(params=WRITE_POLICIES)
def write_policy(request):
    return request.param


@pytest.fixture
def server(shape, write_policy, policy):
    with serving_with_host(write_policy, policy=policy, shape=shape, **POOLS) as server:
        yield server


def reused(server, length=LENGTH):
    """A prefix that has been stored and then restored, so that every write policy wants it."""
    prefix = text(length)
    server.serve(with_margin(server, prefix))
    assert server.serve(prefix + text(1)).hit == length
    return prefix


def on_host_only(server, length=LENGTH):
    prefix = reused(server, length)
    server.engine.drain()
    server.check()
    return prefix


def with_its_end_on_host_only(server):
    longer = reused(server) + text(128)
    server.serve(with_margin(server, longer))
    server.serve(longer + text(1))
    server.link.finish()
    server.evict(full=128)
    return longer


def test_a_prefix_that_the_device_has_evicted_is_loaded_back(server):
    prefix = on_host_only(server)
    assert (server.cached(prefix), server.host.resumes_at(prefix)) == (0, LENGTH)
    request = server.serve(prefix + text(10), 5)
    assert request.hit == request.req.host_loaded_length == LENGTH
    assert server.cached(prefix) == LENGTH


def test_each_write_policy_copies_at_its_own_moment(server, write_policy):
    prefix, copied = text(LENGTH), []
    for step in (
        lambda: server.serve(with_margin(server, prefix)),
        lambda: server.serve(prefix + text(1)),
        server.engine.drain,
    ):
        step()
        copied.append(server.host.used()[PoolName.KV])
    assert copied.index(LENGTH) == WRITE_POLICIES.index(write_policy)


def test_selective_writing_takes_computing_a_prefix_again_for_its_second_use(shape, policy):
    settings = POOLS | {"shape": shape, "policy": policy}
    with serving_with_host("write_through_selective", **settings) as server:
        prompt, found = [], []
        for _ in range(2):
            prompt += text(LENGTH)
            server.serve(with_margin(server, prompt))
            server.engine.drain()
            found.append(server.host.resumes_at(prompt))
        assert found == [0, 2 * LENGTH]


def test_only_what_the_device_lacks_is_loaded(server):
    longer = with_its_end_on_host_only(server)
    server.link.delay = math.inf
    request = server.submit(longer + text(10))
    server.prefill()
    (copy,) = server.link.loads
    assert (request.hit, len(copy.transfers[0].host_indices)) == (LENGTH + 128, 128)


def test_requests_in_one_batch_share_a_load(server):
    prefix = on_host_only(server)
    server.link.delay = math.inf
    requests = [server.submit(prefix + text(10), 3) for _ in range(2)]
    assert server.prefill() == requests
    assert [request.hit for request in requests] == [LENGTH, LENGTH]
    assert server.engine.evictable().full + server.engine.protected().full == LENGTH


def test_a_node_is_split_during_its_load(server):
    prefix = on_host_only(server)
    server.link.delay = math.inf
    server.serve(prefix + text(10))
    fork = server.serve(prefix[:48] + text(144))
    server.serve(follow_up(fork))
    server.host.evict()
    assert server.link.loads
    server.engine.drain()
    assert server.serve(prefix + text(10)).hit == LENGTH


@pytest.mark.parametrize("write_policy", WRITE_POLICIES[:2])
def test_a_node_is_split_during_its_backup(server):
    server.link.delay = math.inf
    prefix = reused(server)
    fork = server.serve(prefix[:48] + text(144))
    server.serve(follow_up(fork))
    server.host.evict()
    assert server.link.writes
    server.engine.drain()
    assert [server.serve([*p, *text(10)]).hit for p in (prefix, fork.prompt)] == [LENGTH] * 2


@pytest.mark.parametrize("write_policy", WRITE_POLICIES[:2])
def test_eviction_waits_for_a_backup_only_if_nothing_else_will_do(server):
    old = reused(server)
    server.link.finish()
    server.link.delay = math.inf
    new = reused(server)
    server.evict(full=LENGTH)
    assert (server.cached(old), server.cached(new), server.link.busy) == (0, LENGTH, True)
    server.evict(full=LENGTH)
    assert server.engine.used() == (0, 0, 0)
    assert server.serve(new + text(1)).hit == LENGTH


@pytest.mark.parametrize(
    ("shape", "pool"), [("swa", "window"), ("mamba", "state"), ("swa+mamba", "state")]
)
def test_a_point_leaves_the_device_whole_whichever_pool_is_short(server, pool):
    prefix = reused(server)
    server.evict(**{pool: 1000})
    assert server.engine.used() == (0, 0, 0)
    assert server.host.used()[PoolName.KV] == LENGTH
    assert server.serve(prefix + text(1)).hit == LENGTH


@pytest.mark.parametrize("shape", SHAPES[1:])
def test_kv_stays_on_the_host_for_as_long_as_its_snapshot(server):
    on_host_only(server)
    cache = server.engine.cache
    cache.evict_host(1000, list(cache.components)[-1])
    assert not any(server.host.used().values())


def test_a_full_host_gives_up_its_least_recently_used_points(shape, write_policy, policy):
    with serving_with_host(write_policy, 0.3, policy=policy, shape=shape, **POOLS) as server:
        first, second, third = (on_host_only(server) for _ in range(3))
        server.serve(first + text(1))
        fourth = on_host_only(server)
        hits = [server.host.resumes_at(p) for p in (first, second, third, fourth)]
        assert hits == [LENGTH, 0, LENGTH, LENGTH]


@pytest.mark.parametrize(("policy", "survivor"), [("lru", 1), ("frequency", 0)])
def test_the_host_evicts_by_the_devices_policy(write_policy, policy, survivor):
    with serving_with_host(write_policy, policy=policy, shape="swa+mamba", **POOLS) as server:
        popular = reused(server)
        for _ in range(5):
            server.serve(popular + text(1))
        prefixes = popular, on_host_only(server)
        server.engine.cache.evict_host(1)
        assert server.host.resumes_at(prefixes[survivor]) == LENGTH
        assert server.host.resumes_at(prefixes[1 - survivor]) == 0


def test_a_point_too_large_for_the_host_costs_only_its_own_hit(shape, write_policy, policy):
    with serving_with_host(
        write_policy, 0.15, policy=policy, shape=shape, chunk=512, **POOLS
    ) as server:
        small, large = on_host_only(server), on_host_only(server, 448)
        assert [server.host.resumes_at(prefix) for prefix in (small, large)] == [LENGTH, 0]
        assert [server.serve(prefix + text(1)).hit for prefix in (small, large)] == [LENGTH, 0]


def pools_of(shape):
    return [PoolName.KV] + [PoolName.SWA] * ("swa" in shape) + [PoolName.MAMBA] * ("mamba" in shape)


EVERY_POOL = [(shape, name) for shape in SHAPES for name in pools_of(shape)]


@pytest.mark.parametrize(("shape", "name"), EVERY_POOL)
def test_a_backup_that_one_pool_refuses_leaves_nothing_behind(server, name, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(server.host.pools[name], "alloc", lambda _: None)
        prefix = on_host_only(server)
    assert not any(server.host.used().values())
    assert server.serve(prefix + text(1)).hit == 0


@pytest.mark.parametrize(("shape", "name"), EVERY_POOL)
def test_a_load_that_one_pool_refuses_keeps_the_devices_hit(server, name, monkeypatch):
    longer = with_its_end_on_host_only(server)
    cache = server.engine.cache
    if name == PoolName.KV:
        monkeypatch.setattr(cache.cache_controller, "load", lambda **_: None)
    else:
        monkeypatch.setattr(
            cache.host_pool_group.get_entry(name), "device_alloc_fn", lambda _: None
        )
    assert server.host.resumes_at(longer) == LENGTH + 128
    assert server.serve(longer + text(10), 5).hit == LENGTH


def test_a_hit_that_the_host_evicts_before_admission_is_a_miss(server):
    prefix = on_host_only(server)
    req, cache = server.submit(prefix + text(10)).req, server.engine.cache
    req.init_next_round_input(cache)
    server.host.evict()
    pin = cache.inc_host_lock_ref(req.best_match_node).to_dec_params()
    load = InitLoadBackParams(req.best_match_node, req.host_hit_length, req=req)
    assert cache.init_load_back(load) == (0, cache.root_node)
    cache.dec_host_lock_ref(req.best_match_node, pin)
    server.check()


@pytest.mark.parametrize("length", [10, 600], ids=["decoding", "between-chunks"])
def test_abort_during_a_load(server, length):
    prefix = on_host_only(server)
    server.link.delay = math.inf
    request = server.submit(prefix + text(length), 50)
    server.prefill()
    server.abort(request)
    server.host.evict()
    assert server.engine.protected().full == server.host.used()[PoolName.KV] == LENGTH
    server.link.finish()
    assert server.engine.protected() == (0, 0, 0)
    assert server.serve(prefix + text(10)).hit == LENGTH


def test_eviction_waits_for_a_load_that_no_request_needs_any_more(server):
    prefix = on_host_only(server)
    server.link.delay = math.inf
    server.serve(prefix + text(10))
    assert server.engine.protected().full == LENGTH
    server.evict(full=LENGTH)
    assert server.engine.used() == (0, 0, 0)


def test_a_loaded_state_has_no_replay_steps_left_from_its_slots_last_owner(policy):
    model = {"shape": "mamba", "page": 1, "strategy": "no_buffer"}
    with serving_with_host("write_through", policy=policy, **POOLS | model) as server:
        prefix, cache = on_host_only(server), server.engine.cache
        pending = torch.ones(POOLS["states"] + 1, dtype=torch.int32)
        server.engine.rows.mamba_pool.replayssm_write_pos = pending
        request = server.submit(prefix + text(300))
        server.prefill()
        assert request.hit == LENGTH
        assert pending[request.req.kv.mamba_pool_idx] == 0
        assert pending[cache.all_mamba_values_flatten()].tolist() == [0]


def test_write_back_gives_up_what_the_device_has_before_what_it_lacks(shape, policy):
    with serving_with_host("write_back", policy=policy, shape=shape, **POOLS) as server:
        old, first = on_host_only(server), text(LENGTH)
        server.serve(with_margin(server, first))
        second = server.serve(with_margin(server, first + text(128)))
        server.engine.drain()
        server.serve(follow_up(second))
        server.link.finish()
        server.engine.cache.evict_host(LENGTH + 128)
        assert server.host.used()[PoolName.KV] == server.host.resumes_at(old) == LENGTH


def test_under_write_back_a_prefix_that_the_device_holds_takes_no_room_on_the_host(shape, policy):
    with serving_with_host("write_back", policy=policy, shape=shape, **POOLS) as server:
        system = text(LENGTH)
        prompts = [system + text(64) for _ in range(3)]
        for prompt in (system, *prompts):
            server.serve(with_margin(server, prompt))
        lock = server.hold(prompts[-1])
        server.evict(full=POOLS["tokens"])
        assert server.host.used()[PoolName.KV] == 2 * 64
        assert [server.host.resumes_at(prompt) for prompt in prompts] == [LENGTH + 64] * 3

        server.cache.unlock(lock)
        server.evict(full=POOLS["tokens"])
        assert server.host.used()[PoolName.KV] == LENGTH + 3 * 64
        assert [server.serve([*prompt, *text(1)]).hit for prompt in prompts] == [LENGTH + 64] * 3


@pytest.mark.parametrize("ratio", [0.4, 1.2])
def test_a_write_back_that_finds_no_room_leaves_no_point_that_cannot_be_loaded(ratio, monkeypatch):
    rng, failed, drop_from = random.Random(1), [], Tier.drop_from
    monkeypatch.setattr(Tier, "drop_from", lambda *args: failed.append(drop_from(*args)))
    with serving_with_host("write_back", ratio, **POOLS) as server:
        server.check, host = lambda: None, server.engine.cache.contents.host
        histories = [text(40) for _ in range(5)]
        for user in rng.choices(range(5), k=300):
            prompt = histories[user] if len(histories[user]) <= 1500 else text(30)
            if rng.random() < 0.2:
                prompt = prompt[: rng.randint(1, len(prompt))]
            turn = server.serve(prompt + text(rng.choice([20, 100, 400])))
            histories[user] = [*turn.prompt, *turn.output]
            borrowed = {node for node in host.tier.tree.nodes() if isinstance(node.kv, Borrowed)}
            assert borrowed == host.loans.lenders.keys()
    assert failed


def test_the_scheduler_waits_for_a_write_back_only_where_stocks_does(shape):
    def unfinished(backend):
        settings = POOLS | {"shape": shape, "server_args": host_tier("write_back")}
        with serving(policy=None, backend=backend, **settings) as server:
            server.check, link = lambda: None, server.engine.link
            link.delay = math.inf
            prompts = [server.serve(with_margin(server, text(LENGTH))).prompt for _ in range(14)]
            copies = len(link.writes)
            assert server.serve([*prompts[0], *text(1)]).hit == LENGTH
            link.delay = 0
            server.flush()
        return copies > 0

    assert unfinished(None) <= unfinished(BACKEND) == WRITES_BACK_WITHOUT_WAITING


def test_ranks_exchange_no_message_while_no_copy_is_under_way(monkeypatch):
    messages, agree = [], Ranks.agree
    monkeypatch.setattr(Ranks, "agree", lambda *args: messages.append(args) or agree(*args))
    with serving_with_host("write_through", **POOLS) as server:
        server.submit(text(LENGTH), 100)
        server.prefill()
        server.link.finish()
        sent = len(messages)
        for _ in range(10):
            server.step(1)
        assert len(messages) == sent > 0


def test_a_flush_empties_both_tiers(server):
    prefix = on_host_only(server)
    assert server.flush()
    assert not any(server.host.used().values())
    assert server.serve(prefix + text(1)).hit == 0
    assert server.serve(on_host_only(server) + text(1)).hit == LENGTH


def test_a_reset_waits_for_the_copies_under_way(policy):
    with serving_with_host("write_through", policy=policy, shape="swa+mamba", **POOLS) as server:
        server.link.delay = math.inf
        reused(server)
        assert server.link.writes
        server.engine.cache.reset()
        assert not server.link.writes
        server.flush()


@pytest.mark.parametrize("shape", ["full", "swa+mamba"])
def test_only_tokens_that_neither_tier_keeps_count_as_dropped(shape, policy):
    with serving_with_host(
        "write_through_selective", policy=policy, shape=shape, **POOLS
    ) as server:
        lost = []
        server.engine.cache.contents.host.on_lost = lost.append
        server.serve(with_margin(server, reused(server) + text(64)))
        server.engine.drain()
        assert sum(lost) == 64


def test_namespaces_stay_apart_on_the_host(policy):
    with serving_with_host("write_through", policy=policy, shape="swa+mamba", **POOLS) as server:
        first = server.serve(text(LENGTH), cache_salt="a")
        server.engine.drain()
        hits = [server.serve(follow_up(first), cache_salt=salt).hit for salt in "ba"]
        assert hits == [0, prompt_point(server, LENGTH)]


@pytest.mark.parametrize(
    "model",
    [
        {"shape": "full", "eagle": True},
        {"shape": "swa", "page": 1},
        {"shape": "swa", "page": 64, "eagle": True},
        {"shape": "mamba", "page": 1, "strategy": "no_buffer"},
        {"shape": "swa+mamba"},
        {"shape": "swa+mamba", "strategy": "extra_buffer_lazy"},
    ],
    ids=lambda model: "-".join(map(str, model.values())),
)
def test_random_conversations_with_slow_copies_and_interruptions(
    model, write_policy, policy, seed=1
):
    rng, settings = random.Random(seed), POOLS | model | {"policy": policy}
    with serving_with_host(write_policy, 1.5, max_running=3, **settings) as server:
        requests = [server.serve(text(150))]
        while len(requests) < 50:
            server.link.delay = rng.choice([0, 2, 6])
            if server.unfinished < 4:
                earlier = rng.choice(requests[-16:])
                history = [*earlier.prompt, *earlier.output][: rng.choice([70, 300, 700, 700])]
                prompt = history + text(rng.choice([0, 1, 60, 300]))
                requests.append(server.submit(prompt, rng.choice([1, 20, 140])))
            chance = rng.random()
            if chance < 0.04 and server.running:
                server.retract(rng.choice(server.running))
            elif chance < 0.08:
                server.abort(server.chunked or rng.choice(server.running + server.waiting))
            elif chance < 0.14:
                server.evict(full=rng.choice([100, 1000]))
            else:
                server.step(rng.choice([30, 128]))
        assert any(request.req.host_loaded_length for request in requests)


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
