"""Window slots over paths that are empty, dead, live, or live with holes."""

import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.core import ListTier, join, tokens
from unified_cache.core.tree.key import Key
from unified_cache.core.tree.slots import WINDOW

register_cpu_ci(est_time=5, suite="unit")
pytestmark = pytest.mark.without_sglang


def with_points(*depths, **shape):
    """A path with a window of 8, on which a slot's number is its position."""
    tier = ListTier(windows=(8,), **shape)
    nodes = [tier.store(tokens(0, depth)) for depth in depths]
    return tier, tier.windows[0], nodes


def resumable_depths(length, *depths):
    # A match may add a point, so each gets a tree of its own.
    return [n for n in range(1, length + 1) if with_points(*depths)[0].hit(tokens(0, n)) == n]


def test_an_empty_path_matches_locks_and_evicts_nothing():
    tier, window, _ = with_points()
    tier.unlock(tier.lock(tier.tree.root))
    tier.evict(WINDOW, 8)
    assert tier.hit([]) == tier.hit(tokens(0, 4)) == 0
    assert (window.size, window.locked, window.backlog) == (0, 0, [])


def test_an_all_dead_path_matches_as_kv_but_cannot_be_resumed():
    tier, window, _ = with_points()
    node = tier.tree.append(tier.tree.root, Key(tokens(0, 20)), 20, tokens(0, 20))
    lock = tier.lock(node)
    assert tier.match(Key(tokens(0, 20))) == (tier.tree.root, 0, 20)
    assert window.gaps(node, 12) == [(node, 12, 20)]
    tier.unlock(lock)
    assert (window.backlog, join(tier.backlog)) == ([], tokens(0, 20))


def test_an_all_live_path_resumes_anywhere():
    assert resumable_depths(20, 6, 14, 20) == tokens(1, 20)


def test_a_dead_head_leaves_only_the_end():
    assert resumable_depths(100, 100) == [100]


def test_a_path_with_holes_resumes_only_a_whole_window_after_each():
    assert resumable_depths(60, 20, 40, 44, 60) == [20, 40, 41, 42, 43, 44, 60]
    assert with_points(20, 40, 44, 60)[0].hit(tokens(0, 59)) == 44


def test_eviction_frees_each_live_slot_once_and_no_dead_one():
    tier, window, _ = with_points(20, 40, 44, 60)
    tier.evict(WINDOW, 1000)
    assert sorted(join(window.backlog)) == tokens(12, 8) + tokens(32, 12) + tokens(52, 8)
    assert sorted(join(tier.backlog)) == tokens(0, 60)


def test_slots_that_two_points_share_stay_until_both_are_gone():
    tier, window, _ = with_points(40, 44)
    tier.evict(WINDOW, 1)
    assert join(window.backlog) == tokens(32, 4)
    assert tier.hit(tokens(0, 44)) == 44


def test_a_lock_keeps_one_window_even_if_its_node_is_split():
    tier, window, (_, leaf) = with_points(20, 40)
    lock = tier.lock(leaf)
    tier.store(tokens(0, 36) + tokens(100, 4))
    tier.evict(WINDOW, 1000)
    assert window.size == window.locked == 8
    assert tier.hit(tokens(0, 40)) == 40
    tier.unlock(lock)
    assert tier.evictable(WINDOW) == 8 + len(join(window.backlog))


def test_a_point_that_loses_its_window_under_a_lock_is_pruned_at_unlock():
    tier, _, (leaf,) = with_points(40)
    lock = tier.lock(leaf)
    tier.unlock_snapshot(lock)
    tier.evict(WINDOW, 8)
    assert (tier.tree.size, tier.hit(tokens(0, 40))) == (40, 0)
    tier.unlock(lock)
    assert tier.tree.size == 0


def test_a_page_larger_than_the_window_is_kept_whole():
    _, window, (leaf,) = with_points(64, page=16)
    assert join(window.pieces(leaf, window.live_from(leaf, 0), 64)) == tokens(48, 16)


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
