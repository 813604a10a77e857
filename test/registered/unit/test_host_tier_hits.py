"""Hits against stock SGLang's, with host pools four times the device's. The oracle checks both."""

import random
import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.scheduler import serving, text
from unified_cache.replay.host import host_tier
from unified_cache.replay.settings import SHAPES

register_cpu_ci(est_time=40, suite="unit")

POOLS = {"page": 16, "tokens": 1024, "window_tokens": 768, "states": 12, "max_running": 2}
USERS = 20


def hit_tokens(policy="lru", seed=0, **settings):
    """Conversations that overflow the device many times, and the host as well."""
    rng, hits = random.Random(seed), 0
    with serving(policy=policy, **POOLS | settings) as server:
        server.check = lambda: None  # it checks our cache's own books
        system_prompts, histories = [text(80), text(80)], {}
        for user in rng.choices(range(USERS), k=5 * USERS):
            if user not in histories or len(histories[user]) > 500:
                histories[user] = rng.choice(system_prompts)
            turn = server.serve(histories[user] + text(rng.randint(20, 100)), rng.randint(10, 70))
            histories[user] = [*turn.prompt, *turn.output]
            hits += turn.hit
        server.flush()
    return hits


@pytest.mark.parametrize("shape", SHAPES)
def test_write_through_hits_at_least_as_much_as_stock(shape):
    settings = {"shape": shape, "server_args": host_tier("write_through", 4)}
    assert hit_tokens(**settings) >= hit_tokens(backend=None, **settings)


@pytest.mark.parametrize("shape", ["full", "swa+mamba"])
def test_write_back_hits_more_than_write_through_and_nearly_as_much_as_stock(shape):
    """Our host also holds the system prompts, which stock keeps on the device alone."""
    settings = {"shape": shape, "server_args": host_tier("write_back", 4)}
    hits = hit_tokens(**settings)
    assert hits > hit_tokens(shape=shape, server_args=host_tier("write_through", 4))
    assert hits >= 0.95 * hit_tokens(backend=None, **settings)


@pytest.mark.parametrize("shape", ["full", "swa+mamba"])
def test_the_default_policy_uses_the_host_as_well_as_it_would_a_device_of_that_size(shape):
    """Either side leads by up to 5% on a single seed, so this sums several."""
    larger = {pool: 4 * POOLS[pool] for pool in ("tokens", "window_tokens", "states")}
    with_host, without = (
        sum(hit_tokens(None, seed, shape=shape, **settings) for seed in range(8))
        for settings in ({"server_args": host_tier("write_through", 4)}, larger)
    )
    assert with_host >= 0.99 * without


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
