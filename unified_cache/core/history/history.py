"""What the cache has seen, whether or not it still has it.

A prompt is hashed in blocks, each hash covering all before it, and the history keeps those hashes.
Under the hash of its last whole block, it also keeps a `Record` of each resume point. So when an
evicted conversation returns, the history tells how much of it was seen and where it could have
resumed. Hashes only steer eviction: tokens decide a hit.
"""

from itertools import repeat

from xxhash import xxh3_64_intdigest

from unified_cache.core.tree.key import TOKEN_BYTES, Key
from unified_cache.core.tree.node import Kind, Record

_LARGEST_BLOCK = 256
_SMALLEST_BLOCK = 16
# Each of the two generations remembers this many times the tokens of the FULL pool.
_POOLS_PER_GENERATION = 64
_FEWEST_BLOCKS, _MOST_BLOCKS = 1 << 14, 1 << 17
_BLOCKS_PER_RECORD = 8
_OFFSETS_PER_BLOCK = 8
_STRIDE = 8


class Chain:
    """A prefix's hash after each of its blocks, from block number `first` on."""

    __slots__ = ("first", "hashes", "noted")

    def __init__(self, first: int, digest: int) -> None:
        self.first = first
        self.hashes = [digest]
        self.noted = 0


class _Generation:
    def __init__(self) -> None:
        # A block's hash -> the mark of the last request that noted it.
        self.blocks: dict[int, int] = {}
        self.records: dict[int, Record] = {}
        # A block's hash -> how far past that block's end the records lie, newest first.
        self.offsets: dict[int, tuple[int, ...]] = {}


class History:
    """Two generations: what is not seen again while the young one fills up is forgotten."""

    def __init__(self, page: int, pool_tokens: int) -> None:
        horizon = _POOLS_PER_GENERATION * pool_tokens
        block = min(max(horizon // _FEWEST_BLOCKS, _SMALLEST_BLOCK), _LARGEST_BLOCK)
        self.block = max(block // page, 1) * page
        self.capacity = min(max(horizon // self.block, _FEWEST_BLOCKS), _MOST_BLOCKS)
        """Blocks in one generation."""
        self._young, self._old = _Generation(), _Generation()

    def __len__(self) -> int:
        return sum(len(g.blocks) + len(g.records) for g in (self._young, self._old))

    def chain(self, key: Key, passes: Record | None = None) -> Chain:
        """Hash a key, from the root or from a point that it is known to pass."""
        if passes is None:
            chain = Chain(0, xxh3_64_intdigest(ascii(key.namespace).encode()))
        else:
            chain = Chain(passes.depth // self.block, passes.block_hash)
        self._extend(chain, key, key.length)
        return chain

    def note(self, chain: Chain, key: Key, depth: int, mark: int = 0) -> None:
        """Remember the whole chain, and the key at least as far as `depth`, under a mark."""
        self._extend(chain, key, depth)
        if chain.noted < len(chain.hashes):
            if len(self._young.blocks) >= self.capacity:
                self._young, self._old = _Generation(), self._young
            self._young.blocks.update(zip(chain.hashes[chain.noted :], repeat(mark)))
            chain.noted = len(chain.hashes)

    def recall(self, chain: Chain, key: Key) -> tuple[int, Record | None]:
        """How deep the key is known, in whole blocks, and the deepest point that it passes."""
        young, old, hashes = self._young, self._old, chain.hashes
        # In strides from the end: an old conversation's head may be forgotten before its tail.
        at = (len(hashes) - 1) // _STRIDE * _STRIDE
        while at and hashes[at] not in young.blocks and hashes[at] not in old.blocks:
            at -= _STRIDE
        for block_hash in hashes[at + 1 : at + _STRIDE]:
            if block_hash not in young.blocks and block_hash not in old.blocks:
                break
            at += 1
        seen = start = (chain.first + at) * self.block
        for block_hash in hashes[at::-1]:
            offsets = young.offsets.get(block_hash) or old.offsets.get(block_hash)
            for offset in sorted(offsets, reverse=True) if offsets else ():
                if start + offset <= key.length:
                    digest = xxh3_64_intdigest(key.span(start, start + offset), block_hash)
                    if record := young.records.get(digest) or old.records.get(digest):
                        return seen, record
            start -= self.block
        return seen, None

    def mark(self, chain: Chain, depth: int) -> int:
        """Of the last request that noted the chain's whole blocks down to `depth`, or 0."""
        block_hash = chain.hashes[min(depth // self.block - chain.first, len(chain.hashes) - 1)]
        return self._young.blocks.get(block_hash) or self._old.blocks.get(block_hash, 0)

    def record(
        self, chain: Chain, key: Key, depth: int, kind: Kind, known: Record | None = None
    ) -> Record:
        """Keep the record of the point at `depth` young. If there is none, `known` becomes it."""
        young, old, offset = self._young, self._old, depth % self.block
        block_hash = chain.hashes[depth // self.block - chain.first]
        digest = xxh3_64_intdigest(key.span(depth - offset, depth), block_hash)
        record = young.records.get(digest)
        if record is None:
            record = old.records.get(digest) or known or Record(depth, kind, block_hash)
            offsets = young.offsets.get(block_hash) or old.offsets.get(block_hash, ())
            if offset not in offsets:
                offsets = (offset, *offsets[: _OFFSETS_PER_BLOCK - 1])
            if len(young.records) * _BLOCKS_PER_RECORD >= self.capacity:
                young, self._old = _Generation(), young
                self._young = young
            young.records[digest], young.offsets[block_hash] = record, offsets
        return record

    def _extend(self, chain: Chain, key: Key, depth: int) -> None:
        hashes, data, step = chain.hashes, key.data, self.block * TOKEN_BYTES
        digest = hashes[-1]
        for at in range((chain.first + len(hashes) - 1) * step, depth // self.block * step, step):
            digest = xxh3_64_intdigest(data[at : at + step], digest)
            hashes.append(digest)
