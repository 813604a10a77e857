"""A decode server's own steps, on the scheduler in process: prompts arrive instead of running.

SGLang's decode queues need a network, so their calls to the cache are made here, in their order.
"""

from contextlib import contextmanager

import torch
from sglang.srt.mem_cache import common
from sglang.srt.mem_cache.base_prefix_cache import InitLoadBackParams

from support.capabilities import (
    COPIES_RETRACTED_REQUESTS_WITHOUT_WAITING,
    TELLS_A_DECODE_CACHE_TO_IGNORE_WINDOWS,
)
from support.in_process.scheduler import serving
from support.sglang_api import take_row
from unified_cache.replay.host import host_tier
from unified_cache.replay.scheduler import allocate_decode

HOST_POOL = host_tier() | {
    "enable_hierarchical_cache": False,
    "disaggregation_decode_retraction_backup": "host_pool",
    "disable_overlap_schedule": True,
}
_UNWRITTEN = -1


class DecodeServer:
    def __init__(self, scheduler):
        self.scheduler, self.engine, self.cache = scheduler, scheduler.engine, scheduler.cache
        self._model, self._settings = scheduler.model, scheduler.engine.settings

    def receive(self, prompt, output):
        """Take a request over from a prefill server, with its first output token."""
        request = self.take_over(self.scheduler.submit(prompt, output))
        self.scheduler.check()
        return request

    def take_over(self, request):
        """The same for a request that is waiting already."""
        self.scheduler.waiting.remove(request)
        req, cache, length = request.req, self.cache, len(request.prompt)
        page, limit = self._settings.page, None
        if self._settings.has_window and page > 1:
            limit = max(length - 1 - max(self._settings.window, page), 0) // page * page
        match = common.match_kv_cache(
            req, cache, req.origin_input_ids, cow_mamba=cache.supports_mamba(), max_prefix_len=limit
        )
        req.lock = cache.lock(match.last_device_node)
        if limit is not None and req.prefix_len:
            cache.release_swa(req.lock)
        request.hit = req.prefix_len + match.host_hit_length
        self._allocate(req, request.hit, length)
        self._arrive(request, request.hit, length)
        if match.host_hit_length:
            self._load_prefix(req, match)
        req.output_ids.append(request.output[0])
        self._start(request)
        return request

    def serve(self, prompt, output):
        request = self.receive(prompt, output)
        self.scheduler.run()
        return request

    def park(self, request):
        """Retract a request to the host. If there is no room, return False and leave it running."""
        if not common.backup_kv_cache(request.req, *self._pools()):
            return False
        self.scheduler.retract(request)
        self.scheduler.waiting.remove(request)
        return True

    def resume(self, request):
        req = request.req
        self._allocate(req, 0, req.seqlen - 1)
        if COPIES_RETRACTED_REQUESTS_WITHOUT_WAITING and req.retraction_count % 2:
            common.start_restore_kv_cache(req, self.cache)
        else:
            common.restore_kv_cache(req, *self._pools())
        req.last_node = self.cache.root_node_handle(req.extra_key)
        self._start(request)
        self.scheduler.check()

    def free_host_slots(self):
        return [entry.host_pool.available_size() for entry in self.cache.host_pool_group.entries]

    def _pools(self):
        return self.cache, self.engine.rows, self.engine.allocator, "host_pool"

    def _allocate(self, req, hit, length):
        """New slots hold rubbish, whatever they held before."""
        rows = self.engine.rows
        if self._settings.has_state and self.engine.free().state < 3:
            self.engine.evict(state=3)
        take_row(self.engine, req)
        row = rows.req_to_token[req.kv.req_pool_idx]
        if req.prefix_len:
            row[: req.prefix_len] = self.cache.prefix_device_indices(req)
        if hit < length:
            req.kv.kv_committed_len = hit
            allocate_decode(self.cache, [req], length - hit)
            slots = row[hit:length].long()
            self._model.full[slots] = _UNWRITTEN
            if self._settings.has_window:
                self._model.window[self._window_slots(slots)] = _UNWRITTEN
        if self._settings.has_state:
            self._model.states[req.kv.mamba_pool_idx] = _UNWRITTEN
        req.kv.kv_allocated_len = req.kv.kv_committed_len = req.extend_end = length
        req.full_untruncated_fill_ids = req.origin_input_ids + req.output_ids
        self.cache.maybe_hand_to_session(req)
        req.kv.cache_protected_len = hit

    def _arrive(self, request, hit, length):
        kv, model, hashes = request.req.kv, self._model, self._model.expected(request)
        row = self.engine.rows.req_to_token[kv.req_pool_idx, :length].long()
        model.full[row[hit:]] = hashes[hit:length]
        if self._settings.has_window:
            first = max(hit, length - self._settings.window)
            first -= first % self._settings.page
            model.window[self._window_slots(row[first:])] = hashes[first:length]
        if self._settings.has_state:
            model.states[kv.mamba_pool_idx] = hashes[length - 1]

    def _load_prefix(self, req, match):
        """The load may well end after the transfer from the prefill server."""
        cache = self.cache
        params = InitLoadBackParams(match.best_match_node, match.host_hit_length, req=req)
        node = cache.init_load_back(params)[1]
        before, req.lock, req.last_node = req.lock, cache.lock(node), node
        cache.unlock(before)
        cache.ready_to_load_host_cache()
        for copy in self.engine.link.loads:
            copy.move_data()
        row = self.engine.rows.req_to_token[req.kv.req_pool_idx]
        row[: node.end] = cache.path_device_indices(node)

    def _start(self, request):
        request.req.is_retracted = False
        request.req.init_next_round_input(None)
        request.req.extend_end = request.req.kv.kv_committed_len
        common.checkpoint_kv_cache(request.req, self.cache)
        self.scheduler.running.append(request)

    def _window_slots(self, slots):
        return self.engine.allocator.translate_loc_from_full_to_swa(slots).to(torch.int64)


@contextmanager
def decode_server(*, server_args=None, **settings):
    """Takes what `serving` does."""
    server_args = {
        "disaggregation_mode": "decode",
        "disaggregation_decode_enable_radix_cache": True,
        **(server_args or {}),
    }
    settings["window_gates"] = not (
        TELLS_A_DECODE_CACHE_TO_IGNORE_WINDOWS and settings.get("page", 1) > 1
    )
    with serving(policy=None, server_args=server_args, **settings) as scheduler:
        yield DecodeServer(scheduler)
