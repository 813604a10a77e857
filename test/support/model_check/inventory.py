"""A naive picture of one tier: the sets of prefixes whose KV, window and state it holds.

A prefix goes by the hash that the `Oracle` writes into its slots. Where a request can resume is
then a matter of looking up every page, whatever the tree has marked as a resume point.
"""

from array import array
from functools import cached_property

import numpy as np
import torch

from unified_cache.core.tree.slots import Borrowed

_NO_SLOTS = torch.empty(0, dtype=torch.int64)
_NOTHING = _NO_SLOTS.numpy()


class Text:
    """Tokens in the form of a request, for `Oracle.expected`."""

    def __init__(self, tokens, extra_key=None, cache_salt=None):
        self.prompt, self.output = array("q", tokens), array("q")
        self.req, self.extra_key, self.cache_salt = self, extra_key, cache_salt


class Paths(dict):
    """The hashes from the root to each node's end, which never moves."""

    def __init__(self, oracle, bigram):
        self._oracle, self._bigram = oracle, bigram

    def __missing__(self, node):
        pieces, above = [], node
        while above.end:
            pieces.append(above.tokens)
            above = above.parent
        text = Text(node.namespace[-1:] if self._bigram else (), *node.namespace[:2])
        text.prompt.frombytes(b"".join(reversed(pieces)))
        self[node] = self._oracle.expected(text).numpy()
        return self[node]


class Inventory:
    """`kv`, `window` and `state` each pair the tier's slots with the hashes that belong in them.

    `partners` gives the window slots of FULL slots, on the device. The host has no such table.
    """

    def __init__(self, tier, settings, paths, needs_windows, partners=None):
        self.page, self.has_state = settings.page, settings.has_state
        self.window_pages = -(-settings.window // self.page) if needs_windows else 0
        self.nodes, self.paths = list(tier.tree.nodes()), paths
        own = [node for node in self.nodes if not isinstance(node.kv, Borrowed)]
        slots = torch.cat([_NO_SLOTS, *[node.kv for node in own]])
        hashes = _join([paths[node][node.start :] for node in own])
        self.borrowed = _join(
            [paths[n][n.start :] for n in self.nodes if isinstance(n.kv, Borrowed)]
        )
        self.kv = slots.numpy(), hashes
        self.window = self.state = _NOTHING, _NOTHING
        if tier.windows and partners:
            found = partners(slots).numpy()
            waiting = torch.cat([_NO_SLOTS, *tier.windows[0].backlog])
            live = (found >= self.page) & ~np.isin(slots.numpy(), waiting.numpy())
            self.window = found[live], hashes[live]
        elif tier.windows:
            spans = [item for item in tier.windows[0].spans.items() if item[1].slots is not None]
            self.window = (
                torch.cat([_NO_SLOTS, *[span.slots for _, span in spans]]).numpy(),
                _join([paths[node][span.start :] for node, span in spans]),
            )
        self.stateful = [node for node in self.nodes if node.state is not None]
        if self.stateful:
            self.state = (
                torch.cat([node.state for node in self.stateful]).numpy(),
                np.array([paths[node][-1] for node in self.stateful]),
            )

    def pages(self, hashes):
        """A page is named by its last hash."""
        return hashes[self.page - 1 :: self.page].tolist()

    @cached_property
    def kv_pages(self):
        return {*self.pages(self.kv[1]), *self.pages(self.borrowed)}

    @cached_property
    def window_pages_held(self):
        return set(self.pages(self.window[1]))

    @cached_property
    def states(self):
        return set(self.state[1].tolist())

    def has_snapshot(self, pages):
        """Whether the window and the state after these pages are both there."""
        window = pages[-self.window_pages :] if self.window_pages else ()
        has_state = not self.has_state or pages[-1] in self.states
        return has_state and self.window_pages_held.issuperset(window)

    def deepest(self, hashes, unready=()):
        """The most tokens that a prompt can skip, if it must not resume at an `unready` hash."""
        pages, held = self.pages(hashes), 0
        while held < len(pages) and pages[held] in self.kv_pages:
            held += 1
        while held and (pages[held - 1] in unready or not self.has_snapshot(pages[:held])):
            held -= 1
        return held * self.page


def _join(arrays):
    return np.concatenate(arrays) if arrays else _NOTHING
