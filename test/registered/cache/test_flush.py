"""A flush frees the old cache at once. A server never calls the garbage collector, and freezes all
that exists at start-up, so these tests run without one.
"""

import gc
import sys
import weakref
from contextlib import contextmanager

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.in_process.exporting import exporting
from support.in_process.hints import release, retain
from support.in_process.scheduler import follow_up, text
from support.in_process.traffic import traffic
from unified_cache.core.policies import POLICIES
from unified_cache.core.policies.adaptive.watches import Watch
from unified_cache.core.tree.node import Node, Record
from unified_cache.replay.host import WRITE_POLICIES, host_tier

register_cpu_ci(est_time=5, suite="unit")

POOLS = {"shape": "swa+mamba", "tokens": 4096, "window_tokens": 1536, "states": 24, "page": 16}
WATCHED = {"kv_events_config": '{"publisher": "null"}', "enable_session_radix_cache": True}
SETTINGS = {
    **{policy: {"policy": policy} for policy in POLICIES},
    **{name: {"server_args": WATCHED | host_tier(name, 2)} for name in WRITE_POLICIES},
    "full": {"shape": "full"},
    "shared": {"shared": True},
    "capped": {"environment": {"UNIFIED_CACHE_TENANT_SHARE": "0.5"}},
    "store": {"storage_bytes": 1e9},
}


@contextmanager
def no_collector():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def fill(server):
    for number, hint in enumerate([{}, retain(), release()] * 4):
        fields = {"priority": number % 2, "cache_salt": "ab"[number % 2], **hint}
        server.serve(follow_up(server.serve(text(300), 70, **fields)), **fields)
    chain = server.serve(text(64))
    for _ in range(40):  # long enough for a shortcut
        chain = server.serve(follow_up(chain, 16))


def census():
    """How many there are of each class that the collector cannot see: each refers to its class."""
    return [sys.getrefcount(kind) for kind in (Node, Record, Watch)]


def parts_of(contents):
    """Weak references to all of our objects that only it refers to, or that refer back to it."""
    seen, found = {id(contents)}, [contents]
    for each in found:
        for other in gc.get_referents(each):
            module = type(other).__module__
            is_ours = module.startswith("unified_cache.") or isinstance(other, list | dict)
            if is_ours and id(other) not in seen:
                seen.add(id(other))
                found.append(other)
    return [weakref.ref(each) for each in found if type(each).__weakrefoffset__]


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_nothing_of_the_old_cache_is_left(settings):
    settings = {"policy": None, **POOLS, **settings}
    with exporting(settings.pop("policy"), traffic, **settings) as server, no_collector():
        cache, empty = server.engine.cache, census()
        for _ in range(2):
            fill(server)
            assert census() > empty
            old = parts_of(cache.contents)
            assert server.flush()
            lasting = {id(part()) for part in parts_of(cache.contents)}
            assert not [type(p()).__name__ for p in old if p() and id(p()) not in lasting]
            assert census() == empty


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
