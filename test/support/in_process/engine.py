"""The replay's engine and scheduler, with the controls that only tests use."""

from contextlib import contextmanager
from dataclasses import replace

from sglang.srt.mem_cache import common
from sglang.srt.mem_cache.base_prefix_cache import CacheRequestOutcome

from support.sglang_api import req_types
from unified_cache.replay import engine, scheduler
from unified_cache.replay.engine import LeakError, Slots
from unified_cache.replay.playback import one_thread
from unified_cache.replay.release import release

GRANTED = {"UNIFIED_CACHE_PRIORITY": "1", "UNIFIED_CACHE_RETAIN_SHARE": "0.5"}
"""Priorities and hints count in every test, the model check too, unless it says otherwise."""
NOT_GRANTED = dict.fromkeys(GRANTED, "")
"""As on a server with default settings."""
WITHOUT_ADMISSION = {"UNIFIED_CACHE_ADMISSION": "0"}
"""Requests that arrive together then compute their common prefix side by side."""


class Engine(engine.Engine):
    def protected(self):
        cache, settings = self.cache, self.settings
        return Slots(
            cache.full_protected_size(),
            release().window_size(cache, "protected") if settings.has_window else 0,
            cache.mamba_protected_size() if settings.has_state else 0,
        )

    def evict(self, full=0, window=0, state=0):
        self.allocator.free_group_begin()  # or each of stock's frees copies the whole free list
        release().evict(self.cache, full, window, state)
        self.allocator.free_group_end()

    def drain(self):
        """Evict everything from an idle cache, which must leave every slot free."""
        self.link.finish()
        self.evict(*self.used())
        if any(self.used()):
            raise LeakError(f"{self.used()} are still in use after evicting everything")


@contextmanager
def open_engine(settings):
    settings = replace(settings, environment={**GRANTED, **settings.environment})
    with one_thread(), engine.configured(settings) as server_args:
        yield Engine(settings, server_args)


class Scheduler(scheduler.Scheduler):
    def refuse(self, request):
        """Match and price a waiting request, then turn it down as if memory were short."""
        release().match(self.cache, self._adder(self._batch(self.running)), request.req)
        self.cache.unlock(self.cache.lock(request.req.last_node))
        self._drop_match(request.req)

    def abort(self, request):
        """End a request wherever it is. Only a running one leaves a last checkpoint."""
        req = self._unfinished.pop(request.req).req
        req.finished_reason = req_types.FINISH_ABORT()
        if request in self.running:
            self.running.remove(request)
            with self._processing_results():
                common.release_kv_cache(req, self.cache, checkpoint=True)
            return
        self.cache.finish(req.cache_request_handle, CacheRequestOutcome.ABORT)
        if request is self.chunked:
            self.chunked = None
            common.release_kv_cache(req, self.cache, checkpoint=False)
        else:
            self.waiting.remove(request)

    def flush(self, waits_for_store=True):
        """Empty the cache and the pools, unless a request holds slots. Return whether it did."""
        if self.running or self.chunked:
            return False
        self.engine.link.finish(waits_for_store)
        self.cache.reset()
        self.engine.rows.clear()
        self.engine.allocator.clear()
        return True
