"""The outcome of EAGLE's verify step, played on SGLang's books. No draft model runs."""

from sglang.srt.session.session_controller import Session

from support.in_process.scheduler import text
from unified_cache.replay.scheduler import allocate_decode

EAGLE = {
    "speculative_algorithm": "EAGLE",
    "speculative_eagle_topk": 1,
    "speculative_num_steps": 3,
    "speculative_num_draft_tokens": 4,
}


def open_a_streaming_session(server, past_the_end):
    """Return a first turn of 100 + 10 tokens, whose last verify step accepts that many too many.

    The slots of rejected guesses stay allocated, and do not hold the text's KV.
    """
    server.check = server.cache.sanity_check  # the other checks know of no session's slots
    turn = server.submit(text(100), 10, session=Session(0, "chat", streaming=True))
    server.prefill()
    server.decode(8)
    req, accepted = turn.req, turn.req.kv.kv_committed_len + 1 + past_the_end
    allocate_decode(server.cache, [req], 4)
    turn.output.extend(text(4))
    server.model = type(server.model)(server.engine)  # it has not seen the longer output
    server.model.decode(turn, 108, accepted)
    req.kv.kv_committed_len = accepted
    del turn.output[10:]
    server._emit(turn, 1)
    server.running.clear()
    return turn
