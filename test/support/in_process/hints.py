"""Hints as a client sends them, a clock to set, and a recount of what is being retained."""

from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

from sglang.srt.managers.kv_hints import decode_kv_hints_envelope

from support.in_process.scheduler import follow_up, text
from unified_cache.core.eviction.queue import Protection
from unified_cache.core.tree.slots import FULL, STATE
from unified_cache.engine import ranks

CLIENTS = {
    "sends the output back": lambda turn: [*turn.prompt, *turn.output],
    "rewrites the output": lambda turn: [*turn.prompt, *turn.output[:20], *text(50)],
    "drops the output": lambda turn: [*turn.prompt],
}
"""How a turn's history goes into the next prompt."""


def flood(server, count=26, **fields):
    """Prompts that nobody sends again."""
    for _ in range(count):
        server.serve(text(260), **fields)


def resumes(server, turn):
    """Whether the next turn hits, but for a margin and the spacing of states."""
    return server.serve(follow_up(turn), priority=turn.req.priority).hit >= len(turn.prompt) - 80


def action(name, version="1.0", **payload):
    return {"action_id": "a", "action_type": name, "action_version": version, "payload": payload}


def envelope(*actions):
    return {"protocol_version": "0.1", "message_id": "m", "actions": list(actions)}


def hinted(*actions):
    """Fields of a request in process."""
    return {"kv_hints": decode_kv_hints_envelope(envelope(*actions))}


def retain(seconds=600):
    return hinted(action("unified-cache.retain", ttl_seconds=seconds))


def release():
    return hinted(action("unified-cache.release"))


@contextmanager
def set_clock(seconds=0.0):
    """Lifetimes go by the `seconds` of what this yields."""
    now = SimpleNamespace(seconds=seconds)
    with patch.object(ranks, "monotonic", lambda: now.seconds):
        yield now


def outcomes(server):
    return dict(+server.engine.cache.monitor.counters.hints)


def retained(tier):
    """The slots of each pool that the retained points of a tier need, counted from its tree."""
    points = [n for n in tier.tree.nodes() if tier.protections.amount(n, Protection.RETAINED)]
    path, windows = set(), [set() for _ in tier.windows]
    for point in points:
        node = point
        while node.end:
            path.add(node)
            for window, slots in zip(tier.windows, windows, strict=True):
                if point in window.claimed_from:
                    first = max(window.start_for(point.end), node.start)
                    slots.update((node, at) for at in range(first, node.end))
            node = node.parent
    states = len(points) * tier.shape.has_state
    return [sum(node.end - node.start for node in path), states, *map(len, windows)]


def check_hints(contents):
    """The books of hints and priorities agree with the trees, and name no node that has gone."""
    retention = contents.hints.retention
    tiers = [contents.device, *([contents.host.tier] if contents.host else [])]
    for tier in tiers:
        nodes = set(tier.tree.nodes())
        for node, level in tier.protections.items():
            kinds = Protection.RETAINED, Protection.RELEASED, Protection.PRIORITY
            assert node in nodes or not any(level[kind] for kind in kinds), f"{node} has gone"
        if tier in contents.priorities.tiers:
            books, lengths = contents.priorities.tiers[tier], Counter()
            assert books.priorities.keys() == nodes
            for node in nodes:
                lengths[books.priorities[node]] += node.end - node.start
            assert (books.nodes, books.tokens) == (Counter(books.priorities.values()), lengths)
        if retention is None:
            continue
        held, needed = retention.tiers[tier], retained(tier)
        assert all(point in nodes and point.resumable for point in held.retains)
        protected = {point for hold in held.protected for point in held.points[hold]}
        assert protected == {n for n in nodes if tier.protections.amount(n, Protection.RETAINED)}
        charged = [
            sum(pool) for pool in zip([0] * len(needed), *held.sizes.slots.values(), strict=True)
        ]
        assert charged[FULL] == held.tokens == needed[FULL]
        assert all(a >= b for a, b in zip(charged[STATE:], needed[STATE:], strict=True))
        assert all(r.total <= n for r, n in zip(held.sizes.rankings, held.limits, strict=True))
