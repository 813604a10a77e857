"""What `retain` and the tenants' cap gain under a flood. With -rP, the figures are printed."""

import random
import runpy
import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.commands import ROOT
from support.in_process.exporting import exporting, read, samples
from support.in_process.hints import CLIENTS, flood, retain
from support.in_process.scheduler import follow_up, text
from support.in_process.traffic import traffic
from unified_cache.metrics.tenants import MOST_UNNAMED
from unified_cache.replay.host import host_tier
from unified_cache.replay.settings import SHAPES

register_cpu_ci(est_time=450, suite="nightly")

POOLS = {"tokens": 16384, "window_tokens": 4096, "states": 48, "page": 16, "window": 64}
CAP = {"UNIFIED_CACHE_TENANT_SHARE": "0.5"}
LAYOUTS = [
    *({"shape": shape} for shape in SHAPES),
    {"shape": "swa+mamba", "shared": True},
    {"shape": "swa+mamba", "tokens": 4096, "states": 16, "server_args": host_tier("write_back", 4)},
    {"shape": "swa", "tokens": 4096, "server_args": host_tier("write_through", 4)},
]


def agents_return(server, hint, history_of, output, agents=6, rounds=6):
    """The share of their returns that hit. All have one system prompt, and tools of uneven pace."""
    rng, system, hits = random.Random(0), text(256), 0
    turns = [server.serve(system + text(100), output, **hint) for _ in range(agents)]
    for _ in range(rounds):
        for number in rng.sample(range(agents), agents):
            flood(server, rng.choice([2, 10, 60]))
            last = turns[number]
            turns[number] = server.serve(
                history_of(last) + text(rng.choice([20, 90])), output, **hint
            )
            hits += turns[number].hit >= len(last.prompt) - 80
    return hits / (agents * rounds)


@pytest.mark.parametrize("layout", [*LAYOUTS[:5], {"shape": "swa", "eagle": True}], ids=str)
@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize("output", [2, 70])
def test_agents_that_retain_come_back_to_a_hit(layout, client, output):
    shares = []
    for hint in retain(), {}:
        with traffic(None, **POOLS | layout) as server:
            shares.append(agents_return(server, hint, CLIENTS[client], output))
    print(f"returns that hit: {shares[0]:.0%} with retain, {shares[1]:.0%} without")
    assert shares[0] >= 0.95
    assert shares[0] > shares[1]


@pytest.mark.parametrize("shape", ["full", "swa+mamba"])
@pytest.mark.parametrize("fields", [{"priority": 1}, retain(3600)], ids=["priority", "retain"])
def test_agents_keep_their_privilege_among_users_who_miss(shape, fields):
    """Sixty users do not fit, so their misses run the agents' leases down in every pause."""
    shares = []
    for privilege in fields, {}:
        with traffic(None, shape=shape, **POOLS) as server:
            rng, system, users, hits = random.Random(0), text(256), [None] * 60, 0
            turns = [server.serve(system + text(100), 70, **privilege) for _ in range(6)]
            for number in (n for _ in range(4) for n in rng.sample(range(6), 6)):
                for _ in range(rng.choice([2, 10, 60])):
                    last = users[user := rng.randrange(len(users))]
                    is_new = last is None or len(last.prompt) > 700
                    users[user] = server.serve(text(300) if is_new else follow_up(last, 100))
                last = turns[number]
                turns[number] = server.serve(follow_up(last, 60), 70, **privilege)
                hits += turns[number].hit >= len(last.prompt) - 80
        shares.append(hits / 24)
    print(f"returns that hit: {shares[0]:.0%} with the privilege, {shares[1]:.0%} without")
    assert shares[0] >= 0.95
    assert shares[0] > shares[1]


def small_tenants_hits(server, bulk_requests, **bulk_fields):
    """Four users chat at random. The bulk job asks twice about each of its documents."""
    rng, turns, hits = random.Random(0), [None] * 4, 0
    for _ in range(48):
        for _ in range(bulk_requests // 2):
            document = text(500)
            for _ in range(2):
                server.serve(document + text(30), cache_salt="bulk", **bulk_fields)
        user = rng.randrange(len(turns))
        last = turns[user]
        prompt = text(200) if last is None or len(last.prompt) > 900 else follow_up(last, 60)
        turns[user] = server.serve(prompt, 40, extra_key="small")
        hits += turns[user].hit
    return hits


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_a_small_tenant_keeps_its_hits_beside_a_bulk_job(layout):
    hits = []
    for bulk_requests, environment in (0, {}), (40, CAP), (40, {}):
        with traffic(None, environment=environment, **POOLS | layout) as server:
            hits.append(small_tenants_hits(server, bulk_requests))
    alone, capped, uncapped = hits
    print(f"of its hits alone: {capped / alone:.0%} with the cap, {uncapped / alone:.0%} without")
    assert capped >= 0.9 * alone
    assert capped > uncapped


@pytest.mark.parametrize("fields", [{"priority": 9}, retain()], ids=["priority", "retain"])
def test_nothing_that_a_client_sends_lifts_the_cap(fields):
    hits = []
    for bulk_requests in 0, 12:
        with traffic(None, environment=CAP, shape="swa+mamba", **POOLS) as server:
            hits.append(small_tenants_hits(server, bulk_requests, **fields))
    assert hits[1] >= 0.9 * hits[0]


def test_a_hundred_thousand_salts_leave_memory_and_series_bounded():
    """Each has a priority of its own too, and asks to be retained for an hour."""
    footprint = runpy.run_path(str(ROOT / "scripts" / "footprint.py"))["footprint"]
    hint, sizes = retain(3600), []
    with exporting(
        None, traffic, environment=CAP, **POOLS | {"shape": "full", "max_running": 16}
    ) as server:
        monitor = server.engine.cache.monitor
        monitor.metrics.tenants.slot_bytes = 1, 0
        for first in range(0, 100_000, 100):
            for number in range(first, first + 100):
                server.submit(text(33), [1], cache_salt=f"salt {number}", priority=number, **hint)
            server.run()
            if first % 5000 == 0:
                sizes.append(footprint(server.engine).host)
        server.publish()
        tenants = {sample.labels["tenant"] for sample in samples() if "tenant" in sample.labels}
        assert read("unified_cache_tenant_miss_tokens_total") == 33 * 100_000
    print(f"{len(tenants)} labels, and MB: {[round(size / 1e6, 1) for size in sizes]}")
    assert len(tenants) <= MOST_UNNAMED + 1
    assert max(sizes[10:]) < 1.05 * max(sizes[:10])


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
