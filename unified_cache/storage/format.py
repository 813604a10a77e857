"""The stored format: which objects a resume point is made of, and what they are called.

`docs/formats.md` describes it. Whatever changes a name or an object's bytes needs a new VERSION,
and a way to read the old one.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import sha256
from typing import NamedTuple

from unified_cache.core.tree.key import Key
from unified_cache.core.tree.slots import FULL, STATE, WINDOW

VERSION = 1
NAME_PREFIX = f"uc{VERSION}-"
# Smaller pages are gathered into blocks, since a store's cost is mostly per object.
_SMALLEST_PAGE_ALONE = 16
_GATHERED_TOKENS = 64


class Run(NamedTuple):
    """Positions in one pool. A state's run is the one position before its depth."""

    pool: int
    start: int
    end: int


class StoredObject(NamedTuple):
    name: str
    runs: tuple[Run, ...]
    place: bytes
    """The hash of the whole blocks down to its end."""
    spares: int
    """A point that is no deeper than this can do without it."""
    is_shared: bool = False
    """Whether every rank has the same one."""


@dataclass(frozen=True, kw_only=True)
class Layout:
    """One rank's share of a model."""

    page: int
    windows: tuple[int, ...]
    """In whole pages."""
    has_state: bool
    rank: int
    shares_blocks: bool
    """Whether all ranks hold the same KV, as under MLA."""

    @property
    def block(self) -> int:
        if self.page >= _SMALLEST_PAGE_ALONE:
            return self.page
        return -(-_GATHERED_TOKENS // self.page) * self.page

    @property
    def resumes_anywhere(self) -> bool:
        return not (self.windows or self.has_state)


class Prefix:
    """The objects along one key. A name stands for the tokens, so its hash resists collisions."""

    def __init__(self, layout: Layout, fingerprint: str, key: Key) -> None:
        self.layout = layout
        self.block = block = layout.block
        self._key = key
        digest = sha256(json.dumps([fingerprint, *key.namespace]).encode()).digest()
        self.hashes = [digest]
        """After each whole block, starting with none."""
        for end in range(block, key.length + 1, block):
            digest = sha256(digest + key.span(end - block, end)).digest()
            self.hashes.append(digest)

    def kv(self, start: int, depth: int) -> Iterator[StoredObject]:
        """The blocks of FULL KV that end after `start`, and no later than `depth`."""
        return self._blocks(FULL, "kv", range(start // self.block, depth // self.block))

    def snapshot(self, depth: int) -> list[StoredObject]:
        """All else that a point needs: its windows' blocks, then one object for the rest."""
        block, objects = self.block, list[StoredObject]()
        whole = depth - depth % block
        rest = [Run(FULL, whole, depth)]
        for number, length in enumerate(self.layout.windows):
            start, pool = max(depth - length, 0), WINDOW + number
            first = -(-start // block) * block
            objects += self._blocks(pool, f"w{number}", range(first // block, whole // block))
            rest += [Run(pool, start, min(first, depth)), Run(pool, max(first, whole), depth)]
        if self.layout.has_state:
            rest.append(Run(STATE, depth - 1, depth))
        if runs := tuple(run for run in rest if run.start < run.end):
            objects.append(self._at(depth, "end", runs))
        return objects

    def output_marker(self, depth: int) -> StoredObject:
        """It is empty, and says that an output ends at that point."""
        return self._at(depth, "out", ())

    def _at(self, depth: int, kind: str, runs: tuple[Run, ...]) -> StoredObject:
        digest = place = self.hashes[depth // self.block]
        if rest := depth % self.block:
            digest = sha256(place + self._key.span(depth - rest, depth)).digest()
        name = _name(digest, kind, self.layout.rank)
        return StoredObject(name, runs, place, depth - self.layout.page)

    def marker(self, depth: int) -> StoredObject:
        """It is empty, and says that some point lies within that block."""
        place = self.hashes[depth // self.block]
        return StoredObject(
            _name(place, "in", self.layout.rank), (), place, depth - depth % self.block
        )

    def _blocks(self, pool: int, kind: str, numbers: range) -> Iterator[StoredObject]:
        is_shared = self.layout.shares_blocks
        for number in numbers:
            start, place = number * self.block, self.hashes[number + 1]
            name = _name(place, kind, "all" if is_shared else self.layout.rank)
            yield StoredObject(
                name, (Run(pool, start, start + self.block),), place, start, is_shared
            )


def _name(digest: bytes, kind: str, rank: int | str) -> str:
    return f"{NAME_PREFIX}{digest.hex()}-{kind}-{rank}"
