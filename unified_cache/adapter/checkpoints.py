"""Decides where a request leaves resume points, and leaves them.

The work is in proportion to what is new since the request's last checkpoint.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt.environ import envs
from sglang.srt.mem_cache.base_prefix_cache import TreeLock

from unified_cache.adapter.adoption import adopt
from unified_cache.adapter.disaggregation import free_unwritten_windows, is_decode_server, role
from unified_cache.adapter.host.tier import HostTier
from unified_cache.adapter.pools import Pools
from unified_cache.adapter.snapshots import Snapshots
from unified_cache.core.key import Key
from unified_cache.core.node import WINDOW, Kind, Node, Slots
from unified_cache.core.usage import Usage
from unified_cache.core.visit import Visit


class Checkpoints:
    def __init__(
        self,
        usage: Usage,
        pools: Pools,
        snapshots: Snapshots,
        host: HostTier | None,
        reprefill_tail: Callable[[Any], int],
    ) -> None:
        self.skipped = 0
        """Checkpoints that were due, but had no room or no whole window."""
        self._usage = usage
        self._tier = usage.tier
        self._pools = pools
        self._snapshots = snapshots
        self._host = host
        self._reprefill_tail = reprefill_tail
        self._states_a_path = pools.states_a_path() if pools.shape.has_state else -1
        self._decode_server = is_decode_server()
        self._sends = role() == "prefill"
        self._frees_can_wait = pools.frees_can_wait()
        self._page = pools.shape.page
        self._frees_early = envs.SGLANG_OPT_UNIFIED_CACHE_FREE_OUT_OF_WINDOW_SLOTS.get()
        self._policy = usage.policy
        self._locks_states = (
            self._policy.holds_snapshots and not envs.SGLANG_OPT_MAMBA_SKIP_DECODE_LOCK.get()
        )

    def take(self, req: Any, visit: Visit, up_to: int) -> None:
        key = self._pools.request_key(req, self._pools.cacheable_length(req, up_to))
        finished = req.finished()
        if self._decode_server and not finished:
            free_unwritten_windows(self._pools, req)
        if req.last_node.end != req.kv.cache_protected_len:
            self.skipped += 1  # its row does not continue from its lock
        elif self._tier.shape.has_state:
            self._take_with_state(req, visit, key, finished)
        else:
            self._take_without_state(req, visit, key, finished)
        if not finished:
            if self._sends and req.last_node.end == req.kv.cache_protected_len:
                self._hand_over_kv(req, key)
            self.retire_windows(req, key.length)
            if not self._policy.holds_snapshots and req.lock is not None:
                self._tier.release_state(req.lock.receipt)  # its copy has been issued
                self.unlock_passed_window(req)

    def _hand_over_kv(self, req: Any, key: Key) -> None:
        """SGLang sends each chunk next, so its duplicates must go now, resume point or not."""
        tier, pools, end = self._tier, self._pools, self._floor(key.length)
        if end <= req.kv.cache_protected_len:
            return
        firsts = self._windows_to_keep(req, end, min(self._resent(req, key.length), end), False)
        if firsts is not None:
            node = self._adopt(req, key, end, firsts)
            before, req.lock = req.lock, TreeLock(node, tier.lock(node, False, firsts))
            if before is not None:
                tier.unlock(before.receipt)
            pools.free(tier, only_due=True)
            pools.protect(req, end)
            req.last_node = node

    def _adopt(self, req: Any, key: Key, depth: int, firsts: list[int]) -> Node:
        tier, pools = self._tier, self._pools
        starts = []
        for number, first in enumerate(firsts):
            starts.append(pools.retire_window(req, number, first, tier.windows[number].freed))
        return adopt(tier, pools, req.last_node, key, depth, pools.row(req), starts, req)

    def unlock_passed_window(self, req: Any) -> None:
        """Unlock the window of the request's last checkpoint, once its own lies wholly past it."""
        if self._policy.holds_snapshots or req.lock is None or not req.lock.receipt.firsts:
            return
        lock = req.lock.receipt
        for number in range(len(lock.firsts)):
            if self._pools.window_start(req, number) <= lock.node.end:
                return
        self._tier.release_snapshot(lock)
        self._pools.free(self._tier, only_due=True)

    def retire_windows(self, req: Any, key_length: int) -> None:
        """Free the window slots that a prefill has left behind."""
        if self._frees_early and self._tier.windows:
            depth = self._resent(req, key_length)
            for number, window in enumerate(self._tier.windows):
                backlog = window.freed if window.freed.slack else None
                self._pools.retire_window(req, number, window.first(depth), backlog)
            self._pools.free(self._tier, only_due=True)

    def _resent(self, req: Any, key_length: int) -> int:
        """Where the same prompt, sent again, resumes. Some models compute its last window anew."""
        return self._floor(key_length - max(self._reprefill_tail(req), 1))

    def _take_without_state(self, req: Any, visit: Visit, key: Key, finished: bool) -> None:
        """Any position is possible, as long as the request still has the window before it."""
        prompt = len(req.origin_input_ids) - self._pools.bigram
        end = self._floor(key.length)
        stops = {
            end: Kind.OUTPUT_END if finished else Kind.CHUNK_END,
            self._floor(visit.fork): Kind.FORK,
        }
        if key.length >= prompt:
            stops[self._floor(prompt)] = Kind.PROMPT_END
        for depth, kind in sorted(stops.items()):
            due = req.kv.cache_protected_len < depth <= end
            if self._sends and kind == Kind.PROMPT_END and depth == req.kv.cache_protected_len:
                due = not (finished or req.last_node.resumable)  # only its KV was handed over
            if due and self._is_wanted(req, visit, key, depth, kind):
                may_be_resent = depth <= prompt and self._tier.windows
                resent = min(self._resent(req, prompt), depth) if may_be_resent else depth
                # A client may send back only part of the output.
                firsts = self._windows_to_keep(req, depth, resent, kind == Kind.OUTPUT_END)
                if firsts is not None:
                    self._store(req, visit, key, depth, kind, firsts, None)
        if finished and self._tier.shape.resumes_anywhere:
            self._favour_prompt(req.last_node, self._floor(prompt), visit.priority)
        if req.swa_branching_seqlen is not None and req.swa_branching_seqlen <= end:
            req.swa_branching_seqlen = None

    @staticmethod
    def _favour_prompt(node: Node, prompt: int, priority: int) -> None:
        """Under the priority policy a prompt outranks its output, which is less often sent back."""
        if node.end > prompt > 0:
            while node.start >= prompt:
                node = node.parent
            node.priority = max(node.priority, priority + 1)

    def _take_with_state(self, req: Any, visit: Visit, key: Key, finished: bool) -> None:
        """Only the position that the scheduler has tracked is possible."""
        snapshot = self._snapshots.latest(req, key.length, finished)
        if snapshot is not None and snapshot.depth > req.kv.cache_protected_len:
            depth, prompt = snapshot.depth, len(req.origin_input_ids)
            if depth == req.mamba_branching_seqlen:
                kind = Kind.FORK
            elif depth > prompt:
                kind = Kind.OUTPUT_END if finished else Kind.CHUNK_END
            else:
                kind = Kind.PROMPT_END if key.length >= prompt else Kind.CHUNK_END
            wanted = self._is_wanted(req, visit, key, depth, kind)
            firsts = self._windows_to_keep(req, depth, depth, keep_all=False) if wanted else None
            if firsts is not None:
                if self._has_point(req.last_node, key, depth):
                    self._store(req, visit, key, depth, kind, firsts, None)
                else:
                    if req.lock is not None:
                        # Its copy has been issued, so the old state may pay for the new one.
                        self._tier.release_state(req.lock.receipt)
                    state = self._snapshots.take(req, snapshot, finished)
                    if state is None:
                        self.skipped += 1
                    else:
                        self._store(req, visit, key, depth, kind, firsts, state)
        self._snapshots.forget(req)

    def _is_wanted(self, req: Any, visit: Visit, key: Key, depth: int, kind: Kind) -> bool:
        if kind == Kind.CHUNK_END and self._tier.windows and not self._frees_early:
            return True  # only in the tree can the prefill's window slots be evicted
        return self._usage.wants(visit, key, req.last_node, depth, kind)

    def _has_point(self, anchor: Node, key: Key, depth: int) -> bool:
        node, shared = self._tier.tree.descend(anchor, key, depth)
        return node.resumable and node.end == shared == depth

    def _windows_to_keep(
        self, req: Any, depth: int, earliest: int, keep_all: bool
    ) -> list[int] | None:
        """Where each window begins for resuming from `earliest` to `depth`, or None if too late."""
        firsts = []
        for number, window in enumerate(self._tier.windows):
            first = window.first(depth)
            if self._tier.shape.needs_windows:
                own, wanted = self._pools.window_start(req, number), window.first(earliest)
                if not self._frees_early or (
                    keep_all and not self._policy.is_short(WINDOW + number)
                ):
                    wanted = min(wanted, own)
                if own == req.kv.cache_protected_len:
                    own = window.live_from(req.last_node, wanted)
                if own > first:
                    self.skipped += 1
                    return None
                first = max(own, wanted)
            firsts.append(first)
        return firsts

    def _store(
        self,
        req: Any,
        visit: Visit,
        key: Key,
        depth: int,
        kind: Kind,
        firsts: list[int],
        state: Slots | None,
    ) -> None:
        tier, pools = self._tier, self._pools
        node = self._adopt(req, key, depth, firsts)
        self._usage.stamp(visit, key, node, kind)
        if state is not None:
            tier.states.slots[node] = state
        before, req.lock = req.lock, TreeLock(node, tier.lock(node, self._locks_states))
        tier.mark(node, firsts)
        if before is not None:
            tier.unlock(before.receipt)
        if self._host is not None:
            self._host.offer(node, reused=node.hits > 1)
        if (spare := self._policy.spare(node)) is not None and tier.can_drop(spare):
            self._thin(spare)
        if self._states_a_path > 0:
            tier.cap_path(node, self._states_a_path)
        pools.free(tier, only_due=True)
        pools.protect(req, depth)
        req.last_node = node

    def _thin(self, spare: Node) -> None:
        """Nobody is short of its window, so that can go with the request's own, at the release."""
        self._pools.free(self._tier, only_due=True)
        self._tier.drop(spare)
        for window in self._tier.windows if self._frees_can_wait else ():
            window.freed.postpone()

    def _floor(self, length: int) -> int:
        return length - length % self._page
