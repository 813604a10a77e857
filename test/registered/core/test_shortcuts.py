"""Shortcuts along a long conversation change the work of a walk, and nothing else."""

import random
import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.core import ListTier, join, tokens
from unified_cache.core.tree import tree
from unified_cache.core.tree.integrity import check_integrity
from unified_cache.core.tree.slots import FULL, STATE

register_cpu_ci(est_time=5, suite="unit")
pytestmark = pytest.mark.without_sglang

SHAPES = [{}, {"has_state": True}, {"has_state": True, "windows": (4,)}]


def test_the_kv_of_a_long_conversation_comes_in_few_pieces():
    tier = ListTier(has_state=True)
    for turns in range(1, 301):
        leaf = tier.store(tokens(0, 2 * turns))
    pieces = tier.tree.pieces(leaf)
    assert join(pieces) == tokens(0, 600)
    assert len(pieces) < 50


def play(shape, seed):
    """A conversation that grows, with forks, locks and evictions anywhere along it. Return all that
    could be seen from outside, and whether there were shortcuts.
    """
    rng, tier = random.Random(seed), ListTier(**shape)
    length, locks, seen, has_shortcuts = 0, [], [], False
    for step in range(500):
        depth, chance = rng.randint(1, length + 1), rng.random()
        if chance < 0.8:
            length += rng.randint(1, 3)
            node = tier.store(tokens(0, length))
        elif chance < 0.85:
            node = tier.store([*tokens(0, depth), -step])
        else:
            node = tier.store(tokens(0, depth))
        if rng.random() < 0.2:
            locks.append(tier.lock(node))
        kv = join(tier.tree.pieces(node, rng.randrange(node.end)))
        while len(locks) > rng.randrange(8):
            tier.unlock(locks.pop(rng.randrange(len(locks))))
        if rng.random() < 0.03:
            tier.evict(rng.choice([FULL, STATE if shape else FULL]), 3)
        check_integrity(tier)
        seen.append((kv, tier.hit(tokens(0, depth)), tier.tree.size, tier.tree.locked))
        has_shortcuts |= any(node.shortcut for node in tier.tree.nodes())
    return seen, has_shortcuts


@pytest.mark.parametrize("shape", SHAPES, ids=["full", "mamba", "swa+mamba"])
@pytest.mark.parametrize("seed", range(2))
def test_hits_slots_and_locks_are_those_of_a_tree_without_them(shape, seed, monkeypatch):
    seen, has_shortcuts = play(shape, seed)
    monkeypatch.setattr(tree, "build_shortcut", lambda *_: None)
    assert has_shortcuts
    assert (seen, False) == play(shape, seed)


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
