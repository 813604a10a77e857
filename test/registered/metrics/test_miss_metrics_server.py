"""Miss reasons on /metrics, and a recording that replays, on one server of the hybrid model."""

import json
import random
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families
from sglang.test.ci.ci_register import register_cpu_ci

from support.servers.kl import OUR_CACHE
from support.servers.operations import call, eventually, read_metrics, streaming_session, text
from unified_cache.cpu.exact import ExactModel
from unified_cache.cpu.server import CpuServer
from unified_cache.tools.cli import main
from unified_cache.tools.client import Client

register_cpu_ci(est_time=150, suite="nightly")

MODEL = ExactModel("MSF", window=128, mamba_chunk_size=64)
FLAGS = f"""
    --max-total-tokens 4096 --swa-full-tokens-ratio 0.5 --max-mamba-cache-size 24
    --page-size 16 --chunked-prefill-size 512 --mamba-radix-cache-strategy extra_buffer
    --enable-metrics --enable-streaming-session {" ".join(OUR_CACHE)}
""".split()
SAME_POOLS = f"""
    --tokens 4096 --window-tokens 2048 --states 24 --page 16 --chunk 512 --window {MODEL.window}
    --concurrency 4
""".split()
EVICTIONS = "kv_evicted", "window_evicted", "state_evicted"


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    trace = tmp_path_factory.mktemp("recording") / "trace.jsonl"
    with CpuServer(MODEL, FLAGS, env={"UNIFIED_CACHE_RECORD": str(trace)}) as server:
        yield SimpleNamespace(url=server.url, client=Client(server.url), trace=trace)


@pytest.fixture
def served(worker):
    worker.client.flush()
    return worker


def read_misses(url):
    families = text_string_to_metric_families(call(f"{url}/metrics").text)
    samples = [
        s for f in families if f.name.endswith("unified_cache_miss_tokens") for s in f.samples
    ]
    return Counter({sample.labels["reason"]: sample.value for sample in samples})


@contextmanager
def counting(url):
    """Yields the misses of the block, which with its hits must make up SGLang's prompt tokens."""

    def adds_up():
        now = read_metrics(url)
        hits, misses = now["unified_cache_hit_tokens_total"], now["unified_cache_miss_tokens_total"]
        return (hits, hits + misses) == (now["cached_tokens_total"], now["prompt_tokens_total"])

    eventually(adds_up)
    before, misses = read_misses(url), Counter()
    yield misses
    eventually(adds_up)
    misses.update(read_misses(url) - before)


def converse(client, seed):
    """Half of the users send the reply back, and all begin with one of two system prompts."""
    rng, history, replies = random.Random(seed), text(140, seed % 2), []
    for _ in range(5):
        prompt = history + rng.choices(range(16, 256), k=rng.randrange(30, 140))
        reply = client.generate(prompt, rng.choice([2, 8, 20]))
        replies.append((len(prompt), reply.cached_tokens))
        history = prompt + reply.output_ids * (seed % 4 < 2)
    return replies


@pytest.mark.parametrize("users", [1, 3])
def test_a_recording_replays_to_the_same_hit_rate(served, users):
    earlier = int(read_metrics(served.url)["num_requests_total"])
    with counting(served.url), ThreadPoolExecutor(users) as pool:
        played = pool.map(converse, [served.client] * 12, range(100 * users, 100 * users + 12))
        prompts, hits = zip(*(turn for turns in played for turn in turns), strict=True)
    eventually(lambda: served.trace.read_text().count("\n") == earlier + len(prompts))
    options = [*SAME_POOLS, "--warmup", str(earlier), "--only", "unified-cache", "--json"]
    result = CliRunner().invoke(main, ["replay", str(served.trace), *options])
    assert result.exit_code == 0, result.output
    report = json.loads(result.stdout)
    assert report["trace"]["prompt_tokens"] == sum(prompts)
    replayed, live = report["caches"]["unified-cache"], sum(hits) / sum(prompts)
    print(f"live {live:.1%}, replayed {replayed['hit_rate']:.1%}")
    assert live > 0.3
    assert replayed["hit_rate"] == pytest.approx(live, abs=0.03)
    assert sum(replayed["miss_tokens"].values()) == replayed["computed_tokens"]


def test_new_text_a_partial_page_and_a_fork(served):
    prompt = text(256 + 26, 1)
    with counting(served.url) as misses:
        served.client.generate(prompt, 1)
        call(f"{served.url}/health_generate")
    assert misses == {"never_seen": 281, "alignment": 1}
    with counting(served.url) as misses:
        served.client.generate(prompt, 1)
    assert misses == {"alignment": 26}
    with counting(served.url) as misses:
        served.client.generate(prompt[:128] + text(100, 2), 1)
    assert misses == {"no_checkpoint": 128, "never_seen": 99, "alignment": 1}


@pytest.mark.parametrize(
    ("pool", "length", "count"), [("kv", 450, 12), ("window", 150, 19), ("state", 70, 28)]
)
def test_each_pool_is_named_when_it_is_the_one_that_fills(served, pool, length, count):
    with counting(served.url) as misses:
        for seed in [*range(count)] * 2:
            served.client.generate(text(length, seed), 1)
    assert [reason for reason in EVICTIONS if misses[reason]] == [f"{pool}_evicted"]
    ages = "unified_cache_eviction_age_seconds_count"
    eventually(
        lambda: any(
            ages in line and f'pool="{pool}"' in line and not line.endswith(" 0.0")
            for line in call(f"{served.url}/metrics").text.splitlines()
        )
    )


def test_a_streaming_session_adds_up(served):
    with counting(served.url) as misses, streaming_session(served.url) as session:
        turns = [session.say(text(90, seed), 4) for seed in range(3)]
    assert turns[-1].reply.cached_tokens > 0
    assert misses.total() == sum(len(turn.prompt) - turn.reply.cached_tokens for turn in turns)
    assert not any(misses[reason] for reason in EVICTIONS)


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
