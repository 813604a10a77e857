"""What the cache has seen, whether or not it still holds it.

It keeps hashes only, and they only steer eviction: tokens decide a hit.
"""

from xxhash import xxh3_64_intdigest

from unified_cache.core.key import TOKEN_BYTES, Key
from unified_cache.core.node import Kind

_LARGEST_BLOCK = 256
_SMALLEST_BLOCK = 16
# How many times the FULL pool's contents each of the two generations covers.
_POOLS_A_GENERATION = 4
_FEWEST_BLOCKS, _MOST_BLOCKS = 1 << 14, 1 << 18
_BLOCKS_A_RECORD = 8
_OFFSETS_A_BLOCK = 8


class Record:
    """The past of one resume point. It belongs to the content, so it outlives the slots."""

    __slots__ = ("depth", "kind", "lost_to", "reuses")

    def __init__(self, depth: int, kind: Kind) -> None:
        self.depth = depth
        self.kind = kind
        self.reuses = 0
        # The pool that was short when the point was last evicted.
        self.lost_to: int | None = None


class _Generation:
    def __init__(self) -> None:
        self.blocks: set[int] = set()
        self.records: dict[int, Record] = {}
        # A block's hash -> how far past that block's end the records lie, newest first.
        self.offsets: dict[int, tuple[int, ...]] = {}


class History:
    """Two generations: what is not seen again while the young one fills up is forgotten.

    A prefix is a *chain*: the hash of its namespace, then the hash so far after each block.
    """

    def __init__(self, page: int, pool_tokens: int) -> None:
        horizon = _POOLS_A_GENERATION * pool_tokens
        block = min(max(horizon // _FEWEST_BLOCKS, _SMALLEST_BLOCK), _LARGEST_BLOCK)
        self.block = max(block // page, 1) * page
        self.capacity = min(max(horizon // self.block, _FEWEST_BLOCKS), _MOST_BLOCKS)
        """Blocks in one generation."""
        self._young, self._old = _Generation(), _Generation()

    def __len__(self) -> int:
        return sum(len(g.blocks) + len(g.records) for g in (self._young, self._old))

    def chain(self, key: Key) -> list[int]:
        chain = [xxh3_64_intdigest(ascii(key.namespace).encode())]
        self.extend(chain, key, key.length)
        return chain

    def extend(self, chain: list[int], key: Key, depth: int) -> None:
        """Hash the whole blocks up to `depth` that the chain lacks."""
        data, step, digest = key.data, self.block * TOKEN_BYTES, chain[-1]
        for at in range((len(chain) - 1) * step, depth // self.block * step, step):
            digest = xxh3_64_intdigest(data[at : at + step], digest)
            chain.append(digest)

    def note(self, blocks: list[int]) -> None:
        young = self._young
        if (
            len(young.blocks) >= self.capacity
            or len(young.records) * _BLOCKS_A_RECORD >= self.capacity
        ):
            self._young, self._old = _Generation(), young
        self._young.blocks.update(blocks)

    def seen_blocks(self, chain: list[int]) -> int:
        """How many leading blocks of the chain an earlier request had too."""
        young, old = self._young.blocks, self._old.blocks
        seen, unsure = 0, len(chain) - 1
        while seen < unsure:
            middle = (seen + unsure + 1) // 2
            if chain[middle] in young or chain[middle] in old:
                seen = middle
            else:
                unsure = middle - 1
        return seen

    def deepest_record(self, chain: list[int], key: Key, low: int, high: int) -> Record | None:
        """The deepest remembered point that the key passes, in the blocks from `low` to `high`."""
        young, old = self._young, self._old
        for block in range(high, low - 1, -1):
            offsets = young.offsets.get(chain[block]) or old.offsets.get(chain[block])
            for offset in sorted(offsets, reverse=True) if offsets else ():
                depth = block * self.block + offset
                if depth <= key.length:
                    digest = self._digest(chain, key, depth)
                    if record := young.records.get(digest) or old.records.get(digest):
                        return record
        return None

    def record(self, chain: list[int], key: Key, depth: int, kind: Kind) -> Record:
        """Find or start the record of the point at `depth`, and keep it young."""
        young, old = self._young, self._old
        digest = self._digest(chain, key, depth)
        record = young.records.get(digest)
        if record is None:
            record = young.records[digest] = old.records.get(digest) or Record(depth, kind)
            block, offset = chain[depth // self.block], depth % self.block
            offsets = young.offsets.get(block) or old.offsets.get(block, ())
            if offset not in offsets:
                offsets = (offset, *offsets[: _OFFSETS_A_BLOCK - 1])
            young.offsets[block] = offsets
        return record

    def _digest(self, chain: list[int], key: Key, depth: int) -> int:
        blocks = depth // self.block
        return xxh3_64_intdigest(key.span(blocks * self.block, depth), chain[blocks])
