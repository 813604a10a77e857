"""A scheduler with a host tier, where every slot of both tiers is checked after every step.

with serving_with_host("write_back", shape="swa") as server:
    server.link.delay = 3
"""

from array import array
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from sglang.srt.mem_cache.base_prefix_cache import MatchPrefixParams
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.radix_cache import RadixKey

from support.in_process.scheduler import serving
from unified_cache.core.tree.node import key_of
from unified_cache.core.tree.slots import Borrowed
from unified_cache.replay.host import host_tier


class _Path:
    """The tokens down to a node, in the form of a request for `Oracle.expected`."""

    def __init__(self, node, bigram):
        namespace, pieces = node.namespace, []
        while node.end:
            pieces.append(node.tokens)
            node = node.parent
        self.prompt = array("q", namespace[-1:] if bigram else ())
        self.prompt.frombytes(b"".join(reversed(pieces)))
        self.output = array("q")
        self.req = SimpleNamespace(extra_key=namespace[0], cache_salt=namespace[1])


class HostOracle:
    def __init__(self, server):
        self.model, self.engine, self.link = server.model, server.engine, server.engine.link
        self.pools = {e.name: e.host_pool for e in self.engine.cache.host_pool_group.entries}

    def resumes_at(self, prompt):
        """The hit that a prompt with one more token would get from either tier."""
        match = self.engine.cache.match_prefix(MatchPrefixParams(key=RadixKey(array("q", prompt))))
        return match.device_prefix_len + match.host_hit_length

    def used(self):
        return {name: pool.size - pool.available_size() for name, pool in self.pools.items()}

    def evict(self):
        """Evict all that is not locked."""
        cache = self.engine.cache
        cache.evict_host(cache.full_kv_pool_host.size)

    def check(self):
        cache = self.engine.cache
        cache.flush_pending_backups()
        self._check_host(list(self._contents(cache.contents.host.tier)))
        if all(copy.moved for copy in self.link.loads):
            self._check_device(self._contents(cache.contents.device))

    def _contents(self, tier):
        """Each run of slots that the tier owns: its pool, the slots, and what they must hold."""
        for node in tier.tree.nodes():
            hashes = self.model.expected(_Path(node, self.engine.cache.tree_core.is_eagle))
            if isinstance(node.kv, Borrowed):
                device = self.engine.cache.contents.device.tree
                assert device.descend(device.root, key_of(node), node.end)[1] == node.end
            else:
                yield PoolName.KV, node.kv, hashes[node.start : node.end]
            for window in tier.windows:
                if node in window.spans and (start := window.spans[node].start) < node.end:
                    (slots,) = window.pieces(node, start, node.end)
                    yield PoolName.SWA, slots, hashes[start : node.end]
            if node.state is not None:
                yield PoolName.MAMBA, node.state, hashes[node.end - 1 : node.end]

    def _check_device(self, contents):
        buffers = {PoolName.KV: "full", PoolName.SWA: "window", PoolName.MAMBA: "states"}
        for name, slots, hashes in contents:
            if name == PoolName.SWA:
                slots = self.engine.allocator.translate_loc_from_full_to_swa(slots)
            found = getattr(self.model, buffers[name])[slots.long()]
            assert torch.equal(found, hashes), f"the device holds wrong {name}"

    def _check_host(self, contents):
        for name, pool in self.pools.items():
            buffer = pool.temporal_buffer if name == PoolName.MAMBA else pool.k_buffer
            found = buffer.view(pool.size, -1).view(torch.int64)[:, 0]
            arrived = torch.ones(pool.size, dtype=torch.bool)
            for copy in self.link.writes:
                for transfer in () if copy.moved else copy.transfers:
                    if transfer.host_pool is pool:
                        arrived[transfer.host_indices] = False
            owners = torch.zeros(pool.size, dtype=torch.int64)
            for slots, hashes in (run[1:] for run in contents if run[0] == name):
                owners[slots] += 1
                assert (found[slots] == hashes)[arrived[slots]].all(), f"wrong {name} on the host"
            assert owners[~arrived].all(), f"a copy is writing to free host {name}"
            free = torch.cat([pool.free_slots, *getattr(pool, "release_slots", ())])
            owners += torch.bincount(free, minlength=pool.size)
            assert (owners == 1).all(), f"host {name} is lost, or owned twice"


@contextmanager
def serving_with_host(write_policy, ratio=2, *, policy=None, server_args=None, **settings):
    """`serving`, whose scheduler also has a `link` and a `host`. Both tiers must end up empty."""
    server_args = {**host_tier(write_policy, ratio), **(server_args or {})}
    with serving(policy=policy, server_args=server_args, **settings) as server:
        server.link, server.host = server.engine.link, HostOracle(server)
        check_device = server.check

        def check():
            check_device()
            server.host.check()

        server.check = check
        yield server
        server.run()
        server.engine.drain()
        server.host.evict()
        assert not any(server.host.used().values()), f"the host keeps {server.host.used()}"
