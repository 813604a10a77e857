"""Single decode steps on SGLang's own batch, for what depends on the order of its bookkeeping."""

from copy import copy
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
from sglang.srt.managers.scheduler_components.batch_result_processor import (
    SchedulerBatchResultProcessor,
)
from sglang.srt.mem_cache.common import release_kv_cache

from support.in_process.scheduler import text
from support.sglang_api import enable_overlap
from unified_cache.replay.release import release

GREEDY = SimpleNamespace(
    penalizer_orchestrator=SimpleNamespace(is_required=False), merge_batch=lambda _: None
)
NO_DRAFTS = SimpleNamespace(num_correct_drafts_per_req_cpu=None)


class DecodeBatch:
    """Prefills a request by itself, and then launches its steps apart from their results."""

    def __init__(self, server, request):
        self._server, self._request, self._results = server, request, _results(server.engine)
        with patch.object(server.model, "prefill", wraps=server.model.prefill) as forward:
            assert server.prefill() == [request]
        self._batch = forward.call_args.args[0]
        self._batch.sampling_info = GREEDY
        enable_overlap(self._batch)

    def launch(self):
        """Prepare a step and run its forward pass. Return what `settle` takes."""
        end = self._forward()
        if self._batch.mamba_track_mask[0]:
            self._server.model.track(self._request, self._batch.mamba_track_indices[0], end)
        return copy(self._batch)

    def settle(self, step):
        server, request, req = self._server, self._request, self._request.req
        req.output_ids.append(request.output[len(req.output_ids)])
        if not request.remaining:
            req.finished_len = len(request.output)
            req.finished_reason = release().finish_length(req.finished_len)
            server.running.remove(request)
            del server._unfinished[req]
        with server._processing_results():
            self._results._handle_finish_state_updated_req(req, step, NO_DRAFTS, 0, None)

    def mix_into_prefill(self):
        """Run the next prefill batch with one decode step in it, as --enable-mixed-chunk does."""
        server, prefill = self._server, self._server.model.prefill

        def mixed(batch, requests):
            end = self._forward()
            batch.sampling_info = GREEDY
            batch.mix_with_running(self._batch)
            prefill(batch, requests)
            if batch.mamba_track_mask[-1]:
                server.model.track(self._request, batch.mamba_track_indices[-1], end)

        with patch.object(server.model, "prefill", mixed):
            prefill_at_most(server, server.engine.settings.chunk - 1)
        assert not server._emit(self._request, 1)

    def _forward(self):
        with patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor):
            self._batch.prepare_for_decode()
        end = self._request.req.kv.kv_committed_len
        self._server.model.decode(self._request, end - 1, end)
        return end


def decode_with_overlap(server, length, pauses, interrupted=False):
    """Serve a request of `length` tokens, launching each step before the last one's result is read.

    Where `pauses` says so the result is read first, after another's prefill if `interrupted`.
    """
    request = server.submit(text(100), length - 100)
    batch = DecodeBatch(server, request)
    step = batch.launch()
    while request.remaining:
        if pauses(length - request.remaining):
            if interrupted:
                server.submit(text(70))
                assert server.prefill()
            batch.settle(step)
            step = batch.launch() if request.remaining else None
        else:
            earlier, step = step, batch.launch()
            batch.settle(earlier)
    return request


def prefill_at_most(server, tokens, page=None):
    """One prefill batch with a smaller budget. Its chunk is cut to `page`, if that is given."""
    adder = server._adder(server._batch(server.running))
    adder.rem_chunk_tokens, adder.page_size = tokens, page or adder.page_size
    server._store_chunk()
    with patch.object(server, "_adder", lambda _: adder), patch.object(server, "_store_chunk"):
        assert server.prefill()


def _results(engine):
    class Results(SchedulerBatchResultProcessor):
        """With no worker, and nothing to collect or report."""

        tree_cache = engine.cache
        req_to_token_pool = engine.rows
        token_to_kv_pool_allocator = engine.allocator
        request_retirer = SimpleNamespace(
            release=partial(release_kv_cache, tree_cache=engine.cache)
        )

        def __getattr__(self, name):
            return None

    return object.__new__(Results)
