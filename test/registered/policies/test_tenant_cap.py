"""UNIFIED_CACHE_TENANT_SHARE: a tenant over its share pays for the room that others need."""

import random
import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.in_process.hints import retain
from support.in_process.scheduler import text
from support.in_process.traffic import traffic
from unified_cache.core.eviction import tenants
from unified_cache.core.eviction.tenants import Ranking

register_cpu_ci(est_time=3, suite="unit")

POOLS = {"tokens": 16384, "window_tokens": 4096, "states": 48, "page": 16, "window": 64}
CAP = {"UNIFIED_CACHE_TENANT_SHARE": "0.5"}


def flood(server, count, tenant):
    for _ in range(count):
        server.serve(text(512), cache_salt=tenant)


def tokens_of(server, tenant):
    return server.engine.cache.contents.device.tenants.slots.get(tenant, [0])[0]


def test_a_tenant_fills_the_pool_until_another_wants_the_room():
    with traffic(None, environment={"UNIFIED_CACHE_TENANT_SHARE": "0.25"}, **POOLS) as server:
        flood(server, 64, "first")
        assert tokens_of(server, "first") > 15000
        for tenant in ["second", "third", "fourth", "first"] * 16:
            flood(server, 1, tenant)
        assert tokens_of(server, "first") <= 4096 + 512


def test_a_tenant_that_has_gone_loses_its_room_unless_it_has_retained_it(monkeypatch):
    monkeypatch.setattr(tenants, "IDLE_ADMISSIONS", 100)
    with traffic(None, environment=CAP, **POOLS) as server:
        server.serve(text(512), cache_salt="paused", **retain())
        flood(server, 8, "gone")
        flood(server, 99, "bulk")
        assert tokens_of(server, "gone") == 8 * 512
        flood(server, 12, "bulk")
        assert tokens_of(server, "gone") == 0
        assert tokens_of(server, "paused") == 512


def test_the_ranking_agrees_with_sorting():
    rng, ranking, amounts = random.Random(0), Ranking(), dict.fromkeys("abcdefgh", 0)
    for _ in range(3000):
        tenant, limit = rng.choice(list(amounts)), rng.randrange(12)
        change = rng.randint(-amounts[tenant], 5)
        amounts[tenant] += change
        ranking.add(tenant, change)
        largest = sorted((t for t in amounts if amounts[t] > limit), key=lambda t: -amounts[t])
        assert (ranking.above(limit, 3), ranking.total) == (largest[:3], sum(amounts.values()))


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
