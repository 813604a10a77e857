"""The tree of FULL KV, and the resume points on it."""

import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.core import ListTier, join, tokens
from unified_cache.core.tree.integrity import IntegrityError, check_integrity
from unified_cache.core.tree.key import Key
from unified_cache.core.tree.slots import FULL, STATE

register_cpu_ci(est_time=5, suite="unit")
pytestmark = pytest.mark.without_sglang


@pytest.mark.parametrize("page", [1, 3, 8])
def test_a_match_ends_at_the_last_whole_page_before_any_difference(page):
    stored = tokens(0, 48)
    for differs_at in range(48):
        tier = ListTier(page=page)
        tier.store(stored)
        probe = [*stored[:differs_at], -1, *stored[differs_at + 1 :]]
        assert tier.hit(probe) == tier.hit(stored[:differs_at]) == differs_at // page * page


def test_splitting_keeps_handles_slots_and_locks():
    tier = ListTier()
    leaf = tier.store(tokens(0, 10))
    lock = tier.lock(leaf)
    branch = tier.store(tokens(0, 4) + tokens(100, 2))
    assert join(tier.tree.pieces(leaf)) == tokens(0, 10)
    assert join(tier.tree.pieces(branch)) == [0, 1, 2, 3, 10, 11]
    tier.evict(FULL, 100)
    assert (join(tier.backlog), tier.tree.locked) == ([10, 11], 10)
    tier.unlock(lock)
    assert tier.evictable(FULL) == 10 + tier.backlog.size == 12


def test_a_match_only_reads_and_its_point_can_be_made_after_other_splits():
    tier = ListTier()
    leaf = tier.store(tokens(0, 10))
    early, late = (tier.match(Key(tokens(0, depth))) for depth in (3, 7))
    assert list(tier.tree.nodes()) == [leaf]
    assert [tier.point_at(match).end for match in (late, early, early)] == [7, 3, 3]
    assert [node.end for node in tier.tree.nodes()] == [3, 7, 10]
    check_integrity(tier)


def test_namespaces_share_nothing():
    tier = ListTier()
    tier.store(tokens(0, 8), ("a", None))
    assert tier.hit(tokens(0, 8), ("a", None)) == 8
    assert tier.hit(tokens(0, 8), (None, "a")) == tier.hit(tokens(0, 8)) == 0


@pytest.mark.parametrize(("probe", "depth"), [([1, 2, 3, 4], 3), ([1, 2, 3, 9], 2), ([9, 2, 3], 0)])
def test_a_bigram_position_needs_its_own_token_and_the_next(probe, depth):
    tree, stored = ListTier().tree, Key([1, 2, 3, 4], bigram=True)
    tree.append(tree.root, stored, stored.length, tokens(0, 3))
    key = Key(probe, bigram=True)
    assert tree.descend(tree.root, key, key.length)[1] == depth


def test_a_model_with_state_resumes_only_where_a_state_is():
    tier = ListTier(has_state=True)
    tier.store(tokens(0, 4))
    tier.store(tokens(0, 10))
    node, depth, kv_depth = tier.match(Key(tokens(0, 9)))
    assert (node.end, depth, kv_depth) == (4, 4, 9)


def test_dropping_an_inner_point_merges_its_node_into_the_next():
    tier = ListTier(has_state=True)
    tier.store(tokens(0, 4))
    leaf = tier.store(tokens(0, 10))
    tier.evict(STATE, 1)
    assert list(tier.tree.nodes()) == [leaf]
    assert (leaf.kv, tier.backlog, tier.states.backlog) == (tokens(0, 10), [], [["state 4"]])
    assert (tier.hit(tokens(0, 9)), tier.hit(tokens(0, 10))) == (0, 10)


def test_a_tree_deeper_than_the_recursion_limit_can_be_evicted():
    tier, depth = ListTier(), sys.getrecursionlimit() + 1
    key, node = Key(tokens(0, depth)), tier.tree.root
    for end in range(1, depth + 1):
        node = tier.tree.append(node, key, end, [end])
    tier.make_point(node, [])
    check_integrity(tier)
    tier.evict(FULL, depth)
    assert sorted(join(tier.backlog)) == tokens(1, depth)


def test_the_integrity_check_finds_a_tail_that_leads_nowhere():
    tier = ListTier()
    tier.tree.append(tier.tree.root, Key([1]), 1, [0])
    with pytest.raises(IntegrityError, match="dead tail"):
        check_integrity(tier)


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
