"""Checks on a scheduler that trust nothing the cache says about its contents."""

import numpy as np
import torch
from xxhash import xxh32_intdigest

from support.sglang_api import WINDOW_FLOOR, physical_slots
from unified_cache.replay.pools import FULL_LAYER, window_layers
from unified_cache.replay.release import release
from unified_cache.replay.scheduler import Model

HEAD_DIM = 4
"""Four half-precision numbers hold one hash."""


def _hashes_in(buffer):
    return buffer.view(len(buffer), -1).view(torch.int64)[:, 0]


class Oracle(Model):
    """Writes a hash of the namespace and the prefix into each slot, and reads back what a model
    would. The hashes are in the pools' own buffers, so whatever copies KV or states copies them.
    """

    def __init__(self, engine):
        self.engine, self.settings = engine, engine.settings
        kv = engine.allocator.get_kvcache()
        if not self.settings.all_window:
            self.full = _hashes_in(kv.get_key_buffer(FULL_LAYER))
        self.windows = [_hashes_in(kv.get_key_buffer(n)) for n in window_layers(self.settings)]
        if self.windows:
            self.window = self.windows[0]
        if self.settings.has_state:
            self.states = _hashes_in(engine.states.buffers.mamba_cache.temporal[0])
        self._expected = {}

    def expected(self, request):
        if request not in self._expected:
            tokens = np.array(request.prompt + request.output, dtype=np.uint64)
            namespace = repr((request.req.extra_key, request.req.cache_salt or None))
            mixed = (tokens << 32 | np.arange(len(tokens), dtype=np.uint64)) * 0x9E3779B97F4A7C15
            hashes = (mixed ^ mixed >> 29).cumsum() + xxh32_intdigest(namespace.encode())
            # A draft model's KV at a position also depends on the next token.
            bigram = self.settings.eagle and not self.settings.has_state
            self._expected[request] = torch.from_numpy(hashes.view(np.int64))[int(bigram) :]
        return self._expected[request]

    def prefill(self, batch, requests):
        if batch.mamba_clear_indices is not None:
            self.engine.states.buffers.clear_slots(self.state_slots(batch.mamba_clear_indices))
        if batch.mamba_cow_src_indices is not None:
            self.engine.states.buffers.copy_from(
                self.state_slots(batch.mamba_cow_src_indices),
                self.state_slots(batch.mamba_cow_dst_indices),
            )
        for i, request in enumerate(requests):
            req = request.req
            self.decode(request, req.prefix_len, req.extend_end)
            if self.settings.tracks_states and batch.mamba_track_mask[i]:
                self.track(request, batch.mamba_track_indices[i], req.kv.mamba_last_track_seqlen)

    def decode(self, request, start, end):
        hashes, kv = self.expected(request), request.req.kv
        row = self.engine.rows.req_to_token[kv.req_pool_idx, :end].long()
        settings = self.settings
        if not settings.all_window:
            slots = full_slots(self.engine, row)
            self.full[slots[start:]] = hashes[start:end]
            assert torch.equal(self.full[slots], hashes[:end]), f"{request} read wrong FULL KV"
        for number, buffer in enumerate(() if settings.window_ring else self.windows):
            first = max(start - settings.windows[number], 0)
            if not settings.window_gates:
                first = max(first, start if request.req.retracted_stain else request.hit)
            slots = window_slots(self.engine, number, row[first:])
            buffer[slots[start - first :]] = hashes[start:end]
            assert torch.equal(buffer[slots], hashes[first:end]), f"{request} read wrong SWA"
        if settings.has_state:
            before, at = hashes[start - 1] if start else 0, self.state_slots(kv.mamba_pool_idx)
            assert self.states[at] == before, f"{request} read a wrong state"
            self.states[at] = hashes[end - 1]

    def track(self, request, slot, length):
        self.states[self.state_slots(slot)] = self.expected(request)[length - 1]

    def state_slots(self, slots):
        return self.engine.states.locate(slots.view(-1).long()).long()


def full_slots(engine, slots):
    """Where the slots of a row or a node lie in the FULL pool's buffer."""
    return (
        physical_slots(engine.allocator.full_attn_allocator, slots)
        if engine.settings.shared
        else slots
    )


def window_slots(engine, number, partners):
    """0 where a FULL slot has none."""
    if engine.settings.shared:
        pools = release().window_allocators(engine.allocator)
        if len(pools) > 1:
            name = f"window_{engine.settings.windows[number]}"
            return physical_slots(engine.allocator.window_allocators[name], partners.long())
        return physical_slots(pools[0], partners.long())
    return engine.allocator.translate_loc_from_full_to_swa(partners).long()


def check_ownership(engine, requests):
    """Every page of every pool has exactly one owner: a free list, the cache or a request."""
    settings, cache, allocator = engine.settings, engine.cache, engine.allocator
    page, kvs = settings.page, [request.req.kv for request in requests]
    rows = engine.rows.req_to_token
    cached = cache.all_values_flatten().long()
    own = [rows[kv.req_pool_idx, kv.cache_protected_len : kv.kv_allocated_len] for kv in kvs]
    # One slot stands for each page.
    held = torch.cat([slots[::page] for slots in (cached, *own)])
    counted = [a + b for a, b in zip(engine.evictable(), engine.protected(), strict=True)]
    if settings.all_window:
        assert len(cached) == counted[1], "the cache miscounts its SWA slots"
        own = [
            rows[kv.req_pool_idx, position : position + 1]
            for kv in kvs
            for position in range(kv.cache_protected_len, kv.kv_allocated_len)
            if not getattr(kv, WINDOW_FLOOR) <= position < kv.max_evicted_seqlen
        ]
        free = allocator.swa_attn_allocator.get_all_free_pages()
        _assert_partition("SWA", engine.capacity.window, free, torch.cat([cached, *own]))
        return
    assert len(cached) == counted[0], "the cache miscounts its FULL slots"

    pages = {"FULL": held // page}
    windows = range(0 if settings.window_ring else len(settings.windows))
    partners = [window_slots(engine, number, held) for number in windows]
    if partners:
        in_cache = 0
        for number, slots in enumerate(partners):
            # What waits to be freed is the cache's, even where its partner is a request's.
            waiting = cache.contents.device.windows[number].backlog if settings.backend else []
            ours = torch.isin(held, torch.cat([cached, *waiting]))
            in_cache += int((slots[ours] >= page).sum())
        assert in_cache * page == counted[1], "the cache miscounts its SWA slots"
        pages |= {f"SWA {n}": slots[slots >= page] // page for n, slots in enumerate(partners)}
    if settings.has_state:
        states = [cache.all_mamba_values_flatten().long()]
        assert len(states[0]) == counted[2], "the cache miscounts its states"
        for kv in kvs:
            states.append(kv.mamba_pool_idx.view(1))
            if (tracking := kv.mamba_ping_pong_track_buffer) is not None:
                states.append(tracking[tracking >= 0])
        pages["mamba"] = torch.cat(states)
    if settings.shared:
        _assert_counts(engine, pages)
        return

    full = allocator.full_attn_allocator if settings.has_window else allocator
    _assert_partition("FULL", engine.capacity.full // page, full.get_all_free_pages(), held // page)
    if partners:
        free = allocator.swa_attn_allocator.get_all_free_pages()
        _assert_partition("SWA", engine.capacity.window // page, free, pages["SWA 0"])
    if settings.has_state:
        free = engine.states.slots.free_slots
        _assert_partition("mamba", engine.capacity.state, free, pages["mamba"])


def _assert_counts(engine, pages):
    """Shared pools have no fixed free lists, but they count what they have handed out."""
    for pool, held in pages.items():
        assert len(held.unique()) == len(held), f"{pool} pages are owned twice"
    page = engine.settings.page
    windows = sum(len(held) for pool, held in pages.items() if pool.startswith("SWA"))
    owned = len(pages["FULL"]) * page, windows * page, len(pages.get("mamba", ()))
    assert engine.used() == owned, f"{engine.used()} are in use, but {owned} have an owner"


def _assert_partition(pool, size, free, held):
    owners = torch.bincount(torch.cat([free, held]), minlength=size + 1)
    owners[0] += 1  # SGLang keeps page 0 for padding
    if not (owners == 1).all():
        lost, shared = (owners == 0).nonzero().flatten(), (owners > 1).nonzero().flatten()
        raise AssertionError(f"{pool} pages: lost {lost.tolist()}, owned twice {shared.tolist()}")
