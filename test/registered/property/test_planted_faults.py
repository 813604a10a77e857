"""The model check passes the cache as it is, and fails it with any one of these faults."""

import re
import sys
from collections import Counter
from unittest.mock import patch

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.model_check.walk import choose, on_shared_pools, walk, with_storage
from support.model_check.world import CHOICES, RULES
from unified_cache.cache.api import Cache
from unified_cache.cache.reclaim import Reclaimer
from unified_cache.cache.states import RequestStates, TrackedState
from unified_cache.core.eviction.queue import EvictionQueue
from unified_cache.core.eviction.waiting import Waiting
from unified_cache.core.history.usage import Usage
from unified_cache.core.tree.key import Key
from unified_cache.core.tree.tier import Tier
from unified_cache.core.tree.windows import Window
from unified_cache.engine.pools import Pools
from unified_cache.host.transfers import Transfers
from unified_cache.storage import objects
from unified_cache.storage.fetch import Fetches

register_cpu_ci(est_time=18, suite="unit")

POLICIES = len(CHOICES["policy"])
EPISODES = [
    *[
        (episode, {"shared": False, "storage": None})
        for episode in range(len(CHOICES["shape"]) * POLICIES)
    ],
    *[(episode, on_shared_pools(episode)) for episode in range(POLICIES)],
    *[(episode, with_storage(episode)) for episode in range(48)],
]
STEPS = 150
FAULTS = []


def quick_walk():
    return sum((walk(0, episode, STEPS, **fixed) for episode, fixed in EPISODES), Counter())


def fault(owner, method, complaint, where):
    """Replaces a method, which it is given first. `where` skips episodes that never call it."""

    def plant(faulty):
        sound = getattr(owner, method)
        planted = patch.object(owner, method, lambda *args, **kw: faulty(sound, *args, **kw))
        FAULTS.append(pytest.param(planted, complaint, where, id=faulty.__name__))

    return plant


def shape(name):
    return lambda choices: choices["shape"] == name


def shared(part):
    return lambda choices: part in choices["shape"] and choices["shared"]


@fault(Usage, "admit", "refreshed, but not restored", shape("mamba"))
def an_ancestors_snapshot_is_refreshed(admit, usage, attempt, key, node):
    admit(usage, attempt, key, node)
    while node.end:
        node.used, node = usage.clock, node.parent


@fault(Waiting, "protect", "refreshed, but not restored", shape("swa"))
def a_refused_request_refreshes_a_snapshot(protect, waiting, point):
    protect(waiting, point)
    point.used += 1


@fault(
    Window, "__init__", "dead tail|left only|deepest available|wrong SWA|no window", shape("swa")
)
def a_window_is_one_page_short(init, window, length, page, join):
    init(window, max(length - page, 1), page, join)


@fault(Reclaimer, "free_all", "FULL pages are lost, or owned twice", shape("full"))
def kv_is_freed_twice(free, reclaimer):
    reclaimer.device.backlog += reclaimer.device.backlog[:1]
    free(reclaimer)


@fault(Cache, "on_release", "mamba pages are lost", shape("mamba"))
def an_interrupted_request_leaks_a_state(release, cache, req, *, checkpointed):
    release(cache, req, checkpointed=checkpointed)
    if not checkpointed:
        cache.pools.take_state()


@fault(RequestStates, "latest", "wrong states", shape("mamba"))
def a_state_is_stored_at_the_wrong_depth(latest, snapshots, *args):
    snapshot = latest(snapshots, *args)
    return snapshot and TrackedState(snapshot.depth - snapshots._pools.page, snapshot.tracking_slot)


@fault(Tier, "_prune", "is a dead tail", shape("swa+mamba"))
def a_dead_tail_is_not_pruned(prune, tier, node):
    if node.resumable or node.children:
        prune(tier, node)


@fault(Tier, "_windows_reach", "deepest available", shape("swa"))
def a_hit_within_a_node_is_missed(*_):
    return False


@fault(Key, "__init__", "wrong full|but the deepest", shape("full"))
def the_salt_is_ignored(init, key, tokens, namespace=(), *args, **options):
    init(key, tokens, (*namespace[:1], None, *namespace[2:]), *args, **options)


@fault(Cache, "unlock", "slots are locked, but requests need", shape("full"))
def a_lock_is_never_released(*_):
    pass


@fault(EvictionQueue, "peek", "were called evictable", shape("swa"))
def the_last_victim_is_never_found(peek, queue):
    return peek(queue) if len(queue.entries) > 1 else None


@fault(
    Transfers,
    "guard_write_backs",
    "wrong|were called evictable|host .* is lost",
    lambda choices: choices["host"] == "write_back",
)
def slots_are_freed_before_their_copy_has_left(*_):
    pass


@fault(Reclaimer, "give_up_duplicates", "sends were freed", lambda choices: choices["sends"])
def duplicates_are_freed_under_a_transfer(give_up, reclaimer, duplicates, req):
    give_up(reclaimer, duplicates, None)


@fault(Reclaimer, "transfer_ended", "the cache counts", lambda choices: choices["sends"])
def duplicates_are_held_for_ever(*_):
    pass


@fault(
    Cache,
    "_follow_role",
    "holds wrong window|wrong state|deepest available",
    lambda choices: choices["sends"],
)
def a_change_of_role_goes_unnoticed(*_):
    pass


@fault(Reclaimer, "free_due", "given up, but not freed", shape("full"))
def a_call_forgets_to_free(*_):
    pass


@fault(Pools, "rebind_pages", "SWA pages would be moved for others", shared("swa"))
def compaction_is_not_told_of_a_windows_new_owner(_, pools, table, source, target):
    places, old, new = table.virtual_to_physical, source // pools.page, target // pools.page
    places[new], places[old] = places[old], -1


@fault(Pools, "rebind_pages", "wrong window|wrong SWA", shared("swa"))
def a_windows_pages_are_handed_over_in_reverse(rebind, pools, table, source, target):
    rebind(pools, table, source.flip(0), target)


@fault(Cache, "on_release", "mamba pages are lost", shared("mamba"))
def a_shared_state_is_leaked(release, cache, req, *, checkpointed):
    release(cache, req, checkpointed=checkpointed)
    cache.pools.take_state()


@fault(RequestStates, "latest", "wrong states", shared("mamba"))
def a_shared_state_is_stored_at_the_wrong_depth(latest, snapshots, *args):
    snapshot = latest(snapshots, *args)
    return snapshot and TrackedState(snapshot.depth - snapshots._pools.page, snapshot.tracking_slot)


def has_store(choices):
    return choices["host"] and choices["storage"]


@fault(objects, "_is_sound", "wrong", has_store)
def no_checksum_is_compared(*_):
    return True


@fault(Fetches, "_give_up_landing", "host .* lost", has_store)
def a_failed_read_keeps_its_slots(_, fetches, fetch):
    if fetch.landing is not None:
        fetches._tier.unlock(fetch.landing.anchor)
        fetch.landing = None


@fault(Transfers, "last_write", "wrong", has_store)
def a_point_is_stored_before_it_has_reached_the_host(*_):
    return None


def test_the_sound_cache_passes_with_every_shape_and_policy():
    seen = quick_walk()
    happenings = [
        *RULES,
        "hits",
        "chunks",
        "finishes",
        "backups",
        "loads",
        "sends",
        "holds",
        "received hits",
        "held for room",
        "held for shared_prefix",
        "followers' hits",
        "FULL moves",
        "SWA moves",
        "mamba moves",
        "fetches",
        *(f"store {error}" for error in ("damaged", "failed", "timeout", "skipped")),
    ]
    assert [name for name in happenings if not seen[name]] == []


@pytest.mark.parametrize(("planted", "complaint", "where"), FAULTS)
def test_the_same_steps_catch(planted, complaint, where):
    with planted, pytest.raises(AssertionError) as caught:
        for episode, fixed in EPISODES:
            if where(choose(0, episode) | fixed):
                walk(0, episode, STEPS, **fixed)
    assert re.search(complaint, str(caught.value))


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
