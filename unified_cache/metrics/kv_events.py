"""Publishes a tree's changes as SGLang's KV events."""

from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from sglang.srt.disaggregation.kv_events import StorageMedium
from sglang.srt.mem_cache.events import KVCacheEventRecorder
from sglang.srt.mem_cache.radix_cache import RadixKey

from unified_cache.core.tree.key import Namespace
from unified_cache.core.tree.node import Node
from unified_cache.core.tree.tree import Tree, TreeObserver


@dataclass
class _Blocks:
    """A node as SGLang's recorder wants it. The recorder fills in the hashes, one a page."""

    key: RadixKey | None = None
    parent: "_Blocks | None" = None
    hash_value: list[str] | None = None
    event_hash_value: list[str] | None = None


class Events(TreeObserver):
    def __init__(
        self,
        tree: Tree,
        recorder: KVCacheEventRecorder,
        medium: StorageMedium,
        radix_key: Callable[["array[int]", Namespace], RadixKey],
        bigram: bool,
    ) -> None:
        self._session_id: str | None = None
        self._page = tree.page
        self._recorder = recorder
        self._medium = medium
        self._radix_key = radix_key
        self._bigram = bigram
        self._hashes: dict[Node, list[list[str] | None]] = {}
        tree.observers.append(self)

    @contextmanager
    def in_session(self, session_id: str | None) -> Iterator[None]:
        """Whose blocks are being stored."""
        self._session_id = session_id
        yield
        self._session_id = None

    def appended(self, leaf: Node) -> None:
        blocks = self._blocks(leaf)
        self._recorder.record_store(blocks, self._medium, session_id=self._session_id)
        self._hashes[leaf] = [blocks.hash_value, blocks.event_hash_value]

    def removing(self, leaf: Node) -> None:
        self._recorder.record_remove(self._blocks(leaf), self._medium)
        del self._hashes[leaf]

    def split(self, upper: Node, lower: Node) -> None:
        pages, both = (upper.end - upper.start) // self._page, self._hashes[lower]
        self._hashes[upper] = [hashes and hashes[:pages] for hashes in both]
        self._hashes[lower] = [hashes and hashes[pages:] for hashes in both]

    def merging(self, upper: Node, lower: Node) -> None:
        pairs = zip(self._hashes.pop(upper), self._hashes[lower], strict=True)
        self._hashes[lower] = [head and tail and head + tail for head, tail in pairs]

    def _blocks(self, node: Node) -> _Blocks:
        parent, tokens = node.parent, array("q")
        if self._bigram:  # our key for a position is the second of its two tokens
            last = memoryview(parent.tokens).cast("q")[-1] if parent.end else node.namespace[-1]
            tokens.append(int(last or 0))
        tokens.frombytes(node.tokens)
        key, above = self._radix_key(tokens, node.namespace), _Blocks()
        if parent.end:
            # Of the parent's key, the recorder asks only the namespace and that it has a length.
            above = _Blocks(key, above, *self._hashes[parent])
        return _Blocks(key, above, *self._hashes.get(node, (None, None)))
