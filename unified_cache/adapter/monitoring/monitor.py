"""What an operator learns from the cache: counts, advice and a recording. It outlasts flushes."""

from functools import partial
from operator import add
from typing import Any

from sglang.srt.constants import HEALTH_CHECK_RID_PREFIX
from torch import distributed

from unified_cache.adapter.checkpoints import Checkpoints
from unified_cache.adapter.monitoring.advice import Advice
from unified_cache.adapter.monitoring.metrics import Counts, Metrics
from unified_cache.adapter.pools import Pools
from unified_cache.adapter.settings import open_recorder
from unified_cache.core.misses import REASONS, Misses
from unified_cache.core.usage import Usage
from unified_cache.core.visit import Visit

_ADVISE_EVERY_REQUESTS = 64


class Monitor:
    def __init__(self, params: Any, pools: Pools) -> None:
        self._pools = pools
        self._leads = _leads_its_replica(params)
        self.advice = Advice(pools.shape) if self._leads else None
        self.recorder = open_recorder(params.page_size) if self._leads else None
        self.metrics: Metrics | None = None
        self._requests = self._flushes = 0
        self._hits, self._misses = 0, [0] * len(REASONS)
        self._before_flush = 0, 0, 0

    def watch(self, usage: Usage, checkpoints: Checkpoints, state_grid: int) -> None:
        """Follow the parts that a flush has replaced. Call it before anything else, too."""
        if self.metrics is not None:
            self.metrics.watch(usage, partial(self._turn_to, usage, checkpoints))
        else:
            self._turn_to(usage, checkpoints)
        shape, bigram = self._pools.shape, self._pools.bigram
        self._reasons = Misses(shape, usage.history, state_grid or shape.page, bigram)

    def _turn_to(self, usage: Usage, checkpoints: Checkpoints) -> None:
        if self._flushes:
            self._before_flush = self._upkeep()
        self._usage, self._checkpoints = usage, checkpoints
        self._flushes += 1

    def export(self, collector: Any) -> None:
        """Add our series to those of SGLang's collector."""
        self.metrics = Metrics(collector, self.counts if self._leads else None)
        self.metrics.watch(self._usage)

    def counts(self) -> Counts:
        return Counts(self._hits, self._misses, *self._upkeep())

    def _upkeep(self) -> tuple[int, int, int]:
        usage, (pruned, no_room, declined) = self._usage, self._before_flush
        no_room += self._checkpoints.skipped
        return pruned + usage.tier.pruned, no_room, declined + usage.declined

    def admitted(self, req: Any, visit: Visit) -> None:
        """Account for a request, at its first admission only."""
        prompt = len(req.origin_input_ids)
        if not self._leads or (prompt == 1 and req.rid.startswith(HEALTH_CHECK_RID_PREFIX)):
            req.unified_cache_misses = ()  # SGLang leaves health checks out of its counts too
            return
        hit = req.prefix_len if req.prefix_len < prompt else prompt
        key_of = partial(self._pools.request_key, req)
        misses = req.unified_cache_misses = self._reasons.explain(visit, prompt, hit, key_of)
        self._hits += hit
        self._misses = list(map(add, self._misses, misses))
        self._requests += 1
        if not self._requests % _ADVISE_EVERY_REQUESTS and self.advice is not None:
            self.advice.consider(self._misses, self._hits)
        if self.recorder is not None:
            # Nothing is shared across a flush, which a replay could not know otherwise.
            namespace = self._flushes, *key_of(0).namespace
            req.unified_cache_start = self.recorder.now(), namespace

    def released(self, req: Any) -> None:
        if self.recorder is not None and req.finished() and hasattr(req, "unified_cache_start"):
            start, namespace = req.unified_cache_start
            del req.unified_cache_start
            output = req.output_ids[: req.finished_len]
            self.recorder.add(start, namespace, req.origin_input_ids, output)
        if self.metrics is not None and not self._usage.tier.tree.locked:
            self.metrics.publish_counts()  # the last reply finds them up to date


def _leads_its_replica(params: Any) -> bool:
    """The ranks that run one model together see the same requests, so the first speaks for all."""
    groups = params.attn_tp_cache_group or params.tp_cache_group, params.attn_cp_cache_group
    ranks = [distributed.get_rank(group) for group in groups if group is not None]
    return not (params.pp_rank or any(ranks))
