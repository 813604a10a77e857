"""With --enable-session-radix-cache, what an open session needs is evicted last."""

import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.in_process.scheduler import follow_up, serving, text
from unified_cache.replay.host import host_tier

register_cpu_ci(est_time=15, suite="unit")

SESSIONS = {"enable_session_radix_cache": True}
PRESSURES = {
    "full": ("full", {"full": 1}),
    "full-of-hybrid": ("swa+mamba", {"full": 1}),
    "window": ("swa", {"window": 1}),
    "state": ("mamba", {"state": 1}),
}


@pytest.fixture(params=PRESSURES.values(), ids=PRESSURES)
def server(request, policy):
    shape, amount = request.param
    with serving(policy=policy, shape=shape, page=64, server_args=SESSIONS) as server:
        server.evict_one = lambda: server.evict(**amount)
        yield server


def submit(server, session_id, prompt, output=1):
    request = server.submit(prompt, output, session_id=session_id)
    request.req.session_generation = server.cache.ensure_session_generation(session_id)
    return request


def turn(server, session_id, prompt):
    request = submit(server, session_id, prompt)
    server.run()
    return request


def order_of_loss(server, *requests):
    """Evict everything, and return the requests in the order in which their prompts went."""
    lost = []
    for _ in range(20):
        server.evict_one()
        lost += [r for r in requests if r not in lost and not holds(server, r.prompt)]
    return lost


def holds(server, prompt):
    """Unlike a match, this leaves no trace."""
    node = server.engine.cache.root_node
    tokens = prompt[: len(prompt) // 64 * 64].tobytes()
    while tokens:
        node = next((c for c in node.children.values() if tokens.startswith(c.tokens)), None)
        if node is None:
            return False
        tokens = tokens[len(node.tokens) :]
    return node.resumable


def test_an_open_session_outlasts_newer_requests(server):
    chat, other = turn(server, "chat", text(70)), server.serve(text(70))
    assert order_of_loss(server, chat, other) == [other, chat]


def test_closing_frees_nothing_but_ends_the_protection(server):
    chat, other = turn(server, "chat", text(70)), server.serve(text(70))
    server.cache.release_radix_session("chat")
    assert holds(server, chat.prompt)
    assert order_of_loss(server, chat, other) == [chat, other]


def test_a_prefix_is_held_until_the_last_of_its_sessions_closes(server):
    shared = turn(server, "one", text(70))
    turn(server, "two", shared.prompt)
    other = server.serve(text(70))
    server.cache.release_radix_session("one")
    assert order_of_loss(server, shared, other) == [other, shared]


def test_each_branch_of_a_session_is_held(server):
    branches = [turn(server, "chat", text(70)) for _ in range(2)]
    other = server.serve(text(70))
    assert order_of_loss(server, *branches, other) == [other, *branches]


@pytest.mark.parametrize("reopened", [False, True])
def test_a_turn_that_ends_after_its_session_holds_nothing(server, reopened):
    late = submit(server, "chat", text(70))
    server.cache.release_radix_session("chat")
    if reopened:
        server.cache.open_radix_session("chat")
    server.run()
    other = server.serve(text(70))
    assert order_of_loss(server, late, other) == [late, other]


def test_an_aborted_turn_holds_nothing(server):
    aborted = submit(server, "chat", text(70), 5)
    server.prefill()
    server.abort(aborted)
    other = server.serve(text(70))
    assert order_of_loss(server, aborted, other) == [aborted, other]


def test_a_session_gives_up_the_state_of_its_previous_turn(policy):
    with serving(policy=policy, shape="mamba", server_args=SESSIONS) as server:
        first = turn(server, "chat", text(70))
        second, other = turn(server, "chat", follow_up(first, 64)), server.serve(text(70))
        server.evict_one = lambda: server.evict(state=1)
        assert order_of_loss(server, first, second, other) == [first, other, second]


@pytest.mark.parametrize("backend", ["unified-cache", None])
@pytest.mark.parametrize("shape", ["full", "swa", "mamba"])
def test_a_session_that_loses_its_last_turn_holds_the_one_before(shape, backend, policy):
    settings = {"shape": shape, "page": 64, "backend": backend, "server_args": SESSIONS}
    with serving(policy=policy, **settings) as server:
        first = turn(server, "chat", text(70))
        second = turn(server, "chat", follow_up(first, 64))
        server.evict(full=1)
        other = server.serve(text(70))
        server.evict(full=1)
        assert [server.cached(r.prompt) for r in (second, other)] == [64, 0]


@pytest.mark.parametrize("write_policy", ["write_through", "write_back"])
@pytest.mark.parametrize("closed", [False, True])
def test_a_session_is_evicted_last_from_the_host_too(write_policy, closed):
    server_args = SESSIONS | host_tier(write_policy)
    with serving(policy=None, shape="swa+mamba", page=64, server_args=server_args) as server:
        chat, other = turn(server, "chat", text(70)), server.serve(text(70))
        server.evict(full=128)
        assert not holds(server, chat.prompt)
        if closed:
            server.cache.release_radix_session("chat")
        server.cache.evict_host(1)
        hits = [server.serve(follow_up(request)).hit for request in (chat, other)]
        assert hits == ([0, 64] if closed else [64, 0])


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
