"""Hits against stock SGLang's, with host pools four times the device's."""

import sys
from dataclasses import replace

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.commands import script
from unified_cache.replay.host import WRITE_POLICIES, host_tier
from unified_cache.replay.settings import SHAPES, Settings

register_cpu_ci(est_time=240, suite="nightly")

habits, mixes = map(script, ("habits", "mixes"))

POOLS = {"page": 16, "tokens": 1024, "window_tokens": 768, "states": 12, "max_running": 1}
SMALL = Settings(window=32, chunk=256, context=900, **POOLS)
USERS = 20


def conversations(seed, turns=600):
    """They overflow both tiers. Users return at random, so recency is hard to beat."""
    writer, histories, texts = habits.Writer(seed), {}, []
    system_prompts = [writer.exactly(80) for _ in range(2)]
    for user in writer.choices(range(USERS), k=turns):
        if user not in histories or len(histories[user]) > 500:
            histories[user] = writer.choice(system_prompts)
        prompt, output = histories[user] + writer.about(60), writer.about(40)
        histories[user] = prompt + output
        texts.append((prompt, output))
    return texts


def with_host(shape, write_policy):
    arguments = {**host_tier(write_policy, 4), "mamba_track_interval": 64}
    return replace(SMALL, shape=shape, server_args=arguments)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("write_policy", WRITE_POLICIES)
@pytest.mark.parametrize("seed", range(2))
def test_the_default_policy_is_at_most_half_a_point_behind_stock(shape, write_policy, seed):
    ours, stock = mixes.hit_rates(conversations(seed), with_host(shape, write_policy))
    print(f"{ours:.1%} against {stock:.1%}")
    assert ours >= stock - 0.005


@pytest.mark.parametrize("shape", ["full", "swa+mamba"])
def test_write_back_hits_more_than_write_through(shape, policy):
    back, through = (
        sum(
            mixes.play(
                conversations(0), replace(with_host(shape, write_policy), policy=policy)
            ).hits
        )
        for write_policy in ("write_back", "write_through")
    )
    assert back > through


@pytest.mark.parametrize("shape", ["full", "swa+mamba"])
def test_the_default_policy_uses_the_host_as_well_as_it_would_a_device_of_that_size(shape):
    """Either side can lead on a single seed, so this sums several."""
    larger = {pool: 4 * POOLS[pool] for pool in ("tokens", "window_tokens", "states")}
    tiers = with_host(shape, "write_through")
    alone = replace(tiers, server_args={"mamba_track_interval": 64}, **larger)
    with_a_host, without = (
        sum(sum(mixes.play(conversations(seed, 100), settings).hits) for seed in range(8))
        for settings in (tiers, alone)
    )
    assert with_a_host >= 0.99 * without


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
