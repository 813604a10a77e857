"""EAGLE on FULL+SWA. The draft's guesses are known, so the number of verify steps is too."""

import sys
from types import SimpleNamespace

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.capabilities import SHARES_A_SESSIONS_HISTORY, needs
from support.in_process.kv_events import assert_knows_the_cache, subscribe
from support.servers.drafts import CHAIN, accepted_per_step, verify_steps
from support.servers.kl import OUR_CACHE
from support.servers.operations import read_metrics, streaming_session, text
from unified_cache.cpu.exact import ExactModel
from unified_cache.cpu.server import CpuServer, ServerError
from unified_cache.tools.client import Client
from unified_cache.tools.conversations import PlayedTurn, play, write_turns
from unified_cache.tools.exactness import matches_oracle

register_cpu_ci(est_time=180, suite="nightly")

MODEL = ExactModel("SFSF")
FLAGS = f"""
    --speculative-algorithm EAGLE {CHAIN}
    --max-total-tokens 2048 --swa-full-tokens-ratio 0.5 --chunked-prefill-size 64
    --enable-metrics --enable-streaming-session
""".split()


@pytest.fixture(scope="module", params=[1, 16], ids="page{}".format)
def served(request, tmp_path_factory):
    draft = MODEL.save_draft(tmp_path_factory.mktemp("draft"))
    flags = [*OUR_CACHE, *FLAGS, "--speculative-draft-model-path", draft]
    with (
        subscribe() as events,
        CpuServer(MODEL, [*flags, *events.flags, "--page-size", request.param]) as server,
    ):
        client = Client(server.url)
        yield SimpleNamespace(url=server.url, client=client, events=events, page=request.param)


def assert_exact(turn):
    assert matches_oracle(MODEL, turn)
    assert turn.reply.verify_steps == verify_steps(turn.reply.output_ids)


def test_drafts_are_accepted_after_hits_and_under_eviction(served):
    served.events.flush(served.client)
    evicted = read_metrics(served.url)["evicted_tokens_total"]
    played = list(play(served.client, write_turns(64), logprobs=True))
    for turn in played:
        assert_exact(turn)
    replies = [turn.reply for turn in played]
    assert 2.5 < accepted_per_step(played) < 3.5
    assert sum(r.cached_tokens for r in replies) > sum(len(turn.prompt) for turn in played) / 3
    assert read_metrics(served.url)["evicted_tokens_total"] > evicted
    assert_knows_the_cache(served.events, served.client, played[-8:], bigram=True)


@pytest.mark.parametrize("length", [127, 128, 129])
def test_the_next_turn_resumes_where_the_visible_reply_ends(served, length):
    served.client.flush()
    prompt, computed = text(length, length), 0
    for reply_length in (16, 17, 18, 150, 1):
        turn = PlayedTurn(prompt, served.client.generate(prompt, reply_length))
        assert_exact(turn)
        # The last token of a reply has KV only if a guess that followed it was accepted.
        hits = {max(n, 0) // served.page * served.page for n in (computed - 2, computed - 1)}
        assert turn.reply.cached_tokens in hits
        computed = len(prompt) + reply_length
        prompt = prompt + turn.reply.output_ids + text(14, reply_length)


def test_a_fork_does_not_reuse_the_drafts_view_of_the_other_branch(served):
    served.client.flush()
    shared = text(128, 0)
    prompts = [[*shared, 300 + branch, *text(60, branch)] for branch in range(3)]
    turns = [PlayedTurn(prompt, served.client.generate(prompt, 24)) for prompt in prompts]
    for turn in turns:
        assert_exact(turn)
    assert turns[-1].reply.cached_tokens == 128 - served.page


def test_a_streaming_session_drops_the_tokens_accepted_past_its_turn(served):
    with streaming_session(served.url) as session:
        for reply_length in (10, 11, 12, 150, 13):
            before = len(session.history)
            turn = session.say(text(70, reply_length), reply_length)
            assert_exact(turn)
            assert turn.reply.cached_tokens == max(before - 1, 0)


@needs(SHARES_A_SESSIONS_HISTORY)
def test_a_streaming_session_can_share_every_turn(served):
    served.client.flush()
    with streaming_session(served.url, share_history=True) as session:
        for reply_length in (5, 150, 40):
            turn = session.say(text(70, reply_length), reply_length)
            assert_exact(turn)
            prompt = turn.prompt + text(5, 0)
            outsider = PlayedTurn(prompt, served.client.generate(prompt, 12))
            assert_exact(outsider)
            assert outsider.reply.cached_tokens == (len(prompt) - 6) // served.page * served.page


def test_cpu_mode_names_what_it_cannot_speculate_on(tmp_path):
    flags = [*OUR_CACHE, *FLAGS, "--speculative-eagle-topk", 2]
    flags += ["--speculative-draft-model-path", MODEL.save_draft(tmp_path)]
    with pytest.raises(ServerError, match=r"CPU mode.*only chains"), CpuServer(MODEL, flags):
        pass


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
