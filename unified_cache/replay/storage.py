"""The storage tier in process: the cache's own lookups, reads and writes, on a store that answers
at once and keeps only each object's size.
"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

from unified_cache.core.tree.slots import FULL, STATE
from unified_cache.engine import patching
from unified_cache.metrics.storage import StorageMetrics
from unified_cache.sizing.rule import Sizes
from unified_cache.storage import client, pages, store
from unified_cache.storage.client import Backend
from unified_cache.storage.format import Run, StoredObject
from unified_cache.storage.jobs import Job
from unified_cache.storage.objects import Objects
from unified_cache.storage.pages import Lease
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


class _SizesOnly(Objects):
    """Drops the least recently used object when it is full."""

    def __init__(self, capacity: float, backend: Backend, metrics: StorageMetrics) -> None:
        super().__init__(backend, metrics)
        self._moved = metrics.moved
        self._room = capacity
        self._sizes: OrderedDict[str, int] = OrderedDict()

    def exist(self, batch: Sequence[StoredObject]) -> list[bool]:
        return [stored.name in self._sizes for stored in batch]

    def read(self, batch: Sequence[StoredObject], lease: Lease) -> int:
        for count, stored in enumerate(batch):
            if stored.name not in self._sizes:
                return count
            self._sizes.move_to_end(stored.name)
            self._moved("read", self._sizes[stored.name])
        return len(batch)

    def write(self, batch: Sequence[StoredObject], lease: Lease, is_doubted: object) -> None:
        for stored in batch:
            if stored.name not in self._sizes:
                self._sizes[stored.name] = size = lease.pages.size(stored.runs)
                self._room -= size
                self._moved("written", size)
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
            f"{store.__name__}.Objects": partial(_SizesOnly, capacity),
            f"{pages.__name__}.Pages.size": size,
        }
    ):
        yield
