"""The lazily corrected heap that orders eviction."""

import random
import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.core import loose_node
from unified_cache.core.eviction.queue import MOST_FALLEN, EvictionQueue, Protection, Protections

register_cpu_ci(est_time=5, suite="unit")
pytestmark = pytest.mark.without_sglang


def queue_of(nodes, protections=None):
    queue = EvictionQueue(
        lambda node: node.used, lambda node: not node.locks, protections or Protections()
    )
    for node in nodes:
        queue.push(node)
    return queue


def test_of_equal_ranks_the_deepest_goes_first():
    nodes = [loose_node(number, end) for number, end in enumerate([10, 30, 20])]
    assert queue_of(nodes).peek() is nodes[1]


def test_a_protected_node_goes_last_but_does_go():
    old, new = loose_node(0), loose_node(1)
    protections, new.used = Protections(), 5
    protections.add(old, Protection.QUEUED)
    queue = queue_of([old, new], protections)
    assert queue.peek() is new
    queue.discard(new)
    assert queue.peek() is old


def test_no_amount_of_one_protection_outweighs_the_kind_above_it():
    nodes, protections = [loose_node(number) for number in range(4)], Protections()
    protections.add(nodes[0], Protection.ALSO_ON_DEVICE)
    protections.add(nodes[1], Protection.SESSION, 9)
    protections.add(nodes[2], Protection.QUEUED, 9)
    protections.add(nodes[3], Protection.SESSION, 9)
    protections.add(nodes[3], Protection.ALSO_ON_DEVICE, -1)
    queue = queue_of(nodes, protections)
    for node in reversed(nodes):
        assert queue.peek() is node
        queue.discard(node)


@pytest.mark.parametrize("looks_every", [1, 500])
def test_it_agrees_with_sorting_and_stays_within_twice_the_live_count(looks_every):
    rng, nodes = random.Random(0), [loose_node(number) for number in range(40)]
    queue = queue_of(nodes)
    for step in range(3000):
        node, change = rng.choice(nodes), rng.choice(["rise", "fall", "lock", "unlock"])
        if change == "rise":
            node.used += rng.randrange(50)
        elif change == "fall":
            node.used -= rng.randrange(100)
            queue.demote(node)
        elif change == "lock":
            node.locks = 1
        else:
            node.locks = 0
            queue.restore(node)
        if step % looks_every == 0:
            free = [node for node in nodes if not node.locks]
            assert queue.peek() is min(free, key=lambda node: (node.used, node.id), default=None)
        assert len(queue.heap) <= 2 * len(queue.entries) <= 2 * len(nodes)


def test_finding_a_victim_ranks_a_few_nodes_however_many_are_queued():
    ranked = []
    queue = EvictionQueue(
        lambda node: ranked.append(node) or node.id, lambda node: True, Protections()
    )
    for number in range(5000):
        queue.push(loose_node(number))
    ranked.clear()
    assert queue.peek().id == 0
    assert len(ranked) <= 2


def test_ranks_that_fall_again_and_again_are_worked_out_once():
    ranked, nodes = [], [loose_node(number) for number in range(100)]
    queue = EvictionQueue(lambda node: ranked.append(node) or node.used, bool, Protections())
    for node in nodes:
        queue.push(node)
    ranked.clear()
    for node in nodes * 10:
        node.used -= node.id
        queue.demote(node)
    assert not ranked
    assert queue.peek() is nodes[-1]
    assert len(ranked) == len(nodes) + 1


def test_few_fallen_ranks_are_left_for_the_next_victims_search():
    nodes = [loose_node(number) for number in range(5000)]
    queue = queue_of(nodes)
    for node in nodes:
        node.used -= node.id
        queue.demote(node)
        assert len(queue.fallen) < MOST_FALLEN
    queue.discard(nodes[-1])
    assert queue.peek() is nodes[-2]


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
