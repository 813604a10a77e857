"""The bounded memory of content that has left the cache."""

import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.core import tokens
from unified_cache.core.history.history import History
from unified_cache.core.tree.key import Key
from unified_cache.core.tree.node import Kind

register_cpu_ci(est_time=5, suite="unit")
pytestmark = pytest.mark.without_sglang


@pytest.fixture
def history():
    return History(page=1, pool_tokens=1024)


def remember(history, prefix, namespace=()):
    key = Key(prefix, namespace)
    chain = history.chain(key)
    history.note(chain, key, key.length)
    return history.record(chain, key, key.length, Kind.PROMPT_END)


def recall(history, prefix, namespace=()):
    """How many tokens of the prefix were seen, in whole blocks, and the deepest record on it."""
    key = Key(prefix, namespace)
    return history.recall(history.chain(key), key)


def test_the_same_content_has_the_same_record(history):
    assert remember(history, tokens(0, 100)) is remember(history, tokens(0, 100))
    assert remember(history, tokens(0, 100)) is not remember(history, [*tokens(0, 99), -1])
    assert remember(history, tokens(0, 100)) is not remember(history, [-1, *tokens(1, 99)])


def test_a_prefix_finds_the_deepest_record_that_it_passes(history):
    block = history.block
    short, long = (remember(history, tokens(0, n)) for n in (2 * block + 1, 5 * block + 3))
    assert recall(history, tokens(0, 9 * block)) == (5 * block, long)
    assert recall(history, tokens(0, 4 * block) + tokens(-999, 3 * block)) == (4 * block, short)


@pytest.mark.parametrize("other", [(None, None), ("b", None), (None, "a"), ("a", "salt")])
def test_a_namespace_learns_nothing_of_another(history, other):
    record = remember(history, tokens(0, 100), ("a", None))
    assert recall(history, tokens(0, 100), ("a", None))[1] is record
    assert recall(history, tokens(0, 100), other) == (0, None)


@pytest.mark.parametrize("blocks", [0, 64])
def test_it_is_bounded_and_forgets_only_what_is_not_seen_again(history, blocks):
    length = blocks * history.block + 1
    cold, hot = tokens(-1000, 100), tokens(-2000, 100)
    remember(history, cold)
    record = remember(history, hot)
    for number in range(4 * history.capacity // (blocks + 1)):
        remember(history, tokens(number * length, length))
        assert len(history) <= 2.5 * history.capacity
        if number % 100 == 0:
            assert remember(history, hot) is record
    assert recall(history, cold) == (0, None)


def test_hashes_are_the_same_in_pieces_as_at_once(history):
    key = Key(tokens(0, 1000))
    chain = history.chain(Key(tokens(0, 7)))
    for depth in (100, 101, 1000):
        history.note(chain, key, depth)
    assert chain.hashes == history.chain(key).hashes


def test_hashing_can_begin_at_a_known_point(history):
    key, point = Key(tokens(0, 1000)), remember(history, tokens(0, 500))
    chain = history.chain(key, point)
    assert chain.first == 500 // history.block
    assert chain.hashes == history.chain(key).hashes[chain.first :]


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
