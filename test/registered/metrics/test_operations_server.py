"""KV events, metrics, sessions and the router, on servers of the full hybrid model."""

import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import httpx
import psutil
import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.capabilities import SPLITS_PREFILL_AT_A_FORK
from support.in_process.kv_events import assert_knows_the_cache, subscribe
from support.servers.kl import OUR_CACHE
from support.servers.operations import call, read_metrics, streaming_session, text
from unified_cache.cpu.exact import ExactModel
from unified_cache.cpu.ports import free_port
from unified_cache.cpu.server import CpuServer
from unified_cache.tools.client import Client
from unified_cache.tools.conversations import PlayedTurn, Turn, play, write_turns
from unified_cache.tools.exactness import matches_oracle

register_cpu_ci(est_time=150, suite="nightly")

MODEL = ExactModel("MSFMSF")
PAGE, TOKENS = 16, 2048
FLAGS = f"""
    --page-size {PAGE} --mamba-radix-cache-strategy extra_buffer --mamba-track-interval 32
    --max-total-tokens {TOKENS} --max-mamba-cache-size 40 --chunked-prefill-size 64
    --enable-metrics --enable-streaming-session --enable-session-radix-cache
""".split()
LOOPBACK = "127.0.0.1"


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


@pytest.fixture
def fleet(served, tmp_path):
    with ExitStack() as stack:
        workers = [served.url, stack.enter_context(CpuServer(MODEL, [*OUR_CACHE, *FLAGS])).url]
        port, metrics_port = free_port(), free_port()
        flags = f"""
            --policy cache_aware --host {LOOPBACK} --port {port}
            --prometheus-host {LOOPBACK} --prometheus-port {metrics_port}
            --worker-startup-check-interval 1 --worker-urls {" ".join(workers)}
        """.split()
        log = tmp_path / "router.log"
        router = stack.enter_context(
            subprocess.Popen(
                [sys.executable, "-m", "sglang_router.launch_router", *flags],
                env={"HF_HUB_OFFLINE": "1", "HOME": str(tmp_path)},  # and so no proxy
                stdout=stack.enter_context(log.open("w")),
                stderr=subprocess.STDOUT,
            )
        )
        stack.callback(router.kill)
        url, deadline = f"http://{LOOPBACK}:{port}", time.monotonic() + 300
        while healthy_workers(url) < len(workers):
            assert router.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield SimpleNamespace(client=Client(url), workers=workers, pid=router.pid)


def healthy_workers(url):
    with suppress(httpx.HTTPError):
        return sum(worker["is_healthy"] for worker in call(f"{url}/workers").json()["workers"])
    return 0


def test_the_router_sends_each_conversation_to_the_worker_that_has_it(fleet):
    connections = psutil.Process(fleet.pid).net_connections()
    assert {c.laddr.ip for c in connections if c.status == psutil.CONN_LISTEN} == {LOOPBACK}
    before = [read_metrics(url) for url in fleet.workers]
    # A new conversation goes to the less busy worker, so they must open at the same time.
    openings = [Turn(None, tuple(text(100, seed)), 60) for seed in range(4)]
    turns = list(play(fleet.client, openings, concurrency=len(openings)))
    assert all(matches_oracle(MODEL, turn) for turn in turns)
    for seed in range(3):
        for number, last in enumerate(turns):
            history = last.prompt + last.reply.output_ids
            turns[number] = turn = exactly(fleet.client, history + text(40, seed), 3)
            assert len(history) - 3 * PAGE < turn.reply.cached_tokens <= len(history)
    for url, old in zip(fleet.workers, before, strict=True):
        assert (read_metrics(url) - old)["cached_tokens_total"] > 0


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
