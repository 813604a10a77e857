"""SGLang's scheduler in process, checked after every step.

with serving(shape="swa", policy="lru") as server:
    first = server.serve(text(300))
    assert server.serve(follow_up(first)).hit > 0
"""

import random
from array import array
from contextlib import contextmanager
from functools import wraps
from itertools import cycle

from sglang.srt.mem_cache.base_prefix_cache import MatchPrefixParams
from sglang.srt.mem_cache.radix_cache import RadixKey

from support.in_process.engine import Scheduler, open_engine
from support.in_process.scheduler_oracle import HEAD_DIM, Oracle, check_ownership
from unified_cache.replay.settings import Settings

SMALL = {
    "page": 1,
    "tokens": 8192,
    "window_tokens": 4096,
    "states": 64,
    "window": 32,
    "chunk": 256,
    "head_dim": HEAD_DIM,
}
TRACK_INTERVAL = 64
"""Prefill and decode alike can keep a state at every multiple of this."""

_unused_tokens = cycle(range(1, 1_000_000))  # SGLang takes higher ones for media


def text(length):
    """Tokens that no other text has."""
    return [next(_unused_tokens) for _ in range(length)]


def follow_up(request, length=10):
    """The prompt of a conversation's next turn."""
    return [*request.prompt, *request.output, *text(length)]


def _checked(step):
    @wraps(step)
    def step_and_check(self, *args, **kwargs):
        result = step(self, *args, **kwargs)
        self.check()
        return result

    return step_and_check


class CheckedScheduler(Scheduler):
    prefill = _checked(Scheduler.prefill)
    decode = _checked(Scheduler.decode)
    refuse = _checked(Scheduler.refuse)
    abort = _checked(Scheduler.abort)
    flush = _checked(Scheduler.flush)
    retract = _checked(Scheduler.retract)

    def submit(self, prompt, output=1, **fields):
        """`output` is the tokens, or how many."""
        return super().submit(prompt, text(output) if isinstance(output, int) else output, **fields)

    def serve(self, prompt, output=1, **fields):
        """Submit a request, run until idle, and return the request."""
        request = self.submit(prompt, output, **fields)
        self.run()
        return request

    def cached(self, prompt, **fields):
        """The hit that a prompt with one more token would get, by a probe that is no request."""
        return self._probe(prompt, **fields).device_prefix_len

    def hold(self, prompt):
        """Lock what a prompt hits, as a running request does. Returns the lock."""
        return self.cache.lock(self._probe(prompt).last_device_node)

    def _probe(self, prompt, **fields):
        key = RadixKey(array("q", prompt), **fields)
        return self.engine.cache.match_prefix(MatchPrefixParams(key=key))

    @_checked
    def evict(self, **amounts):
        """Takes full, window and state."""
        self.engine.evict(**amounts)

    def converse(self, count=40, seed=1):
        """Random conversations that fork, with retractions and aborts. Returns the requests."""
        rng, requests = random.Random(seed), [self.serve(text(150))]
        while len(requests) < count:
            if self.unfinished < 5:
                earlier = rng.choice(requests[-6:])
                history = [*earlier.prompt, *earlier.output][: rng.choice([0, 70, 300, 900, 900])]
                prompt = history + text(rng.choice([0, 1, 60, 300]) if history else 400)
                requests.append(self.submit(prompt, rng.choice([1, 20, 140])))
            chance = rng.random()
            if chance < 0.05 and self.running:
                self.retract(rng.choice(self.running))
            elif chance < 0.1:
                self.abort(self.chunked or rng.choice(self.running + self.waiting))
            else:
                self.step(rng.choice([1, 30, 128]))
        self.run()
        return requests

    def check(self):
        self.engine.cache.sanity_check()
        check_ownership(self.engine, [*self.running, *filter(None, [self.chunked])])
        if not (self.running or self.chunked):
            self.engine.check_idle()


@contextmanager
def serving(*, policy, model=Oracle, wrap=None, server_args=None, **settings):
    """A scheduler over small pools; takes the fields of `Settings`. On the way out, whatever is
    left must finish, and eviction must then free every slot.
    """
    server_args = {"mamba_track_interval": TRACK_INTERVAL, **(server_args or {})}
    with open_engine(
        Settings(policy=policy, server_args=server_args, **SMALL | settings)
    ) as engine:
        scheduler = CheckedScheduler(engine, model(engine), wrap)
        yield scheduler
        scheduler.run()
        engine.drain()
