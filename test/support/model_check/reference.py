"""What must hold after every step of the model check, and for every match on the way."""

from functools import partial

import numpy as np
import torch
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.runtime_context import get_disagg

from support.in_process import shared_pools
from support.in_process.scheduler_oracle import check_ownership, full_slots, window_slots
from support.model_check.inventory import Inventory, Paths, Text
from unified_cache.core.tree.slots import FULL, STATE, WINDOW
from unified_cache.core.tree.tier import TierObserver


class Reference:
    def __init__(self, server):
        self.server, self.engine, self.oracle = server, server.engine, server.model
        self.cache, self.settings = self.engine.cache, self.engine.settings
        self.bigram = self.cache.tree_core.is_eagle
        self._paths = Paths(self.oracle, self.bigram)
        self._clocks, self._watched, self._restored = {}, None, set()
        self._match, self.cache.match_prefix = self.cache.match_prefix, self._checked_match
        self._prefill, self.oracle.prefill = self.oracle.prefill, self._noted_prefill
        self._started = set()

    @property
    def _needs_windows(self):
        """A decode server with pages is sent a prompt's last window, whatever its hit."""
        receives = get_disagg().disaggregation_mode == "decode" and self.settings.page > 1
        return self.settings.has_window and not (self.settings.all_window or receives)

    def device(self):
        partners = partial(window_slots, self.engine, 0)
        return Inventory(
            self.cache.contents.device, self.settings, self._paths, self._needs_windows, partners
        )

    def host(self):
        return Inventory(
            self.cache.contents.host.tier, self.settings, self._paths, self._needs_windows
        )

    def hashes(self, request):
        return self.oracle.expected(request).numpy()

    def _checked_match(self, params):
        key, host, req = params.key, self.cache.contents.host, params.req
        text = Text(key.token_ids[: key.limit], key.extra_key, key.cache_salt)
        hashes, unready = self.hashes(text), ()
        if host and self.settings.has_state:  # a state cannot be copied before it has arrived
            arriving = host.loading.keys() & set(self.device().stateful)
            unready = {int(self._paths[node][-1]) for node in arriving}
        deepest = self.device().deepest(hashes, unready)
        match = self._match(params)
        hit = match.device_prefix_len
        if not hit and req and self.settings.has_state and not req.kv.holds_mamba:
            spare_states = self.engine.free().state + self.engine.evictable().state
            deepest *= spare_states > 1  # or there was no slot to restore the state to
        assert hit == deepest, f"the hit is {hit}, but the deepest available is {deepest}"
        if host:
            hit, deepest = hit + match.host_hit_length, max(hit, self.host().deepest(hashes))
            assert hit == deepest, f"the host's hit is {hit}, but the deepest is {deepest}"
        return match

    def _noted_prefill(self, batch, requests):
        for request in requests:
            attempt = request, request.req.retraction_count
            if attempt not in self._started:
                self.note_restored(request, request.req.prefix_len)
            self._started.add(attempt)
        self._prefill(batch, requests)

    def note_restored(self, request, depth):
        if depth:
            self._restored.add(self.hashes(request)[depth - 1])

    def check(self):
        active = [*self.server.running, *filter(None, [self.server.chunked])]
        self.cache.flush_pending_backups()
        device = self.device()
        self._check_owners(device, active)
        if all(copy.moved for copy in self.engine.link.loads):
            self._check_device_contents(device)
        anchors = [
            device.pages(self.hashes(request)[: request.req.kv.cache_protected_len])
            for request in active
        ]
        self._check_use(device, {pages[-1] for pages in anchors if pages})
        if not self.engine.link.busy:  # copies hold locks too
            self._check_locks(device, anchors, active)
        if self.cache.contents.host:
            host = self.host()
            self._check_host_slots(host)
            self._check_use(host, ())
            assert device.kv_pages.issuperset(host.pages(host.borrowed)), "a lender has gone"
        if not self.cache.contents.device.shape.resumes_anywhere:
            self._check_snapshot_clocks(device)
        self.cache.sanity_check()

    def _check_owners(self, device, active):
        """`check_ownership` for the usual pools, in a fraction of its time."""
        engine, settings, page = self.engine, self.settings, device.page
        if settings.all_window:
            return check_ownership(engine, active)
        allocator, rows = engine.allocator, engine.rows.req_to_token.numpy()
        kvs = [request.req.kv for request in active]
        own = [rows[kv.req_pool_idx, kv.cache_protected_len : kv.kv_allocated_len] for kv in kvs]
        tier = self.cache.contents.device
        sent_kv, sent_windows = self._sent_duplicates(active)
        held = np.concatenate(
            [slots[::page] for slots in (device.kv[0], *own, *tier.backlog, *sent_kv)]
        )
        counted = tuple(map(sum, zip(engine.evictable(), engine.protected(), strict=True)))
        found = (
            len(device.kv[0]) + sum(map(len, (*tier.backlog, *sent_kv))),
            len(device.window[0])
            + sum(len(piece) for w in tier.windows for piece in w.backlog)
            + sent_windows,
            len(device.state[0]) + len(tier.states.backlog),
        )
        assert counted == found, f"the cache counts {counted} slots, but holds {found}"

        states = [*device.state[0].tolist(), *map(int, tier.states.backlog)]
        for kv in kvs if settings.has_state else ():
            states.append(int(kv.mamba_pool_idx))
            if kv.mamba_ping_pong_track_buffer is not None:
                states += [at for at in kv.mamba_ping_pong_track_buffer.tolist() if at >= 0]
        if settings.shared:
            return self._check_shared_owners(held // page, np.array(states))

        full = allocator.full_attn_allocator if settings.has_window else allocator
        _expect_one_owner("FULL", settings.tokens // page, full.get_all_free_pages(), held // page)
        if settings.has_window:
            pages = allocator.translate_loc_from_full_to_swa(torch.from_numpy(held)).numpy() // page
            free = allocator.swa_attn_allocator.get_all_free_pages()
            _expect_one_owner("SWA", settings.window_tokens // page, free, pages[pages > 0])
        if settings.has_state:
            free = engine.states.slots.free_slots
            _expect_one_owner("mamba", settings.states, free, np.array(states))

    def _check_shared_owners(self, pages, states):
        for name, pool in shared_pools.pools_of(self.engine).items():
            held = states if name == "mamba" else pages
            if name == "SWA":
                held = pages[shared_pools.places(pool)[pages] >= 0]
            shared_pools.check_owners(name, pool, held)
        assert self.engine.allocator.verify_byte_accounting() == []

    def _sent_duplicates(self, active):
        """The FULL slots, and the number of window slots, held for transfers that still run."""
        held = self.cache.contents.reclaimer.in_transit
        duplicates = [each for request in active for each in held.get(request.req, ())]
        windows = sum(len(slots) for each in duplicates for slots in each.windows.values())
        return [each.kv for each in duplicates], windows

    def _check_device_contents(self, device):
        kv = "window" if self.settings.all_window else "full"
        locate = {"full": partial(full_slots, self.engine), "states": self.oracle.state_slots}
        for name, (slots, hashes) in (
            (kv, device.kv),
            ("window", device.window),
            ("states", device.state),
        ):
            if len(slots):
                if self.settings.shared and name in locate:
                    slots = locate[name](torch.from_numpy(slots)).numpy()
                found = getattr(self.oracle, name).numpy()[slots]
                assert found.tobytes() == hashes.tobytes(), f"the device holds wrong {name}"

    def _check_use(self, tier, anchors):
        """Nothing is kept that no request could use."""
        tokens = len(tier.kv[0]) + len(tier.borrowed)
        assert len(tier.kv_pages) * tier.page == tokens, "a prefix is stored twice"
        for node in tier.nodes:
            if not node.children:
                pages = tier.pages(self._paths[node])
                held = pages[-1] in anchors or (node.locks and self.engine.link.busy)
                assert held or tier.has_snapshot(pages), f"{node} is a dead tail"
        for node in tier.stateful if tier.window_pages else ():
            assert tier.has_snapshot(tier.pages(self._paths[node])), f"{node} lacks its window"

    def _check_locks(self, device, anchors, active):
        """All but what the requests stand on is called evictable."""
        protected, page = self.engine.protected(), device.page
        sent_kv, sent_windows = self._sent_duplicates(active)
        kv = self.cache.protected_size() - sum(map(len, sent_kv))
        needed = len(set().union(*anchors)) * page
        assert kv == needed, f"{kv} FULL slots are locked, but requests need {needed}"
        if device.window_pages:
            # KV that is handed over for sending also keeps the window before the prompt's margin.
            margin = -(-16 // page) if get_disagg().disaggregation_mode == "prefill" else 0
            length = device.window_pages + margin
            windows = set().union(*(pages[-length:] for pages in anchors))
            assert protected.window - sent_windows <= len(windows) * page, (
                "window slots are locked for nobody"
            )
        assert protected.state <= sum(map(bool, anchors)), "a state is locked for nobody"

    def _check_host_slots(self, host):
        runs = {PoolName.KV: host.kv, PoolName.MAMBA: host.state}
        runs |= dict.fromkeys(self.cache.pools.window_host_pools, host.window)
        writes = [copy for copy in self.engine.link.writes if not copy.moved]
        transfers = [part for copy in writes for part in copy.transfers]
        for entry in self.cache.host_pool_group.entries:
            name, pool, (slots, hashes) = entry.name, entry.host_pool, runs[entry.name]
            landing = self._landing_slots(name)
            if pool.shared_allocation_domain is not None:
                shared_pools.check_host_pool(name, pool, slots, hashes, not transfers, landing)
                continue
            free = torch.cat([pool.free_slots, *getattr(pool, "release_slots", ())]).numpy()
            owners = np.bincount(np.concatenate([slots, free, landing]), minlength=pool.size)
            assert (owners == 1).all(), f"host {name} is lost, or owned twice"
            buffer = pool.temporal_buffer if name == PoolName.MAMBA else pool.k_buffer
            found = buffer.view(pool.size, -1).view(torch.int64).numpy()[slots, 0]
            settled = np.ones(pool.size, dtype=bool)
            for part in transfers:
                if part.host_pool is pool:
                    settled[part.host_indices.numpy()] = False
            assert settled[free].all(), f"a copy is writing to free host {name}"
            assert (found == hashes)[settled[slots]].all(), f"the host holds wrong {name}"

    def _landing_slots(self, name):
        """Those of a host pool that reads from the store are filling."""
        storage = self.cache.contents.storage
        payloads = (
            [f.landing.payload for f in storage.fetches.active if f.landing] if storage else []
        )
        pool = {PoolName.KV: FULL, PoolName.MAMBA: STATE}.get(name, WINDOW)
        slots = [payload.by_pool()[pool] for payload in payloads if pool in payload.by_pool()]
        return torch.cat([torch.empty(0, dtype=torch.int64), *slots]).numpy()

    def _check_snapshot_clocks(self, device):
        tier, clocks = self.cache.contents.device, self._clocks
        if tier is not self._watched:  # a point that is stored anew, or loaded, has another past
            self._watched = tier
            tier.on_drop.append(lambda _, point, __: self._clocks.pop(point, None))
            tier.observe(observer := TierObserver())
            observer.copied = lambda _, point, __: self._clocks.pop(point, None)
        self._clocks = {node: node.used for node in device.nodes if node.resumable}
        for node, used in self._clocks.items():
            if clocks.get(node, used) != used:
                restored = self._paths[node][-1] in self._restored
                assert restored, f"the snapshot of {node} was refreshed, but not restored"
        self._restored.clear()


def _expect_one_owner(pool, size, free, held):
    owned = sorted(free.tolist() + held.tolist())
    assert owned == list(range(1, size + 1)), f"{pool} pages are lost, or owned twice: {owned}"
