"""Enough requests for a policy to learn from. Slots are checked only at the end, for speed."""

from array import array
from contextlib import contextmanager

from sglang.srt.mem_cache.base_prefix_cache import MatchPrefixParams
from sglang.srt.mem_cache.radix_cache import RadixKey

from support.in_process.engine import Scheduler, open_engine
from support.in_process.points import with_margin
from support.in_process.scheduler import SMALL, TRACK_INTERVAL, follow_up, text
from unified_cache.replay.settings import Settings


class Traffic(Scheduler):
    def serve(self, prompt, output=1, **fields):
        request = self.submit(prompt, text(output), **fields)
        self.run()
        return request

    def cycle(self, prompts, rounds):
        """Each prompt in turn, continued by a page each round. Returns the share reused."""
        hits = known = 0
        for _ in range(rounds):
            for prompt in prompts:
                known += len(prompt)
                prompt += text(TRACK_INTERVAL)
                hits += self.serve(prompt).hit
        return hits / known

    def chat(self, count, *, sends_output, users=4):
        """Conversations of two turns, a few at a time. Returns the share that lost no hit."""
        resumed = 0
        for _ in range(count // users):
            for first in [self.serve(text(128), 65) for _ in range(users)]:
                history = [*first.prompt, *(first.output if sends_output else ())]
                resumed += self.serve(history + text(10)).hit == (192 if sends_output else 128)
        return resumed / count


def show_unused_chunk_ends(server):
    """The default policy takes the first chunk ends on trust. This spends that, and drains."""
    for _ in range(8):
        server.serve(text(5 * server.engine.settings.chunk))
    server.engine.drain()


def make_lru_miss(server, times=1):
    """The default policy keeps to LRU's order until that has cost a hit. This loses one to a flood
    of prompts, each sent so many `times`, and leaves the device empty.
    """

    def send():
        first = server.serve(with_margin(server, text(129)))
        for _ in range(times - 1):
            server.serve(first.prompt)
        return first

    lost, flood = send(), 0
    key = MatchPrefixParams(key=RadixKey(array("q", lost.prompt)))
    while (hit := server.engine.cache.match_prefix(key)).device_prefix_len + hit.host_hit_length:
        send()
        flood += 1
    for _ in range(flood):  # so that it is no near miss
        send()
    assert server.serve(follow_up(lost)).hit == 0
    for _ in range(flood // 16):  # the order changes a little at each admission
        send()
    server.engine.drain()


@contextmanager
def traffic(policy, **settings):
    settings = SMALL | {"page": 64, "max_running": 1} | settings
    server_args = {"mamba_track_interval": TRACK_INTERVAL} | settings.pop("server_args", {})
    with open_engine(Settings(policy=policy, server_args=server_args, **settings)) as engine:
        yield Traffic(engine)
        engine.cache.sanity_check()
        engine.drain()
