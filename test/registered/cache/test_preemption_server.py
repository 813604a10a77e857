"""An urgent request takes the last row from a streaming session's turn, and both stay exact."""

import json
import sys
from contextlib import contextmanager

import httpx
import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.servers.kl import OUR_CACHE
from support.servers.operations import call, streaming_session, text
from unified_cache.cpu.exact import ExactModel
from unified_cache.cpu.server import CpuServer
from unified_cache.tools.client import Generation
from unified_cache.tools.conversations import PlayedTurn
from unified_cache.tools.exactness import matches_oracle

register_cpu_ci(est_time=80, suite="nightly")

MODEL = ExactModel("MSF")
PAGE = 16
FLAGS = f"""
    --page-size {PAGE} --mamba-radix-cache-strategy extra_buffer --mamba-track-interval 32
    --max-running-requests 2 --enable-streaming-session --enable-priority-scheduling
""".split()


def request(tokens, reply_length, **fields):
    sampling = {"temperature": 0, "max_new_tokens": reply_length, "ignore_eos": True}
    return {"input_ids": tokens, "sampling_params": sampling, **fields}


@contextmanager
def decoding(url, body):
    """Enter once the request has its first token. Yields the updates that follow."""
    with httpx.stream("POST", url, json=body, timeout=120, trust_env=False) as stream:
        lines = (line for line in stream.iter_lines() if line.startswith("data: {"))
        next(lines)
        yield (json.loads(line.removeprefix("data: ")) for line in lines)


def is_exact(prompt, reply):
    return matches_oracle(MODEL, PlayedTurn(prompt, Generation(reply["output_ids"], [], 0, 0)))


def test_a_streaming_turn_is_preempted_and_goes_on():
    with (
        CpuServer(MODEL, [*OUR_CACHE, *FLAGS]) as server,
        streaming_session(server.url) as session,
    ):
        url = f"{server.url}/generate"
        session.say(text(70, 0), 5)
        turn = request(text(20, 2), 600, session_params={"id": session.id}, priority=0, stream=True)
        other = request(text(20, 1), 600, priority=100, stream=True)
        with decoding(url, turn) as updates, decoding(url, other) as others:
            urgent = call(url, request(text(70, 3), 10, priority=100)).json()
            reply, _ = [*updates][-1], [*others]
        assert reply["meta_info"]["num_retractions"] == 1
        assert len(reply["output_ids"]) == 600
        assert is_exact(text(70, 3), urgent)
        assert is_exact(session.history + text(20, 2), reply)
        session.history += text(20, 2) + reply["output_ids"]
        assert matches_oracle(MODEL, session.say(text(20, 4), 5))


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
