"""MTP on mamba models: a verify step commits the state of its last accepted token.

Keys are not bigrams there, in stock's cache either. After a hit that ends just at a fork, as is
common without pages, the draft's last slot is the other branch's. That spoils all later guesses of
this draft, and never an output.
"""

import sys
from types import SimpleNamespace

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.servers.crowding import HOST_TIER, PAGED, SMALL_POOLS
from support.servers.drafts import accepted_per_step, mtp_flags, verify_steps
from support.servers.operations import read_metrics, streaming_session, text
from unified_cache.cpu.exact import ExactModel
from unified_cache.cpu.server import CpuServer
from unified_cache.tools.client import Client
from unified_cache.tools.conversations import PlayedTurn, play, reusable_tokens, write_turns
from unified_cache.tools.exactness import matches_oracle

register_cpu_ci(est_time=200, suite="nightly")

SERVERS = {
    "extra_buffer": ("MFMF", PAGED),
    "no_buffer": (
        "MFMF",
        ["--mamba-radix-cache-strategy", "no_buffer", "--disable-overlap-schedule"],
    ),
    "shared_memory": ("MFMF", [*PAGED, "--enable-unified-memory"]),
    "windows_and_host": ("MSFMSF", [*PAGED, *HOST_TIER]),
}


@pytest.fixture(scope="module", params=SERVERS)
def served(request, tmp_path_factory):
    pattern, flags = SERVERS[request.param]
    model = ExactModel(pattern)
    flags = [*SMALL_POOLS, *flags, *mtp_flags(model, tmp_path_factory.mktemp("draft"))]
    with CpuServer(model, [*flags, "--enable-metrics", "--enable-streaming-session"]) as server:
        client, is_paged = Client(server.url), request.param != "no_buffer"
        yield SimpleNamespace(model=model, url=server.url, client=client, is_paged=is_paged)


def test_mtp_is_exact_under_eviction(served):
    played = list(play(served.client, write_turns(96), logprobs=True))
    assert [at for at, turn in enumerate(played) if not matches_oracle(served.model, turn)] == []
    assert sum(turn.reply.cached_tokens for turn in played) > 0.4 * reusable_tokens(played)
    assert read_metrics(served.url)["evicted_tokens_total"] > 0
    assert accepted_per_step(played) > (2.5 if served.is_paged else 1)


def test_a_turn_resumes_wherever_the_last_verify_step_ended(served):
    """Replies end before, on and after a tracked position, and inside a step."""
    served.client.flush()
    prompt, hit = text(100, 0), 0
    for length in (*range(26, 36), 1, 2, 70):
        turn = PlayedTurn(prompt, served.client.generate(prompt, length))
        assert matches_oracle(served.model, turn)
        if served.is_paged:
            assert turn.reply.verify_steps == verify_steps(turn.reply.output_ids)
        assert turn.reply.cached_tokens >= hit
        hit = len(prompt) - 32
        prompt = prompt + turn.reply.output_ids + text(35, length)


def test_a_streaming_session_keeps_no_state_from_past_its_turn(served):
    with streaming_session(served.url) as session:
        for length in (10, 11, 12, 13, 70):
            before = len(session.history)
            turn = session.say(text(70, length), length)
            assert matches_oracle(served.model, turn)
            assert turn.reply.cached_tokens >= before - 70


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
