"""Checks on a scheduler that trust nothing the cache says about its contents."""

import numpy as np
import torch
from xxhash import xxh32_intdigest

from unified_cache.replay.hooks import Model
from unified_cache.replay.pools import FULL_LAYER, WINDOW_LAYER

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
        self.full = _hashes_in(kv.get_key_buffer(FULL_LAYER))
        if self.settings.has_window:
            self.window = _hashes_in(kv.get_key_buffer(WINDOW_LAYER))
        if self.settings.has_state:
            self.states = _hashes_in(engine.rows.mamba_pool.mamba_cache.temporal[0])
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
            self.engine.rows.mamba_pool.clear_slots(batch.mamba_clear_indices)
        if batch.mamba_cow_src_indices is not None:
            pool = self.engine.rows.mamba_pool
            pool.copy_from(batch.mamba_cow_src_indices, batch.mamba_cow_dst_indices)
        for i, request in enumerate(requests):
            req = request.req
            self.decode(request, req.prefix_len, req.extend_end)
            if self.settings.tracks_states and batch.mamba_track_mask[i]:
                self.track(request, batch.mamba_track_indices[i], req.kv.mamba_last_track_seqlen)

    def decode(self, request, start, end):
        hashes, kv = self.expected(request), request.req.kv
        row = self.engine.rows.req_to_token[kv.req_pool_idx, :end].long()
        self.full[row[start:]] = hashes[start:end]
        assert torch.equal(self.full[row], hashes[:end]), f"{request} read wrong FULL KV"
        if self.settings.has_window:
            first = max(start - self.settings.window, 0)
            slots = self.engine.allocator.translate_loc_from_full_to_swa(row[first:]).long()
            self.window[slots[start - first :]] = hashes[start:end]
            assert torch.equal(self.window[slots], hashes[first:end]), f"{request} read wrong SWA"
        if self.settings.has_state:
            before = hashes[start - 1] if start else 0
            assert self.states[kv.mamba_pool_idx] == before, f"{request} read a wrong state"
            self.states[kv.mamba_pool_idx] = hashes[end - 1]

    def track(self, request, slot, length):
        self.states[slot] = self.expected(request)[length - 1]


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
    assert len(cached) == counted[0], "the cache miscounts its FULL slots"

    full = allocator.full_attn_allocator if settings.has_window else allocator
    _assert_partition("FULL", engine.capacity.full // page, full.get_all_free_pages(), held // page)
    if settings.has_window:
        partners = allocator.translate_loc_from_full_to_swa(held).long()
        in_cache = int((partners[: len(cached) // page] > 0).sum()) * page
        assert in_cache == counted[1], "the cache miscounts its SWA slots"
        free = allocator.swa_attn_allocator.get_all_free_pages()
        _assert_partition(
            "SWA", engine.capacity.window // page, free, partners[partners > 0] // page
        )
    if settings.has_state:
        states = [cache.all_mamba_values_flatten().long()]
        assert len(states[0]) == counted[2], "the cache miscounts its states"
        for kv in kvs:
            states.append(kv.mamba_pool_idx.view(1))
            if (tracking := kv.mamba_ping_pong_track_buffer) is not None:
                states.append(tracking[tracking >= 0])
        free = engine.rows.mamba_allocator.free_slots
        _assert_partition("mamba", engine.capacity.state, free, torch.cat(states))


def _assert_partition(pool, size, free, held):
    owners = torch.bincount(torch.cat([free, held]), minlength=size + 1)
    owners[0] += 1  # SGLang keeps page 0 for padding
    if not (owners == 1).all():
        lost, shared = (owners == 0).nonzero().flatten(), (owners > 1).nonzero().flatten()
        raise AssertionError(f"{pool} pages: lost {lost.tolist()}, owned twice {shared.tolist()}")
