"""The steps of the model check: all that can happen to a scheduler with tiny pools."""

import math
import random
from collections import Counter, deque
from collections.abc import Callable
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import count
from typing import NamedTuple
from unittest.mock import patch

import torch
from sglang.srt.mem_cache.base_prefix_cache import MatchPrefixParams
from sglang.srt.mem_cache.radix_cache import RadixKey

from support.capabilities import ADMITS_HYBRIDS_BY_EACH_POOLS_SHARE, ROUNDS_HYBRID_MEMORY_DOWN
from support.cuda import findings
from support.in_process import shared_pools
from support.in_process.decode_server import DecodeServer
from support.in_process.engine import Scheduler, open_engine
from support.in_process.hints import action, check_hints, hinted, set_clock
from support.in_process.prefill_server import SWITCHABLE, Sends, switch_role
from support.in_process.scheduler_oracle import HEAD_DIM, Oracle
from support.in_process.storage import HARMS, harmed, puppet_store, storage_tier
from support.model_check.inventory import Text
from support.model_check.reference import Reference
from unified_cache.cache import reclaim
from unified_cache.core.policies import POLICIES
from unified_cache.engine.request import notes_of
from unified_cache.metrics.holds import CAUSES, PREFIX
from unified_cache.names import CHECKPOINT, RELEASE, RETAIN
from unified_cache.replay.engine import Slots
from unified_cache.replay.host import WRITE_POLICIES, host_tier
from unified_cache.replay.scheduler import StalledError
from unified_cache.replay.settings import PURE_SWA, SHAPES, STRATEGIES, Settings

CHOICES = {
    "shape": (*SHAPES, PURE_SWA),
    "policy": tuple(POLICIES),
    "page": (1, 4, 2, 16, 64),
    "eagle": (False, True),
    "strategy": STRATEGIES,
    "host": (None, None, None, *WRITE_POLICIES),
    "schedule": ("fcfs", "fcfs", "lpm"),
    # The rest are counted in eighths of the distance between two states.
    "window": (7, 3, 16),
    "chunk": (32, 8, 16, 64),
    "tokens": (192, 128, 320),
    "window_tokens": (128, 96, 256),
    "states": (12, 8, 20),
    # Whether it starts as a prefill server, and whether that sends a last chunk before storing it.
    "sends": (None, None, None, None, "late", "early"),
    "shared": (False, False, True),
    # With a host tier: the prefetch policy of a store behind it.
    "storage": (None, None, None, "wait_complete", "timeout", "timeout", "best_effort"),
    "tenant_share": ("", "", "0.3", "0.6"),
    # Without it, requests that arrive together compute duplicates more often.
    "admission": ("", "", "0"),
}
HYBRID_SHAPES = ("swa", "mamba", "swa+mamba")
NAMESPACES = ({}, {"extra_key": "a"}, {"cache_salt": "a"})
HINTS = {
    "brief": action(RETAIN, ttl_seconds=20),
    "long": action(RETAIN, ttl_seconds=600),
    "release": action(RELEASE),
}
"""A step takes a second."""
_GPU_COPIES = {"hicache_io_backend": "kernel", "hicache_mem_layout": "page_first"}
_LONGEST_PROMPT = 56
_COMPACT_EVERY = 13
"""Steps. A server closes the holes in shared pools when it is idle, or between batches."""


def settings_for(
    *,
    shape,
    page,
    strategy,
    host,
    policy,
    eagle,
    schedule,
    states,
    sends,
    shared,
    storage,
    tenant_share,
    admission,
    device="cpu",
    **lengths,
):
    """Takes one of each of `CHOICES`, and bends those that SGLang does not allow together."""
    if shape == PURE_SWA:
        page, host, sends = 1, None, None
    if shared := shared and shape in HYBRID_SHAPES:  # they waste less, and would seldom be full
        lengths["tokens"] = lengths["tokens"] // 2 + 40
        if not (ADMITS_HYBRIDS_BY_EACH_POOLS_SHARE and shape == "swa+mamba"):
            lengths["window_tokens"] //= 2
        if (
            ROUNDS_HYBRID_MEMORY_DOWN
            and shape == "swa+mamba"
            and lengths["window"] == max(CHOICES["window"])
        ):
            # What is left after the rounding could not hold the longest request alone.
            lengths["tokens"] = max(CHOICES["tokens"]) // 2 + 40
    if "mamba" in shape and strategy == "no_buffer":
        page = 1
    grid = max(page, 8)
    server_args = {"_mamba_cache_chunk_size": grid, "mamba_track_interval": grid}
    if sends:  # SGLang lets no server that speculates change its role; `receive` needs fixed pools
        server_args |= {"disaggregation_mode": "prefill"} | ({} if eagle or shared else SWITCHABLE)
    if host and storage:
        config = '{"prefetch_threshold": 1}'
        server_args |= storage_tier(storage, hicache_storage_backend_extra_config=config)
    if host:
        server_args |= host_tier(host, 1.5) | (_GPU_COPIES if device == "cuda" else {})
    return Settings(
        device=device,
        shape=shape,
        shared=shared,
        page=page,
        strategy=strategy,
        policy=policy,
        eagle=eagle,
        schedule=schedule,
        states=states,
        max_running=min(3, states // 4),  # each holds up to three states, and locks one
        head_dim=HEAD_DIM,
        environment={
            "UNIFIED_CACHE_TENANT_SHARE": tenant_share,
            "UNIFIED_CACHE_ADMISSION": admission,
        },
        server_args=server_args,
        **{name: length * grid // 8 for name, length in lengths.items()},
    )


class Rule(NamedTuple):
    weight: int
    """How often a random walk takes it."""
    applies: Callable[["World"], object]
    arguments: dict[str, tuple]
    """The values that each may have."""


RULES: dict[str, Rule] = {}


def _rule(weight, applies=lambda _: True, **arguments):
    def register(method):
        RULES[method.__name__] = Rule(weight, applies, arguments)
        return method

    return register


_STORE_ERRORS = "damaged", "failed", "timeout", "skipped"
_ANY = tuple(range(12))
_PART = (8, 8, 8, 7, 6, 4, 2, 0)


class World:
    """Backing up and loading back happen within `prefill`, `decode` and `evict`."""

    def __init__(self, engine, checked, sends_early, puppet, clock):
        self.puppet, self._clock = puppet, clock
        self.engine, self.settings, self.link = engine, engine.settings, engine.link
        self.link.wait_for_store = puppet.advance
        self.server = Scheduler(engine, Oracle(engine))
        self.reference = Reference(self.server) if checked else None
        self.role = self.settings.server_args.get("disaggregation_mode")
        self._sends = Sends(engine, sends_early) if self.role else None
        if self.settings.shared:
            shared_pools.hold_still_during_copies(engine)
        self.seen = Counter()
        """How often some things happened that a check would be idle without."""
        self.requests = []
        self._steps = count(1)
        self._scale = max(self.settings.page, 8) // 8
        self._texts = deque([([], namespace) for namespace in NAMESPACES], maxlen=len(_ANY))

    def take(self, name, **arguments):
        with self._counting_moves():
            getattr(self, name)(**arguments)
            if self.settings.shared and next(self._steps) % _COMPACT_EVERY == 0:
                self.engine.allocator.flush_opportunistic()
        self.seen[name] += 1
        self._clock.seconds += 1
        if self._sends:
            self._sends.check()
            self.seen["sends"] += bool(self._sends.in_flight)
            self.seen["holds"] += bool(self.engine.cache.contents.reclaimer.in_transit)
        if self.reference:
            self.reference.check()
            check_hints(self.engine.cache.contents)

    @contextmanager
    def _counting_moves(self):
        """Freed ids go to the back of the queue, so one that has changed places has been moved."""
        pools = shared_pools.pools_of(self.engine) if self.settings.shared else {}
        before = {name: shared_pools.places(pool).copy() for name, pool in pools.items()}
        yield
        for name, old in before.items():
            new = shared_pools.places(pools[name])
            self.seen[f"{name} moves"] += int(((old != new) & (old > 0) & (new > 0)).sum())

    def _recall(self, which, eighths):
        tokens, namespace = self._texts[-1 - which % len(self._texts)]
        return tokens[: len(tokens) * eighths // 8], namespace

    def _words(self, start, length, wording):
        """Few wordings, so that requests often compute what another one has."""
        return [1 + wording + 4 * (at % 5) for at in range(start, start + length)]

    @_rule(
        20,
        lambda world: world.server.unfinished < 5,
        after=_ANY,
        part=_PART,
        more=(9, 0, 1, 4, 8, 17, 30),
        output=(1, 1, 2, 5, 9, 18),
        wording=(0, 1, 2),
        namespace=(None,) * 12 + (0, 1, 2),
        priority=(0, 1, 2),
        hint=(None,) * 4 + ("brief", "long", "release"),
    )
    def submit(self, after, part, more, output, wording, namespace, priority, hint):
        """Queue a prompt that continues, repeats or forks from an earlier text."""
        prompt, fields = self._recall(after, part)
        fields = fields if namespace is None else NAMESPACES[namespace]
        more = max(more * self._scale - wording, 0 if prompt else 2)
        prompt = (prompt + self._words(len(prompt), more, wording))[: _LONGEST_PROMPT * self._scale]
        # A prefill server's transfer ends at the second token. A decode server is sent the first.
        length = 2 if self.role == "prefill" else (output - 1) * self._scale + 1 + bool(self.role)
        output = self._words(len(prompt), length, wording)
        self._texts.append((prompt + output, fields))
        fields = {"priority": priority, **fields}
        if hint is not None:
            positions = [len(prompt) * thirds // 3 + 1 for thirds in range(1, 4)][:wording]
            fields |= hinted(
                HINTS[hint], *[action(CHECKPOINT, positions=positions)] * bool(wording)
            )
        self.requests.append(self.server.submit(prompt, output, **fields))
        if self.engine.has_storage and priority:  # often the store is quick
            self.work_store(calls=999, rounds=2)

    @_rule(14, lambda world: world.computes and (world.server.waiting or world.server.chunked))
    def prefill(self):
        """Admit what fits, and compute the next chunk."""
        fresh = [request for request in self.server.waiting if request.hit is None]
        self._check_stored(self.server.prefill())
        self.seen["hits"] += sum(bool(request.hit) for request in fresh)
        self.seen["loads"] += sum(bool(request.req.host_loaded_length) for request in fresh)
        self.seen["fetches"] += sum(bool(request.req.storage_hit_length) for request in fresh)
        self.seen["chunks"] += self.server.chunked is not None
        self._check_held(fresh)

    def _check_held(self, requests):
        """One that the cache holds back has no slot and no lock, and the gauge counts it."""
        for request in requests:
            if (cause := notes_of(request.req).held_for) is None:
                continue
            if request.hit is None:
                assert request.req.lock is None and not request.req.kv.holds_mamba
                self.seen[f"held for {CAUSES[cause]}"] += 1
            elif cause == PREFIX:
                self.seen["followers' hits"] += bool(request.hit)
        in_line = sum(notes_of(request.req).is_in_line for request in self.requests)
        assert self.engine.cache.monitor.holds.in_line == in_line

    @_rule(14, lambda world: not world.computes and world.server.waiting)
    def receive(self):
        """Take the next prompt over from a prefill server, if there is room."""
        engine, request = self.engine, self.server.waiting[0]
        if request.hit is not None:  # it was retracted, and no host pool has kept it
            return self.server.abort(request)
        states = engine.free().state + engine.evictable().state
        if (
            engine.rows.available_size()
            and engine.can_decode(len(request.prompt) + 2 * self.settings.page)
            and (states > 4 or not self.settings.has_state)
        ):
            DecodeServer(self.server).take_over(request)
            self.seen["received hits"] += bool(request.hit)
            if self.reference:
                # SGLang admits it at the device's hit, and only then loads the host's.
                for depth in (request.hit - request.req.host_hit_length, request.hit):
                    self.reference.note_restored(request, depth)

    @_rule(2, lambda world: world.can_switch)
    def switch_role(self):
        """Drain the server, and make it the other kind."""
        self._finish_all()
        self.role = "decode" if self.computes else "prefill"
        switch_role(self.engine, self.role)
        assert not any(self.engine.used()), "a change of role left slots in use"

    @_rule(12, lambda world: world.server.running, steps=(99, 99, 1, 3, 8))
    def decode(self, steps):
        """With enough steps, a request finishes."""
        running = list(self.server.running)
        with self._yielding_to_chunks():
            self.server.decode(steps * self._scale)
        self._check_stored(running)

    @contextmanager
    def _yielding_to_chunks(self):
        """Only a prefill that is under way can keep the room from a lone running request."""
        try:
            yield
        except StalledError as error:
            if not (self.server.chunked and error.request in self.server.running):
                raise
            self.server.retract(error.request)

    def _check_stored(self, requests):
        """Without states to track, only the adaptive policy may forgo a finished request's end."""
        finished = [request for request in requests if not request.remaining]
        self.seen["finishes"] += len(finished)
        settings = self.settings
        if self.reference and settings.shape in ("full", "swa") and settings.policy != "adaptive":
            for request in finished:
                hashes = self.reference.hashes(request)[:-1]
                kept = self.reference.device().deepest(hashes)
                assert len(hashes) - kept < settings.page, f"{request} left only {kept} tokens"

    @_rule(7, lambda world: world.computes and world.server.waiting, which=_ANY)
    def refuse(self, which):
        self.server.refuse(_pick(self.server.waiting, which))

    @_rule(3, lambda world: world.server.running, which=_ANY)
    def retract(self, which):
        self.server.retract(_pick(self.server.running, which))

    @_rule(3, lambda world: world.server.unfinished, which=_ANY)
    def abort(self, which):
        server = self.server
        server.abort(
            _pick([*filter(None, [server.chunked]), *server.running, *server.waiting], which)
        )

    @_rule(12, which=_ANY, part=_PART)
    def probe(self, which, part):
        tokens, fields = self._recall(which, part)
        key = RadixKey(Text(tokens).prompt, **fields)
        before = self._tree()
        self.engine.cache.match_prefix(MatchPrefixParams(key=key))
        assert self._tree() == before, "a probe has changed the tree"

    def _tree(self):
        contents = self.engine.cache.contents
        tiers = [contents.device, *([contents.host.tier] if contents.host else [])]
        return [(node, node.resumable) for tier in tiers for node in tier.tree.nodes()]

    @_rule(6, lambda world: any(world.engine.evictable()), pool=_ANY, eighths=(0, 0, 1, 3, 8, 8))
    def evict(self, pool, eighths):
        """What is called evictable must come free."""
        evictable, before = self.engine.evictable(), self.engine.free()
        pool = _pick([number for number, size in enumerate(evictable) if size], pool)
        name, amount = Slots._fields[pool], max(evictable[pool] * eighths // 8, 1)
        self.engine.evict(**{name: amount})
        freed = self.engine.free()[pool] - before[pool]
        if freed < amount and self.reference:
            self.reference.check()  # a broken invariant names the cause, where this is the effect
        assert freed >= amount, f"{amount} of {name} were called evictable, but {freed} came free"

    @_rule(2, lambda world: world.engine.cache.contents.host, pool=_ANY, amount=(1, 1, 16, 999))
    def evict_host(self, pool, amount):
        cache = self.engine.cache
        cache.evict_host(amount * self._scale, _pick(list(cache.components), pool))

    @_rule(4, lambda world: world.engine.cache.contents.host, delay=(0, 1, 3, math.inf))
    def poll_copies(self, delay):
        """Hear of the copies that have ended, and change how long they take."""
        self.link.delay = delay
        self.seen["backups"] += len(self.link.writes)
        self.link.poll()

    @_rule(16, lambda world: world.engine.has_storage, calls=(1, 3, 10, 999, 999), rounds=(1, 1, 3))
    def work_store(self, calls, rounds):
        """Each worker makes some calls, and the scheduler hears of it."""
        for _ in range(rounds):
            self.puppet.advance(calls)
            self.link.poll()

    @_rule(
        3,
        lambda world: world.engine.has_storage,
        fault=(None,) * 9 + ("fail", "refuse", "garbage"),
        seconds=(0, 0, 0, 1.5, 40, 100),
    )
    def trouble_store(self, fault, seconds):
        """Time passes while the workers are stuck, and their next calls may go wrong."""
        self.puppet.fault = fault
        self.puppet.now += seconds

    @_rule(2, lambda world: world.puppet.objects, kind=HARMS, which=tuple(range(64)))
    def harm_object(self, kind, which):
        objects, rng = self.puppet.objects, random.Random(which)
        key, other = (rng.choice(list(objects)) for _ in range(2))
        if (data := harmed(kind, objects[key] or b"\0", objects[other], rng)) is None:
            del objects[key]
        else:
            objects[key] = data

    @_rule(8, lambda world: world.engine.has_storage and any(world.engine.evictable()))
    def evict_both(self):
        """So that only the store can serve what was cached."""
        self.engine.evict(*self.engine.evictable())
        self.link.poll()
        self.engine.cache.evict_host(self.engine.cache.full_kv_pool_host.size)

    @_rule(1, lambda world: world.engine.has_storage, really=(True, False, False, False))
    def clear_store(self, really):
        assert not really or self.engine.cache.clear_storage_backend()

    @_rule(1, lambda world: len(world.requests) > 8 * (1 + world.seen["flush"]) and world.at_rest)
    def flush(self):
        assert self.server.flush(waits_for_store=False)
        assert not any(self.engine.used()), "a flush left slots in use"

    @property
    def at_rest(self):
        return not (self.server.running or self.server.chunked)

    @property
    def computes(self):
        return self.role != "decode"

    @property
    def can_switch(self):
        allowed = self.settings.server_args.get("enable_pd_role_switch")
        return allowed and len(self.requests) > 8 * (1 + self.seen["switch_role"])

    def _finish_all(self):
        while self.server.unfinished:
            if self.computes:
                with self._yielding_to_chunks():
                    self.server.step()
            elif self.server.waiting:
                self.server.abort(self.server.waiting[0])
            else:
                self.server.decode()
            if self.reference:
                self.reference.check()

    def wind_down(self):
        """Whatever is left must finish, and eviction must then free every slot of both tiers."""
        self._finish_all()
        self.link.finish()
        self.engine.check_idle()
        self.seen.update(self.engine.cache.monitor.counters.hints)
        self.engine.drain()
        self.link.finish()
        if self.engine.has_storage:
            totals = self.engine.cache.attachment.store.metrics.totals
            self.seen.update({f"store {kind}": totals[kind] for kind in _STORE_ERRORS})
        cache = self.engine.cache
        if cache.contents.host:
            cache.evict_host(cache.full_kv_pool_host.size)
            assert not cache.contents.host.tier.tree.size, "the host cannot be emptied"
        if self.reference:
            self.reference.check()


def _pick(items, which):
    return items[which % len(items)]


@contextmanager
def open_world(choices, checked=True):
    settings = settings_for(**choices)
    is_direct = settings.shared and settings.device == "cpu"
    copies = shared_pools.copies_on_cpu() if is_direct else nullcontext()
    keep = reclaim.Reclaimer.keep_spares  # such small pools would have none
    spares = patch.object(reclaim.Reclaimer, "keep_spares", lambda self, n: keep(self, 48 * n))
    with (
        torch.inference_mode(),
        copies,
        spares,
        puppet_store() as puppet,
        set_clock() as clock,
        ExitStack() as stack,
    ):
        with findings.ignored():
            engine = stack.enter_context(open_engine(settings))
        yield World(engine, checked, choices["sends"] == "early", puppet, clock)
