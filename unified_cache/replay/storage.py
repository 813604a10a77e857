"""The storage tier in process: the cache's own lookups, reads and writes, on a store that answers
at once and keeps only each object's size.
"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace

from unified_cache.core.tree.slots import FULL, STATE
from unified_cache.engine import patching
from unified_cache.metrics.storage import StorageMetrics
from unified_cache.sizing.rule import Sizes
from unified_cache.storage import client, pages, store
from unified_cache.storage.format import Run
from unified_cache.storage.jobs import Job
from unified_cache.storage.workers import Workers

SERVER_ARGS = {
    "hicache_storage_backend": "file",
    "hicache_storage_prefetch_policy": "wait_complete",
    "load_format": "dummy",
}
# For a shape with no model: a window token costs as much as a FULL one, and a state as 3,072.
_USUAL_BYTES = Sizes(1, 1, 3072)


class _InstantWorkers(Workers):
    def _start(self, threads: int) -> None:
        """Each job runs as it is submitted."""

    def submit(self, job: Job, even_if_down: bool = False) -> None:
        job.run()
        job.is_done = True


class _SizesOnly:
    """Stands in for `Objects`, and drops the least recently used object when it is full."""

    def __init__(self, capacity: float, metrics: StorageMetrics) -> None:
        self._room = capacity
        self._metrics = metrics
        self._sizes: OrderedDict[str, int] = OrderedDict()

    def exists(self, name: str) -> bool:
        return name in self._sizes

    def read(self, name: str, size: int) -> bytes | None:
        if name not in self._sizes:
            return None
        self._sizes.move_to_end(name)
        self._metrics.moved("read", size)
        return b""

    def write(self, name: str, size: int, *_: object) -> None:
        if name not in self._sizes:
            self._sizes[name] = size
            self._room -= size
            self._metrics.moved("written", size)
            while self._room < 0:
                self._room += self._sizes.popitem(last=False)[1]


@contextmanager
def modelled(capacity: float, slot_bytes: Sizes | None) -> Iterator[None]:
    rates = slot_bytes or _USUAL_BYTES
    by_pool = {FULL: rates.tokens, STATE: rates.states}

    def size(_: object, runs: Iterable[Run]) -> int:
        return sum(by_pool.get(pool, rates.window_tokens) * (end - at) for pool, at, end in runs)

    with patching.replaced(
        {
            f"{client.__name__}.create_client": lambda _: SimpleNamespace(),
            f"{store.__name__}.Workers": _InstantWorkers,
            f"{store.__name__}.Objects": lambda _, metrics: _SizesOnly(capacity, metrics),
            f"{pages.__name__}.Pages.size": size,
            f"{pages.__name__}.Lease.unpack": lambda *_: None,
        }
    ):
        yield
