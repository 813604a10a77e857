"""What the adaptive policy learns from traffic, and that it forgets in time."""

import gc
import sys

import numpy as np
import pytest
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.runtime_context import get_memory
from sglang.test.ci.ci_register import register_cpu_ci

from support.in_process.points import with_margin
from support.in_process.scheduler import serving, text
from support.in_process.traffic import traffic
from unified_cache.core.history import history
from unified_cache.core.policies.adaptive import hazards, referee, watches
from unified_cache.core.tree.node import Node
from unified_cache.replay.release import release

register_cpu_ci(est_time=15, suite="unit")

# Room for one point of each of 8 conversations, but not for two.
FEW_STATES = {"shape": "mamba", "states": 14}


def test_naming_the_policy_changes_nothing():
    def hits(policy):
        pools = {"tokens": 3072, "window_tokens": 1024, "states": 20, "max_running": 4}
        with serving(policy=policy, shape="swa+mamba", page=16, **pools) as server:
            return [request.hit for request in server.converse(60)]

    assert hits(None) == hits("adaptive") != hits("lru")


@pytest.mark.parametrize("policy", [None, "adaptive"])
def test_what_a_queued_request_waits_for_goes_last(policy):
    with serving(policy=policy, shape="mamba") as server:
        # SGLang's condition for telling the cache about its queue.
        assert get_memory().radix_eviction_policy == "lru"
        awaited, other = text(64), text(256)
        for prefix in (awaited, other):
            server.serve(with_margin(server, prefix))
        server.refuse(queued := server.submit([*awaited, *text(1)]))
        server.evict(state=1)
        server.run()
        assert (queued.hit, server.cached(other)) == (64, 0)


@pytest.mark.parametrize("shape", ["full", "swa", "mamba"])
def test_nothing_stays_protected_for_a_prompt_that_was_sent_again(shape, policy):
    """The queue's report names all of it, but the request resumes short of its end."""
    with serving(policy=policy, shape=shape, page=16) as server:
        prompt = server.serve(text(128)).prompt
        server.cache.touch_prefix(RadixKey(prompt))
        server.serve(prompt)
        assert not server.engine.cache.contents.device.protections


def test_nothing_stays_protected_that_a_request_passed_while_it_waited(policy):
    with serving(policy=policy, shape="mamba", page=64) as server:
        first = server.submit(text(4 * 256))
        queued = server.submit([*first.prompt, *text(1)])
        for _ in range(3):
            assert server.prefill() == [first]
            server.refuse(queued)
        server.run()
        assert queued.hit > 2 * 256
        assert not server.engine.cache.contents.device.protections


@pytest.mark.parametrize("sends_output", [True, False])
def test_it_learns_whether_clients_send_the_output_back(sends_output):
    shares = {}
    for policy in ("adaptive", "lru"):
        with traffic(policy, **FEW_STATES) as server:
            server.chat(96, sends_output=sends_output, users=8)
            shares[policy] = server.chat(32, sends_output=sends_output, users=8)
    assert shares["adaptive"] >= 0.9 > 0.7 >= shares["lru"]


def test_it_learns_anew_when_the_clients_change():
    with traffic("adaptive", **FEW_STATES) as server:
        server.chat(96, sends_output=True, users=8)
        before = server.chat(16, sends_output=False, users=8)
        server.chat(240, sends_output=False, users=8)
        assert server.chat(32, sends_output=False, users=8) >= 0.9 > 0.5 >= before


@pytest.mark.parametrize("is_branched", [False, True])
def test_on_a_new_server_a_passed_prompt_end_goes_before_an_older_conversation(is_branched):
    with traffic("adaptive", shape="mamba", states=24) as server:
        oldest, first = server.serve(text(150), 1), server.serve(text(150), 50)
        if is_branched:  # somebody has a use for that prompt's end
            server.serve([*first.prompt, *text(10)])
        assert server.serve([*first.prompt, *first.output, *text(10)]).hit == 192
        release().evict(server.cache, 0, 0, 1)
        assert server.serve([*oldest.prompt, *text(10)]).hit == (0 if is_branched else 128)


def test_requests_that_could_never_hit_are_no_evidence_for_lru():
    with traffic("adaptive", shape="mamba", states=24, tokens=1 << 16, chunk=4096) as server:
        prompt, hits = text(3000), []
        for _ in range(6):
            hits.append(server.serve(prompt := prompt + text(100)).hit)
            for _ in range(100):
                server.serve(text(80))
    assert hits[1] == 0 and min(hits[3:]) >= 3000


def cyclic_share(policy, **pools):
    with traffic(policy, **pools) as server:
        prompts = [text(1024) for _ in range(24)]
        server.cycle(prompts, 5)
        return server.cycle(prompts, 3)


@pytest.mark.parametrize(
    "pools",
    [
        {"shape": "full", "tokens": 24_000},
        {"shape": "swa", "tokens": 65_536, "window_tokens": 1280},
        {"shape": "mamba", "tokens": 65_536, "states": 18},
    ],
    ids=lambda pools: pools["shape"],
)
def test_a_cycle_that_makes_lru_thrash(pools):
    assert cyclic_share("lru", **pools) == 0
    assert cyclic_share("adaptive", **pools) >= 0.15


def test_the_same_cycle_loses_nothing_with_ample_memory():
    ample = {"tokens": 65_536, "window_tokens": 65_536, "states": 512}
    assert cyclic_share("adaptive", shape="swa+mamba", **ample) == 1


def test_a_stages_worth_is_its_best_ratio_of_uses_to_time_held():
    rates = np.exp(np.random.default_rng(0).normal(-3, 3, (hazards.STAGES, 8)))
    survives = 1 / (1 + rates + rates * rates / 2)
    worth = hazards._worth(rates, survives)
    for start, curve in np.ndindex(rates.shape):
        alive, uses, held, best = 1, 0, 0, 0
        for stage in range(start, hazards.STAGES):
            used = alive * (1 - survives[stage, curve])
            uses, alive = uses + used, alive - used
            held += used * (hazards.AGES[stage + 1] - hazards.AGES[stage]) / rates[stage, curve]
            best = max(best, uses / held)
        assert worth[start, curve] == pytest.approx(best, rel=1e-9)


def test_a_point_from_before_a_shift_gains_nothing_from_the_traits_of_the_new_traffic():
    model, clock = hazards.Hazards([0.05], [2]), watches.Watches()

    def one_of_each():
        pair = [watches.Watch(model, model.group(0, trait)) for trait in (0, 1)]
        for watch in pair:
            clock.start(watch)
        clock.tick()
        return pair

    old = one_of_each()
    model.forget(clock.now)
    for _ in range(64):
        one_of_each()[1].close(used=True)
    model.fit()
    unused, used = one_of_each()
    assert used.worth() > 4 * unused.worth()
    assert old[0].worth() == old[1].worth() > 0


def test_no_node_record_or_watch_is_kept_for_ever(monkeypatch):
    def alive():
        gc.collect()
        # The collector does not list them, but each holds a reference to its class.
        return [sys.getrefcount(kind) for kind in (Node, history.Record, watches.Watch)]

    # Lower limits are reached sooner.
    monkeypatch.setattr(history, "_MOST_BLOCKS", 256)
    monkeypatch.setattr(watches, "_MOST_WATCHES", 64)
    monkeypatch.setattr(referee, "_REACH", 16)
    before = alive()
    with traffic("adaptive", **FEW_STATES) as server:
        server.chat(240, sends_output=True)  # makes 480 points, and 720 watches
        nodes, records, watched = (now - was for now, was in zip(alive(), before, strict=True))
    assert 0 < nodes < 100
    assert 0 < records < 150
    assert 0 < watched < 250
    del server
    assert alive() == before


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
