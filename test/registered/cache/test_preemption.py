"""A streaming session's turn that is retracted or preempted gives up its row, like any request."""

import sys

import pytest
from sglang.srt.session.session_controller import Session
from sglang.test.ci.ci_register import register_cpu_ci

from support.in_process.scheduler import follow_up, serving, text
from support.sglang_api import req_types
from unified_cache.replay.scheduler import allocate_decode
from unified_cache.replay.settings import SHAPES

register_cpu_ci(est_time=10, suite="unit")


def second_turn(server):
    """A session's second turn, part of the way through its output."""
    server.check = server.cache.sanity_check  # the other checks know of no session's slots
    session = Session(0, "chat", streaming=True)
    first = server.serve(text(100), 10, session=session)
    turn = server.submit(follow_up(first), 30, session=session)
    server.prefill()
    server.decode(8)
    return turn


def finish_and_go_on(server, turn):
    session = turn.req.session
    server.run()
    third = server.serve(follow_up(turn), 5, session=session)
    assert third.hit == len(turn.prompt) + len(turn.output) - 1
    server.cache.release_session("chat")


@pytest.mark.parametrize("page", [1, 16])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_preempted_turn_leaves_its_row_to_the_request_that_it_yields_to(shape, page):
    """SGLang admits that request without counting the rows again."""
    with serving(policy="adaptive", shape=shape, page=page, max_running=2) as server:
        turn = second_turn(server)
        server.retract(turn)
        assert server.engine.rows.available_size() == 2
        urgent = [server.submit(text(50), 5), server.submit(text(50), 5)]
        server.waiting[:] = [*urgent, turn]
        assert server.prefill() == urgent
        finish_and_go_on(server, turn)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_turn_that_is_retracted_under_a_step_in_flight_resumes_rightly(shape):
    with serving(policy="adaptive", shape=shape) as server:
        turn = second_turn(server)
        length = turn.req.kv.kv_committed_len
        allocate_decode(server.cache, [turn.req], 1)  # its token is never appended
        server.model.decode(turn, length, length + 1)
        server.retract(turn)
        finish_and_go_on(server, turn)


@pytest.mark.parametrize("aborted", [False, True])
def test_a_retracted_turn_is_over_only_if_it_is_being_aborted(aborted):
    """A session takes no new turn while one is in flight."""
    with serving(policy="adaptive") as server:
        turn = second_turn(server)
        session = turn.req.session
        session._inflight = True  # as the server's own way to make a request leaves it
        turn.req.to_finish = req_types.FINISH_ABORT() if aborted else None
        server.retract(turn)
        assert session._inflight is not aborted
        server.abort(turn)


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
