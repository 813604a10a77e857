"""Real servers with host pools four times the device's, on workloads that overflow the device."""

import random
import sys
from statistics import mean

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.commands import script
from support.servers.crowding import HOST_TIER, PAGED, SMALL_POOLS, assert_exact_under_eviction
from support.servers.kl import OUR_CACHE
from support.servers.operations import read_metrics
from unified_cache.cpu.exact import ExactModel
from unified_cache.cpu.server import CpuServer
from unified_cache.launch.serving import serving
from unified_cache.names import BACKEND
from unified_cache.replay.host import WRITE_POLICIES
from unified_cache.replay.scheduler import Scheduler
from unified_cache.tools.client import Client
from unified_cache.tools.conversations import play, write_text, write_turns
from unified_cache.tools.exactness import matches_oracle

register_cpu_ci(est_time=450, suite="nightly")

mixes = script("mixes")

# With a mamba layer first, stock SGLang 1.0.1 would serve wrong tokens from the host.
MODEL = ExactModel("SMFSMF")
DEVICE_TOKENS = 1024
FLAGS = (
    f"--max-total-tokens {DEVICE_TOKENS} --max-mamba-cache-size 24 --page-size 16"
    " --mamba-track-interval 16 --mamba-radix-cache-strategy extra_buffer"
    " --chunked-prefill-size 128 --enable-hierarchical-cache --hicache-ratio 4"
)
TURNS, USERS, SEEDS = 120, 24, 24
HALF_A_POINT = 0.005


def flags_for(write_policy):
    return [*FLAGS.split(), "--hicache-write-policy", write_policy]


def served(write_policy, cache):
    """The turns of seed 0, as a real server answers them. None is stock's cache."""
    turns = write_turns(TURNS, users=USERS)
    with CpuServer(MODEL, [*flags_for(write_policy), *(OUR_CACHE if cache else ())]) as server:
        assert "hicache_attached=True" in server.log()
        played = list(play(Client(server.url), turns, concurrency=1, logprobs=True))
    assert all(matches_oracle(MODEL, turn) for turn in played)
    assert sum(len(turn.tokens) + turn.reply_length for turn in turns) > 5 * DEVICE_TOKENS
    return played


def hit_rate(played):
    return sum(turn.reply.cached_tokens for turn in played) / sum(len(t.prompt) for t in played)


def written(seed):
    """The prompts of a seed's turns, with made-up replies."""
    rng, texts = random.Random(f"replies {seed}"), []
    for turn in write_turns(TURNS, users=USERS, seed=seed):
        prompt, reply = ([], []) if turn.parent is None else texts[turn.parent]
        texts.append(([*prompt, *reply, *turn.tokens], list(write_text(rng, turn.reply_length))))
    return texts


@pytest.fixture
def replay_settings(tmp_path):
    """Gives the settings of the replay that stands for one of these servers."""
    model = ["--model-path", str(MODEL.save(tmp_path)), "--dtype", "float32"]

    def settings(write_policy, cache):
        line = [*model, *flags_for(write_policy)]
        return serving(line, memory=1 << 28, concurrency=1, cache=cache).settings

    return settings


@pytest.mark.parametrize("write_policy", WRITE_POLICIES)
def test_over_seeds_the_default_policy_is_at_most_half_a_point_behind_stock(
    replay_settings, write_policy
):
    """Except under selective writing, either cache can lead by over a point on a single seed."""
    settings = replay_settings(write_policy, BACKEND)
    rates = (mixes.hit_rates(written(seed), settings) for seed in range(SEEDS))
    leads = [ours - stock for ours, stock in rates]
    print(f"a lead of {mean(leads):.2%}, from {min(leads):.2%} to {max(leads):.2%}")
    assert mean(leads) >= -HALF_A_POINT


@pytest.mark.parametrize("cache", [BACKEND, None], ids=["ours", "stock"])
def test_under_write_through_a_server_hits_as_its_replay_does(replay_settings, monkeypatch, cache):
    """So the comparison over seeds, for which real servers are too slow, holds for them too."""
    played = served("write_through", cache)
    texts = [(turn.prompt, turn.reply.output_ids) for turn in played]
    settings = replay_settings("write_through", cache)
    hits = [turn.reply.cached_tokens for turn in played]
    print(f"{hit_rate(played):.2%} of the prompt tokens hit")
    # Many decode steps at once evict a page sooner, which can change a later victim.
    assert sum(mixes.play(texts, settings).hits) == pytest.approx(sum(hits), rel=HALF_A_POINT / 2)
    decode = Scheduler.decode
    monkeypatch.setattr(Scheduler, "decode", lambda scheduler, _: decode(scheduler, 1))
    assert mixes.play(texts, settings).hits == hits


@pytest.mark.parametrize("write_policy", ["write_through_selective", "write_back"])
def test_a_server_is_at_most_half_a_point_behind_stock(write_policy):
    ours, stock = (hit_rate(served(write_policy, cache)) for cache in (BACKEND, None))
    print(f"{ours:.2%} against {stock:.2%}")
    assert ours >= stock - HALF_A_POINT


def test_the_default_policy_is_exact_under_write_back():
    """The KL test's TestHiCache has write-through."""
    model = ExactModel("MSFMSF")
    flags = [*SMALL_POOLS, *PAGED, *HOST_TIER, "--hicache-write-policy", "write_back"]
    with CpuServer(model, [*flags, "--enable-metrics"]) as server:
        assert_exact_under_eviction(Client(server.url), model)
        assert read_metrics(server.url)["load_back_tokens_total"] > 0


def test_a_draft_models_kv_comes_back_from_the_host_too(tmp_path):
    model = ExactModel("SFSF")
    flags = (
        "--speculative-algorithm EAGLE --speculative-eagle-topk 1 --speculative-num-steps 3"
        f" --speculative-num-draft-tokens 4 --max-total-tokens {DEVICE_TOKENS} --page-size 16"
        " --chunked-prefill-size 128 --enable-hierarchical-cache --hicache-ratio 4 --enable-metrics"
    )
    draft = ["--speculative-draft-model-path", model.save_draft(tmp_path)]
    with CpuServer(model, [*OUR_CACHE, *flags.split(), *draft]) as server:
        client, prompt = Client(server.url), list(range(16, 216))
        cold = client.generate(prompt, 40)
        for _ in range(3):
            client.isolated().generate(prompt * 2, 1)
        warm = client.generate(prompt, 40)
        assert read_metrics(server.url)["load_back_tokens_total"] > warm.cached_tokens == 192
    # A draft that read wrong KV would guess wrong, and need more steps.
    assert (warm.output_ids, warm.verify_steps) == (cold.output_ids, cold.verify_steps)
    assert cold.verify_steps < 20


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
