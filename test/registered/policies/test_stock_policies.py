"""SGLang's policy names and caps keep their meanings. Where the trees agree, so do the victims."""

import random
import sys

import pytest
from sglang.srt.server_args import ServerArgs
from sglang.test.ci.ci_register import register_cpu_ci

from support.capabilities import (
    HAS_CHECKPOINT_LEVELS,
    HAS_JOINT_LRU_POLICY,
    HAS_STATE_COST_POLICY,
    needs,
)
from support.in_process.scheduler import follow_up, serving, text
from unified_cache.names import BACKEND
from unified_cache.settings import StartupError

register_cpu_ci(est_time=20, suite="unit")

ORDERS = {
    "lfu": ("lfu", None),
    "slru": ("slru", None),
    "slru-4": ("slru", {"protected_threshold": 4}),
    "priority": ("priority", None),
    "tlru": ("tlru", {"threshold": 150, "next_prompt_estimate": 30}),
}


def sizes_while_evicting(backend, policy, options, seed):
    """Serves one random workload, then evicts a leaf at a time. A leaf is known by its length."""
    rng = random.Random(seed)
    with serving(backend=backend, policy=policy, policy_config=options, chunk=2048) as server:
        # Requests part only at the ends of nodes, because stock counts a split as a use.
        histories = [list(server.serve(text(20 + n)).prompt) for n in range(8)]
        for _ in range(30):
            number = rng.randrange(len(histories))
            prompt = histories[number] + text(rng.randrange(1, 90))
            turn = server.serve(prompt, rng.choice([1, 1, 9, 30]), priority=rng.randrange(3))
            if rng.random() < 0.6:
                histories[number] = [*prompt, *turn.output[:-1]]
        sizes = []
        while size := server.engine.used().full:
            sizes.append(size)
            server.engine.evict(full=1)
        return sizes


@pytest.mark.parametrize(("policy", "options"), ORDERS.values(), ids=ORDERS)
@pytest.mark.parametrize("seed", range(2))
def test_full_attention_victims_are_those_of_stock(policy, options, seed):
    ours = sizes_while_evicting(BACKEND, policy, options, seed)
    assert ours == sizes_while_evicting(None, policy, options, seed)
    assert ours != sizes_while_evicting(BACKEND, "lru", None, seed)


@pytest.mark.parametrize("policy", ["lfu", "slru", "priority"])
@pytest.mark.parametrize("pool", ["window", "state"])
def test_the_order_holds_in_the_other_pools_too(policy, pool):
    with serving(policy=policy, shape="swa+mamba") as server:
        valued, recent = text(64), text(64)
        for prompt in (valued, valued + text(5), valued + text(5)):
            server.serve(prompt, priority=1)
        server.serve(recent)
        server.evict(**{pool: 1})
        assert (server.cached(valued), server.cached(recent)) == (64, 0)


@pytest.mark.parametrize(
    ("policy", "options"),
    [
        ("slru", {"protected_threshold": -1}),
        ("tlru", {"threshold": "many"}),
        ("state_cost", {"d": 0, "e": 0}),
        ("state_cost", {"d": float("nan")}),
    ],
)
def test_a_bad_value_is_named(policy, options):
    refused = pytest.raises(StartupError, match=f"{next(iter(options))}.* must be")
    with refused, serving(policy=policy, policy_config=options):
        pass


def states_while_evicting(backend, options):
    settings = {
        "shape": "mamba",
        "chunk": 2048,
        "server_args": {"hybrid_cache_checkpoints_level": 3},
    }
    with serving(backend=backend, policy="state_cost", policy_config=options, **settings) as server:
        trunk = text(1280)
        prompts = [trunk, trunk + text(192), text(256), text(64), text(640)]
        forked = text(704)
        prompts += [forked + text(128), forked + text(320)]  # the second leaves a state at the fork
        slots = {}
        for number, prompt in enumerate(prompts):
            server.serve([*prompt, *text(1)])
            for slot in server.engine.cache.all_mamba_values_flatten().tolist():
                slots.setdefault(slot, number)
        order = []
        while slots:
            server.engine.evict(state=1)
            left = server.engine.cache.all_mamba_values_flatten().tolist()
            order.append({slots.pop(slot) for slot in list(slots) if slot not in left})
        return order


@needs(HAS_STATE_COST_POLICY)
@pytest.mark.parametrize("options", [None, {"d": 0, "e": 1}])
def test_state_cost_victims_are_those_of_stock(options):
    ours = states_while_evicting(BACKEND, options)
    assert ours == states_while_evicting(None, options)
    assert ours[0] == {3}


@needs(HAS_JOINT_LRU_POLICY)
@pytest.mark.parametrize(("policy", "survives"), [("lru", True), ("joint_lru", False)])
def test_joint_lru_gives_up_an_old_window_before_newer_kv(policy, survives):
    pools = {"shared": True, "tokens": 1024, "window_tokens": 512, "window": 64, "page": 16}
    with serving(policy=policy, shape="swa", **pools) as server:
        trunk = text(128)
        server.serve(trunk)
        newest = trunk + text(128)
        server.serve(newest)
        for _ in range(12):
            server.serve(newest + text(1))
            server.serve(text(128))
        assert server.cached(newest) == 256
        assert bool(server.cached(trunk)) == survives


def states_after_three_turns(policy, **server_args):
    with serving(policy=policy, shape="swa+mamba", server_args=server_args) as server:
        turn = server.serve(text(600), 100)
        for _ in range(2):
            computed = len(turn.prompt) + len(turn.output) - 1
            turn = server.serve(follow_up(turn, 300), 100)
            assert turn.hit == computed // 64 * 64
        return server.engine.used().state


@pytest.mark.parametrize("cap", [1, 3])
def test_a_cap_on_states_a_path_is_obeyed(cap, policy):
    assert states_after_three_turns(policy, mamba_max_states_per_path=cap) == cap


def test_without_a_cap_the_policy_decides(policy):
    assert states_after_three_turns(policy) > 3


def test_a_cap_spares_forks(policy):
    with serving(
        policy=policy, shape="mamba", server_args={"mamba_max_states_per_path": 1}
    ) as server:
        shared = text(128)
        hits = [server.serve(shared + text(100), 100).hit for _ in range(4)]
        assert hits[2:] == [128, 128]


EVERY_FIELD = "_radix_eviction_policy_explicitly_set=False"  # as in Engine(**asdict(arguments))


@needs(HAS_CHECKPOINT_LEVELS)
@pytest.mark.parametrize(
    ("level", "command", "capped"),
    [
        (2, "--model-path m --hybrid-cache-checkpoints-level 2", True),
        (2, "--served-model-name it's --hybrid-cache-checkpoints-level=2", True),
        (2, "Engine(model_path='m', hybrid_cache_checkpoints_level=2)", True),
        (2, f"Engine(hybrid_cache_checkpoints_level=2, {EVERY_FIELD})", False),
        (3, "--hybrid-cache-checkpoints-level 3", False),
        (2, "--model-path m", False),
    ],
)
def test_a_checkpoint_level_is_obeyed_if_the_operator_gave_it(
    monkeypatch, level, command, capped, policy
):
    monkeypatch.setattr(ServerArgs, "launch_command", command)
    assert (states_after_three_turns(policy, hybrid_cache_checkpoints_level=level) == 1) == capped


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
