"""Looks into SGLang's shared pools, where a slot is a virtual id and its page can move."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
from sglang.srt.mem_cache.pool_host.base import HostKVCache

from support.capabilities import TELLS_SHARED_POOLS_OF_EACH_COPY
from support.sglang_api import page_tables
from unified_cache.replay.release import release


@contextmanager
def copies_on_cpu():
    """Unlike a GPU's direct copies, those of the CPU can step over the shared buffer's rows."""
    stream = SimpleNamespace(wait_event=lambda copy: copy.synchronize())
    with (
        patch.object(HostKVCache, "_require_packed_device_rows", lambda *_: None, create=True),
        patch.object(torch.cuda, "current_stream", lambda *_: stream),
    ):
        yield


def hold_still_during_copies(engine):
    """As the scheduler does, unless the controller tells the pools of each copy."""
    if not TELLS_SHARED_POOLS_OF_EACH_COPY and (controller := engine.cache.cache_controller):
        busy = controller.has_inflight_device_transfers
        engine.allocator.set_host_transfer_move_gate(lambda: not busy())


def pools_of(engine):
    """By the names that the checks use for them."""
    allocator = engine.allocator
    pools = {"FULL": allocator.full_attn_allocator}
    if engine.settings.has_window:
        (pools["SWA"],) = release().window_allocators(allocator)
    if engine.settings.has_state:
        pools["mamba"] = allocator.mamba_allocator
    return pools


def places(pool):
    """For each virtual page, where it lies, or -1. The table is live."""
    return page_tables(pool).virtual_to_physical.numpy()


def check_owners(name, pool, held):
    """The virtual pages `held` are all that the pool has placed, and each has a place to itself."""
    where, back = places(pool), page_tables(pool).physical_to_virtual.numpy()
    placed = np.flatnonzero(where[1:] >= 0) + 1  # page 0 is for padding
    complaint = f"{name} pages are lost, or owned twice"
    assert np.array_equal(np.sort(held), placed), f"{complaint}: {held} held, {placed} placed"
    assert pool.allocated_count() == len(placed) * pool.page_size, f"{complaint}: miscounted"
    assert np.array_equal(back[where[placed]], placed), f"{name} pages would be moved for others"
    assert np.count_nonzero(back > 0) == len(placed), f"{complaint}: a place has no page"
    if pool.free_virtual_ids is not None:  # windows go by the ids of their FULL partners
        ids = np.sort(np.concatenate([pool.free_virtual_ids.numpy(), placed]))
        assert np.array_equal(ids, np.arange(pool.min_page_index, len(where) - 1)), complaint


def check_host_pool(name, pool, slots, hashes, is_settled, landing=()):
    """Behind shared pools, those of the host may share a buffer and have virtual ids too."""
    backing = pool.shared_allocation_domain
    taken = backing.sides[pool.pool_label].live_page_count * pool.page_size
    owned = [*slots, *landing]
    assert len(set(owned)) == len(owned) == taken, f"host {name} is lost, or owned twice"
    if is_settled and len(slots):
        rows = backing.page_buffer(pool.pool_label).view(-1, pool.size_per_token)
        found = rows[backing.translate_indices(pool.pool_label, torch.from_numpy(slots))]
        found = found.view(torch.int64).numpy()[:, 0]
        assert np.array_equal(found, hashes), f"the host holds wrong {name}"
