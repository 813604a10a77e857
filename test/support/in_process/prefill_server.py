"""A prefill server's own steps, on the scheduler in process: each chunk is sent once it is stored.

SGLang's senders need a network, so the slots that they would be given are only noted here. A
transfer may read them until its request is released.
"""

from types import SimpleNamespace

import torch
from sglang.srt.disaggregation import role_switch
from sglang.srt.disaggregation.utils import DisaggregationMode
from sglang.srt.managers.io_struct import PdRoleSwitchReqInput
from sglang.srt.runtime_context import get_disagg

from support.capabilities import SENDS_A_LAST_CHUNK_BEFORE_ITS_CHECKPOINT
from support.in_process import shared_pools
from support.in_process.scheduler_oracle import window_slots
from support.sglang_api import sendable_end

SWITCHABLE = {"enable_pd_role_switch": True, "disaggregation_decode_enable_radix_cache": True}


class Sends:
    """With `early`, a prompt's last chunk leaves before its checkpoint, if SGLang does that."""

    def __init__(self, engine, early=False):
        self.in_flight = {}
        """For each request, the FULL and the window slots that have been handed to its sender."""
        self._engine, self._cache = engine, engine.cache
        self._early = early and SENDS_A_LAST_CHUNK_BEFORE_ITS_CHECKPOINT
        self._deferred = {}
        self._checkpoint, self._cache.checkpoint = self._cache.checkpoint, self._store_and_send
        self._claim, self._cache.claim_kv_row = self._cache.claim_kv_row, self._end_and_claim
        if engine.settings.shared:
            pools = self._cache.pools
            self._move, pools.move_window = pools.move_window, self._move_and_rename

    def check(self):
        allocator, settings = self._engine.allocator, self._engine.settings
        if settings.shared:
            return self._check_shared()
        pools = {"FULL": allocator}
        if settings.has_window:
            pools = {"FULL": allocator.full_attn_allocator, "SWA": allocator.swa_attn_allocator}
        for req, sent in self.in_flight.items():
            for (name, pool), pieces in zip(pools.items(), sent, strict=False):
                if pieces:
                    freed = torch.isin(
                        torch.cat(pieces) // settings.page, pool.get_all_free_pages()
                    )
                    assert not freed.any(), f"{name} slots that request {req.rid} sends were freed"

    def _check_shared(self):
        """SGLang keeps such pages from moving. Here they may, so they go by their virtual ids."""
        pools, page = shared_pools.pools_of(self._engine), self._engine.settings.page
        for req, sent in self.in_flight.items():
            for name, pieces in zip(("FULL", "SWA"), sent, strict=True):
                if pieces:
                    places = shared_pools.places(pools[name])[torch.cat(pieces).numpy() // page]
                    assert all(places > 0), f"{name} slots that request {req.rid} sends were freed"

    def _move_and_rename(self, window, source, target):
        """A window that is handed to other FULL slots takes their ids, and stays where it is."""
        names = dict(zip(source.tolist(), target.tolist(), strict=True))
        for _, windows in self.in_flight.values():
            windows[:] = [torch.tensor([names.get(s, s) for s in w.tolist()]) for w in windows]
        self._move(window, source, target)

    def _store_and_send(self, req, **options):
        last = req.extend_end >= len(req.full_untruncated_fill_ids)
        if req.finished() or get_disagg().disaggregation_mode != "prefill":
            self._checkpoint(req, **options)
        elif last and self._early:
            self._send(req, last)
            with self._cache.defer_device_frees(self._deferred.setdefault(req, [])):
                self._checkpoint(req, **options)
        else:
            self._checkpoint(req, **options)
            self._send(req, last)

    def _send(self, req, last):
        settings, end = self._engine.settings, req.extend_end
        if not last:
            end = sendable_end(req, self._cache, end)
            end -= end % settings.page
        row = self._engine.rows.req_to_token[req.kv.req_pool_idx, :end].long()
        kv, windows = self.in_flight.setdefault(req, ([], []))
        kv.append(row[req.start_send_idx :].clone())
        req.start_send_idx = max(req.start_send_idx, end)
        if last and settings.has_window:
            start = max(end - settings.window, 0) // settings.page * settings.page
            slots = window_slots(self._engine, 0, row[start:])
            assert (slots >= settings.page).all(), f"request {req.rid} has no window to send"
            windows.append(row[start:].clone() if settings.shared else slots)

    def _end_and_claim(self, req):
        self.check()
        self.in_flight.pop(req, None)
        req.start_send_idx = 0
        if req in self._deferred:
            self._cache.apply_deferred_frees(self._deferred.pop(req))
        return self._claim(req)


def switch_role(engine, role):
    """SGLang's own handler of /pd_role_switch, for a scheduler without queues or CUDA graphs."""
    engine.link.finish()

    def nothing(*_):
        pass

    scheduler = SimpleNamespace(
        tree_cache=engine.cache,
        req_to_token_pool=engine.rows,
        token_to_kv_pool_allocator=engine.allocator,
        disaggregation_mode=DisaggregationMode(get_disagg().disaggregation_mode),
        server_args=SimpleNamespace(enable_pd_role_switch=True),
        disable_radix_cache=False,
        is_fully_idle=lambda: True,
        request_lists=dict,
        gc_controller=SimpleNamespace(on_cache_reset=nothing),
        init_disaggregation=nothing,
        tp_worker=SimpleNamespace(
            get_decode_cuda_graph_bs=lambda: [1], ensure_decode_cuda_graphs=nothing
        ),
        _pd_role_switch_unhealthy=False,
        _pd_role_switch_in_progress=False,
        _sync_disaggregation_mode_to_subcomponents=nothing,
    )
    reply = role_switch.handle_pd_role_switch(scheduler, PdRoleSwitchReqInput(new_role=role))
    assert reply.success, reply.message
