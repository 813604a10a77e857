"""Record a server, plan, start the printed line, and play the same traffic again."""

import json
import random
import sys

import pytest
from click.testing import CliRunner
from sglang.test.ci.ci_register import register_cpu_ci

from support.servers.kl import OUR_CACHE
from support.servers.stores import wait_until_still
from unified_cache.cpu.exact import ExactModel
from unified_cache.cpu.server import CpuServer
from unified_cache.tools.cli import main
from unified_cache.tools.client import Client
from unified_cache.tools.conversations import Turn, play, write_text, write_turns

register_cpu_ci(est_time=300, suite="nightly")

STATES = "--mamba-track-interval 16 --mamba-radix-cache-strategy extra_buffer"


def chat():
    return write_turns(300, users=24)


def documents():
    """Short questions on long texts, some of them far more popular than others."""
    rng = random.Random(1)
    texts = [write_text(rng, rng.randint(300, 700)) for _ in range(30)]
    asked = rng.choices(texts, [1 / rank for rank in range(1, 31)], k=200)
    return [Turn(None, text + write_text(rng, rng.randint(8, 40)), 6) for text in asked]


def agents():
    """Long runs of short replies and long results, after one system prompt."""
    rng, turns = random.Random(2), []
    system, runs = write_text(rng, 200), [[] for _ in range(10)]
    for number in range(200):
        run = rng.choice(runs)
        if len(run) > rng.randint(6, 14):
            run.clear()
        result = write_text(rng, rng.randint(20, 160))
        turns.append(Turn(run[-1] if run else None, result if run else system + result, 10))
        run.append(number)
    return turns


def hit_rate(server, turns, concurrency):
    played = list(play(Client(server.url), turns, concurrency=concurrency))
    hits = sum(turn.reply.cached_tokens for turn in played)
    return hits / sum(len(turn.prompt) for turn in played)


@pytest.mark.parametrize(
    ("traffic", "concurrency", "pattern", "memory", "flags"),
    [
        (chat, 4, "MSFMSF", 3 << 19, f"--page-size 16 {STATES} --max-mamba-cache-size 24"),
        (documents, 2, "SSSF", 2 << 20, "--page-size 1 --swa-full-tokens-ratio 0.8"),
        (agents, 6, "MMMF", 1 << 20, "--page-size 32 --mamba-full-memory-ratio 0.9"),
    ],
    ids=["chat", "documents", "agents"],
)
def test_the_prediction_holds(tmp_path, traffic, concurrency, pattern, memory, flags):
    model, recording = (
        ExactModel(pattern, context_length=4096).save(tmp_path / "model"),
        tmp_path / "traffic.jsonl",
    )
    turns, line = traffic(), [*OUR_CACHE, "--chunked-prefill-size", "256", *flags.split()]
    env = {"UNIFIED_CACHE_RECORD": str(recording)}
    with CpuServer(model, line, memory=memory, env=env) as server:
        before = hit_rate(server, turns, concurrency)
        info = Client(server.url).server_info()
        wait_until_still(lambda: recording.stat().st_size)

    # Without its peak, `plan` keeps room for as many running requests as the line has.
    options = "--memory", f"{memory}B", "--concurrency", concurrency, "--json"
    words = ["plan", recording, *options, "--", "--model", model, *line]
    result = CliRunner().invoke(main, list(map(str, words)))
    assert result.exit_code == 0, result.stderr
    plan = json.loads(result.stdout)
    with CpuServer(model, plan["verdict"]["flags"], memory=memory) as server:
        after = hit_rate(server, turns, concurrency)

    given, verdict = plan["given"], plan["verdict"]
    print(verdict["text"], f"Ceiling {plan['ceiling']['hit_rate']:.1%}.")
    print(f"As given {before:.1%} for {given['hit_rate']:.1%}, then {after:.1%} for", end=" ")
    print(f"{verdict['hit_rate']:.1%}")
    assert before == pytest.approx(given["hit_rate"], abs=0.03)
    assert after == pytest.approx(verdict["hit_rate"], abs=0.03)
    assert before + 0.03 < after < plan["ceiling"]["hit_rate"] - 0.01, "the pools did not matter"
    shown = info["unified_cache"]
    assert info["radix_eviction_policy"] == shown["policy"] == "adaptive"
    assert shown == info["internal_states"][0]["unified_cache"]
    assert not shown["shared_memory"]
    assert {name: size or 0 for name, size in shown["pools"].items()}.items() <= given.items()


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
