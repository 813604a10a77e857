"""What an operator learns from the cache: counts, advice and a recording. It outlasts flushes."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from operator import add
from time import perf_counter

from sglang.srt.constants import HEALTH_CHECK_RID_PREFIX
from sglang.srt.managers.cache_controller import HiCacheAck
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.observability.metrics_collector import RadixCacheMetricsCollector
from torch import distributed

from unified_cache.core.counters import HINT_OUTCOMES, Counters
from unified_cache.core.history.attempt import Attempt
from unified_cache.core.history.misses import REASONS, Misses
from unified_cache.core.history.usage import Usage
from unified_cache.core.tree.node import Node
from unified_cache.core.tree.slots import FULL
from unified_cache.core.tree.tier import Tier
from unified_cache.engine.pools import Pools
from unified_cache.engine.request import Req, RequestNotes
from unified_cache.engine.role import Role, current_role
from unified_cache.metrics import explanation
from unified_cache.metrics.advice import Advice
from unified_cache.metrics.holds import Holds
from unified_cache.metrics.recorder import Extras, open_recorder
from unified_cache.metrics.series import Counts, Metrics
from unified_cache.metrics.tenants import Tenants
from unified_cache.settings import Variables
from unified_cache.sizing.choice import chosen

logger = logging.getLogger(__name__)

_ADVISE_EVERY_REQUESTS = 64


class Monitor:
    def __init__(self, params: CacheInitParams, pools: Pools, variables: Variables) -> None:
        self.leads = _leads_its_replica(params)
        self.advice = Advice(pools, chosen()) if self.leads else None
        self._crowding = self.advice.crowding if self.advice else None
        self.tenants = Tenants(pools.tenant)  # first, so that bad names leave no recording behind
        self.recorder = open_recorder(pools.page) if self.leads else None
        self.metrics: Metrics | None = None
        self.counters = Counters()
        self.holds = Holds(warns=self.leads)
        self._pools = pools
        self._explains = variables.explain
        self._collector: RadixCacheMetricsCollector | None = None
        self._requests = self._flushes = 0
        self._tells_of_priority = self.leads and variables.priority is None
        self._hits, self._misses = 0, [0] * len(REASONS)

    def watch(self, tiers: Sequence[Tier], usage: Usage, reasons: Misses) -> None:
        """Follow the parts that a flush has replaced."""
        self._flushes += 1
        self._device, self._reasons = tiers[0], reasons
        self.tenants.watch(tiers)
        if self.metrics is not None:
            self.metrics.watch(usage)

    def export(self, collector: RadixCacheMetricsCollector, usage: Usage) -> None:
        """Add our series to those of SGLang's collector."""
        self._collector = collector
        self.metrics = Metrics(
            collector, self.counts if self.leads else None, self.tenants, self.holds
        )
        self.metrics.watch(usage)

    def counts(self) -> Counts:
        counters = self.counters
        upkeep = counters.pruned, counters.no_room, counters.declined
        hints = [counters.hints[outcome] for outcome in HINT_OUTCOMES]
        return Counts(self._hits, self._misses, *upkeep, hints)

    # Requests

    def admitted(self, req: Req, notes: RequestNotes, attempt: Attempt) -> None:
        """Call at a request's first admission. Its hit is counted, and its misses get reasons."""
        prompt, notes.misses = len(req.origin_input_ids), ()
        # SGLang leaves health checks out of its counts too.
        if not self.leads or (prompt == 1 and req.rid.startswith(HEALTH_CHECK_RID_PREFIX)):
            return
        hit = req.prefix_len if req.prefix_len < prompt else prompt
        key_of = partial(self._pools.request_key, req)
        notes.misses = self._reasons.explain(attempt, prompt, hit, key_of)
        self._hits += hit
        self._misses = list(map(add, self._misses, notes.misses))
        self._requests += 1
        self.holds.admitted(notes)
        # A decode server reports the prefill server's hit, of which it knows nothing more.
        if self._explains and current_role() in (Role.STANDALONE, Role.PREFILL):
            notes.found = hit, min(max(hit, attempt.seen), prompt)
        if self.metrics is not None:
            self.tenants.admitted(self._pools.tenant_of(req), (hit, *notes.misses))
        if self._crowding is not None:
            self._crowding.admitted(req, self._device)
        if not self._requests % _ADVISE_EVERY_REQUESTS and self.advice is not None:
            self.advice.consider(self._misses, self._hits)
        if self.recorder is not None:
            # A replay must know that nothing is shared across a flush.
            notes.recording = self.recorder.now(), (self._flushes, *key_of(0).namespace)
            if queued_at := req.time_stats.wait_queue_entry_time:
                notes.queued_ms = round(1000 * (perf_counter() - queued_at), 3)

    def ignored_priority(self) -> None:
        if self._tells_of_priority:
            self._tells_of_priority = False
            logger.warning(
                "unified-cache: a request has a priority, which eviction ignores. To let clients'"
                " priorities count, set UNIFIED_CACHE_PRIORITY=1."
            )

    def ended(self, req: Req, notes: RequestNotes, idle: bool) -> None:
        if self._crowding is not None:
            self._crowding.ended()
        if self.recorder is not None and notes.recording is not None and req.finished():
            output = req.output_ids[: req.finished_len]
            retain = None if notes.hint is None else notes.hint.lifetime / 1000
            tenant = self._pools.tenant_of(req) or None
            extras = Extras(
                notes.queued_ms, req.priority, retain, tenant, notes.breakpoints or None
            )
            self.recorder.add(*notes.recording, req.origin_input_ids, output, extras)
            notes.recording = None
        if notes.found is not None and not notes.is_logged:
            notes.is_logged = True
            explanation.log(req)
        if self.metrics is not None and idle:
            self.metrics.publish_counts()  # the last reply finds them up to date

    # Evictions and copies

    def dropping(self, _: Tier, point: Node, short: int | None) -> None:
        if self.metrics is not None and self.leads and short is not None:
            self.metrics.victims.append((short, point.accessed if short == FULL else point.used))

    def evicted(self, tokens: int, seconds: float) -> None:
        if self.metrics is not None:
            self.metrics.evictions.append((tokens, seconds))

    def copied(self, ack: HiCacheAck, direction: str) -> None:
        """`direction` is "backup" or "load_back", as in the names of the collector's methods."""
        if (collector := self._collector) is None:
            return
        for pool, tokens in (ack.num_tokens_by_pool or {}).items():
            getattr(collector, f"increment_{direction}_num_tokens")(num_tokens=tokens, pool=pool)
        getattr(collector, f"increment_{direction}_num_bytes")(ack.num_bytes)
        if ack.timing_enabled:
            seconds = ack.start_event.elapsed_time(ack.finish_event) / 1000
            getattr(collector, f"observe_{direction}_duration")(seconds)

    def loss_counter(self, write_policy: str) -> Callable[[int], None] | None:
        """What to tell of tokens that the device evicts and the host lacks, if anything counts."""
        if self._collector is None:
            return None
        back = write_policy == "write_back"
        reason = "host_pressure" if back else "write_through_unbacked_eviction"
        count = partial(
            self._collector.increment_dropped_tokens, reason=reason, pool=PoolName.KV.value
        )
        count(0)  # so that the series exists before its first loss
        return count


def _leads_its_replica(params: CacheInitParams) -> bool:
    """The ranks that run one model together see the same requests, so the first speaks for all."""
    groups = params.attn_tp_cache_group or params.tp_cache_group, params.attn_cp_cache_group
    ranks = [distributed.get_rank(group) for group in groups if group is not None]
    return not (params.pp_rank or any(ranks))
