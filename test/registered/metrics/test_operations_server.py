"""KV events, metrics and sessions, on a server of the full hybrid model."""

import sys
import time
from types import SimpleNamespace

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.capabilities import SPLITS_PREFILL_AT_A_FORK
from support.in_process.kv_events import assert_knows_the_cache, subscribe
from support.servers.kl import OUR_CACHE
from support.servers.operations import call, read_metrics, streaming_session, text
from unified_cache.cpu.exact import ExactModel
from unified_cache.cpu.server import CpuServer
from unified_cache.tools.client import Client
from unified_cache.tools.conversations import PlayedTurn, play, write_turns
from unified_cache.tools.exactness import matches_oracle

register_cpu_ci(est_time=90, suite="nightly")

MODEL = ExactModel("MSFMSF")
PAGE, TOKENS = 16, 2048
FLAGS = f"""
    --page-size {PAGE} --mamba-radix-cache-strategy extra_buffer --mamba-track-interval 32
    --max-total-tokens {TOKENS} --max-mamba-cache-size 40 --chunked-prefill-size 64
    --enable-metrics --enable-streaming-session --enable-session-radix-cache
""".split()


@pytest.fixture(scope="module")
def worker():
    with subscribe() as events, CpuServer(MODEL, [*OUR_CACHE, *FLAGS, *events.flags]) as server:
        yield SimpleNamespace(url=server.url, client=Client(server.url), events=events)


@pytest.fixture
def served(worker):
    worker.events.flush(worker.client)
    return worker


def at_end(length):
    """Where a new server's prompt can be resumed. If it has one state, that keeps a margin."""
    return (length if SPLITS_PREFILL_AT_A_FORK else length - 16) // PAGE * PAGE


def exactly(client, prompt, reply_length=1):
    turn = PlayedTurn(prompt, client.generate(prompt, reply_length))
    assert matches_oracle(MODEL, turn)
    return turn


def overflow(client):
    for seed in range(100, 108):
        exactly(client, text(TOKENS // 6, seed))


def test_a_subscriber_rebuilds_the_caches_contents(served):
    played = list(play(served.client, write_turns(48), logprobs=True))
    played_with_salt = list(play(served.client.isolated(), write_turns(8)))
    assert all(matches_oracle(MODEL, turn) for turn in played + played_with_salt)
    assert_knows_the_cache(served.events, served.client, played[-12:])
    assert served.events.index.removed_blocks


def test_metrics_count_hits_evictions_and_contents(served):
    before = read_metrics(served.url)
    played = list(play(served.client, write_turns(32)))
    grown = read_metrics(served.url) - before
    assert grown["cached_tokens_total"] == sum(turn.reply.cached_tokens for turn in played) > 0
    assert grown["prompt_tokens_total"] == sum(len(turn.prompt) for turn in played)

    served.events.flush(served.client)
    before = read_metrics(served.url)
    overflow(served.client)
    served.events.catch_up(served.client)
    index = served.events.index
    for _ in range(50):  # evictions are published four times a second
        grown = read_metrics(served.url) - before
        if grown["evicted_tokens_total"] >= index.removed_blocks * PAGE:
            break
        time.sleep(0.1)
    assert grown["evicted_tokens_total"] == index.removed_blocks * PAGE > 0
    assert grown["eviction_duration_seconds_count"] > 0

    # Gauges are set after a prefill. A prompt of less than a page changes nothing in the cache.
    for _ in range(2):
        exactly(served.client, text(2, 0))
    now = read_metrics(served.url)
    assert now["kv_evictable_tokens"] == len(index.prefixes) * PAGE
    assert now["swa_evictable_tokens"] > 0
    assert now["mamba_evictable_tokens"] > 0


def test_streaming_sessions_keep_their_history_through_eviction(served):
    with streaming_session(served.url) as one, streaming_session(served.url) as two:
        for reply_length in (5, 150, 1, 40):
            for seed, session in enumerate((one, two)):
                before = len(session.history)
                turn = session.say(text(70, seed + reply_length), reply_length)
                assert matches_oracle(MODEL, turn)
                assert turn.reply.cached_tokens in (before - 1, before)
            if not before:  # the first prompt is everyone's, until its snapshot is evicted
                assert exactly(served.client, one.history[:70]).reply.cached_tokens == at_end(70)
            overflow(served.client)
    # Only closed sessions leave room for this.
    exactly(served.client, text(TOKENS - 8 * PAGE, 0))


def test_a_radix_session_is_evicted_last_until_it_closes(served):
    """Nothing is asked for until the end, since the policy keeps what has hit for its own sake."""
    sessions, other = {"open": text(100, 1), "closed": text(100, 3)}, text(100, 2)
    sampling = {"temperature": 0, "max_new_tokens": 1}
    for name, prompt in sessions.items():
        body = {"input_ids": prompt, "sampling_params": sampling, "session_id": name}
        call(f"{served.url}/generate", body)
    exactly(served.client, other)
    overflow(served.client)
    call(f"{served.url}/close_session", {"session_id": "closed"})
    overflow(served.client)
    hits = [exactly(served.client, p).reply.cached_tokens for p in (*sessions.values(), other)]
    assert hits == [at_end(100), 0, 0]


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
