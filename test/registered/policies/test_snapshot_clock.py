"""A snapshot's clock moves only when a request really restores it."""

import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.in_process.scheduler import serving, text

register_cpu_ci(est_time=15, suite="unit")

# The default ranks a point that has been used by its role as well as its age.
IN_LRU_ORDER = pytest.mark.parametrize("policy", ["lru"])


@pytest.fixture(params=[("mamba", "state"), ("swa+mamba", "window")], ids="-".join)
def pool(request):
    return request.param


@pytest.fixture
def server(pool, policy):
    with serving(policy=policy, shape=pool[0], max_running=32, states=256) as server:
        yield server


@pytest.fixture
def survivors(server, pool):
    """Evicts one snapshot, and tells which of some prefixes can still be resumed."""

    def evict_one(*prefixes):
        server.evict(**{pool[1]: 1})
        return [prefix for prefix in prefixes if server.cached(prefix) == len(prefix)]

    return evict_one


@pytest.fixture
def old_and_new(server):
    return [list(server.serve(text(64)).prompt) for _ in range(2)]


@IN_LRU_ORDER
def test_a_restore_moves_it(server, survivors, old_and_new):
    old, new = old_and_new
    assert server.serve(old + text(5)).hit == 64
    assert survivors(old, new) == [old]


def test_a_probe_does_not(server, survivors, old_and_new):
    old, new = old_and_new
    assert server.cached(old) == 64
    assert survivors(old, new) == [new]


def test_a_duplicate_insert_does_not(server, survivors, old_and_new):
    old, new = old_and_new
    assert server.serve(old).hit == 0  # the last token is always computed
    assert survivors(old, new) == [new]


@IN_LRU_ORDER
def test_a_duplicate_insert_moves_the_clock_of_the_kv(server, old_and_new):
    old, new = old_and_new
    server.serve(old)
    server.evict(full=1)
    assert (server.cached(old), server.cached(new)) == (64, 0)


def test_restoring_a_descendant_does_not(server, survivors):
    ancestor, other = text(64), text(64)
    descendant = ancestor + text(64)
    for prompt in (ancestor, descendant, other):
        server.serve(prompt)
    assert server.serve(descendant + text(5)).hit == 128
    assert survivors(ancestor, descendant, other) == [descendant, other]


def test_a_queued_request_protects_its_prefix(server, survivors, old_and_new):
    old, new = old_and_new
    queued = server.submit(old + text(5))
    server.refuse(queued)
    assert survivors(old, new) == [old]
    server.run()
    assert queued.hit == 64


def test_a_refused_admission_leaves_no_lasting_mark(server, survivors, old_and_new):
    old, new = old_and_new
    refused = server.submit(old + text(5))
    server.refuse(refused)
    server.abort(refused)
    for _ in range(300):  # too short to leave a state; they outlast the queue's protection
        server.submit(text(2))
    server.run()
    assert survivors(old, new) == [new]


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
