"""Which of the host's points are worth their bytes in the store."""

from collections import OrderedDict
from collections.abc import Callable

from unified_cache.adapter.storage.catalog import Catalog
from unified_cache.core.attempt import Attempt
from unified_cache.core.node import Node, previous_point
from unified_cache.core.record import Kind
from unified_cache.core.usage import Usage

# Few prompts part near any one chunk's end, so those may add only this much to the KV's bytes.
_KV_PER_CHUNK_END_BYTE = 16
# A store may lose a fork that is in daily use here, and nothing else would write it again.
_RENEW_AFTER_TICKS = 1024
_MOST_POINTS = 4096


class Selection:
    """A point that is passed over is written after all when a request has a use for it."""

    def __init__(self, catalog: Catalog, usage: Usage, write: Callable[[Node], None]) -> None:
        self._catalog = catalog
        self._usage = usage
        self._write = write
        self._due: OrderedDict[Node, int] = OrderedDict()
        """From when on a use of the point has it written."""

    def saved(self, point: Node, attempt: Attempt | None) -> None:
        if self._is_worth_it(point, attempt):
            self._take(point)
        else:
            self._remember(point, 0)

    def used(self, point: Node) -> None:
        due = self._due.get(point)
        if due is not None and due <= self._usage.clock:
            self._take(point)

    def _is_worth_it(self, point: Node, attempt: Attempt | None) -> bool:
        if attempt is None or self._catalog.layout.resumes_anywhere:
            return True
        if point.kind == Kind.CHUNK_END:
            spacing = self._catalog.snapshot_tokens * _KV_PER_CHUNK_END_BYTE + 1
            return point.end // spacing > previous_point(point).end // spacing
        if point.kind != Kind.PROMPT_END:
            return True
        if point.state is not None and 0 < attempt.kept_margin < point.end:
            return False  # it is one step past the margin's state
        # A client that has sent one output back will resume from the end of the next one too.
        return not attempt.resumes_output

    def _take(self, point: Node) -> None:
        self._due.pop(point, None)
        if point.kind == Kind.FORK:
            self._remember(point, self._usage.clock + _RENEW_AFTER_TICKS)
        self._write(point)

    def _remember(self, point: Node, due: int) -> None:
        self._due[point] = due
        if len(self._due) > _MOST_POINTS:
            self._due.popitem(last=False)
