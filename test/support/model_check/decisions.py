"""Prints a digest of every step's outcome, a line for each, under a clock that misbehaves.

python -m support.model_check.decisions frozen|jumping STEPS POLICY...
"""

import random
import sys
import time
from itertools import count, islice

from xxhash import xxh64_hexdigest

_CLOCKS = ("time", "monotonic", "perf_counter")


def replace_clocks():
    """Call before anything imports them. They stay true until a source of seconds is appended."""
    sources = []

    def replace(name, convert):
        true_clock = getattr(time, name)
        setattr(time, name, lambda: convert(sources[0]()) if sources else true_clock())

    for name in _CLOCKS:
        replace(name, float)
        replace(f"{name}_ns", lambda seconds: int(seconds * 1e9))
    return sources


def outcome(world):
    """The hits, what each tier holds in which slots, and so the victims and the slots freed."""
    from support.in_process.scheduler_oracle import window_slots
    from unified_cache.core.tree.slots import Borrowed

    cache = world.engine.cache
    held = [
        (node.id, node.end, node.resumable, isinstance(node.kv, Borrowed) or node.kv.tolist())
        for tier in [
            cache.contents.device,
            *([cache.contents.host.tier] if cache.contents.host else []),
        ]
        for node in tier.tree.nodes()
    ]
    windows = None
    if world.settings.has_window:
        slots = cache.all_values_flatten()
        windows = window_slots(world.engine, 0, slots).tolist()
    hits = [request.hit for request in world.requests]
    return hits, held, windows, cache.all_mamba_values_flatten().tolist(), world.engine.free()


def main(clock, steps, *policies):
    sources = replace_clocks()
    from support.model_check.walk import choose, steps_of
    from support.model_check.world import open_world

    jumps = random.Random(0)
    sources.append({"frozen": lambda: 1e6, "jumping": lambda: jumps.uniform(0, 2e6)}[clock])
    for policy in policies:
        numbers = iter(range(int(steps)))
        for episode in count():
            if not (taken := list(islice(numbers, 1000))):
                break
            with open_world(choose(policy, episode) | {"policy": policy}, checked=False) as world:
                script = steps_of(world, random.Random(f"{policy} {episode}"))
                for number, (name, arguments) in zip(taken, script, strict=False):
                    world.take(name, **arguments)
                    digest = xxh64_hexdigest(repr(outcome(world)).encode())
                    print("step", policy, number, name, digest)


if __name__ == "__main__":
    main(*sys.argv[1:])
