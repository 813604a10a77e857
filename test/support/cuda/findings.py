"""What the stand-in device has caught the cache doing."""

import os
import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import unified_cache

DEVICE_MIX_UP = "device mix-up"
"""torch would raise an error on a GPU."""
HOST_SYNC = "host sync"
"""The scheduler would wait for all that is queued on the stream."""
BLOCKING_UPLOAD = "blocking upload"
RACE = "race"
"""A copy and another stream use the same bytes, and no wait puts one before the other."""
REPORT_VARIABLE = "STAND_IN_CUDA_REPORT"
"""A file to which a server's processes add a line for each new finding."""
SGLANGS_OWN_WAITS = {
    "PureSWATokenToKVPoolAllocator.free": "it masks the slots on the device, at every free",
    "MultiEndedAllocator._flush": "shared memory reads its page table in order to move pages",
    "FloatMultiEndedAllocator.make_room": "the same, for the pool in the middle",
    "FloatMultiEndedAllocator._absorb_span_boundary_holes": "the same",
    "_settled_for_recovery": "the same, on 1.0.1",
    "Band._known_free_pages_host": "shared memory reads its holes in order to fill them",
    "Band._pending_host_snapshot": "the same, for the holes that a forward pass may still use",
    "MambaPoolHost._copy_tensor_all_layers_lf_pf": "it uploads a pointer for shared memory",
}
"""Functions of SGLang's pools that wait for the device, whichever cache calls them."""

_PACKAGE = Path(unified_cache.__file__).parent
_OURS = tuple(
    f"{_PACKAGE / layer}{os.sep}"
    for layer in ("core", "engine", "sizing", "metrics", "host", "storage", "cache", "releases")
)
_DEMO = f"{_PACKAGE / 'shrunk'}{os.sep}", f"{_PACKAGE / 'cpu'}{os.sep}"
"""Their code may be slow, but must not fail on a GPU."""
_TESTS = str(Path(__file__).parents[1])
_STAND_IN = str(Path(__file__).parent)

_ignoring = []
found = Counter()
"""By kind, call and place."""
launches = Counter()
"""Of each Triton kernel and copy kernel."""


@contextmanager
def ignored():
    """For start-up, which may wait for the device as often as it likes."""
    _ignoring.append(True)
    try:
        yield
    finally:
        _ignoring.pop()


def note(kind, call):
    """It counts if our code made the call, or had SGLang make it."""
    frame = None if _ignoring and kind != DEVICE_MIX_UP else sys._getframe(1)
    within = ""
    while frame:
        path = frame.f_code.co_filename
        if kind != DEVICE_MIX_UP and frame.f_code.co_qualname in SGLANGS_OWN_WAITS:
            return
        if not within and f"{os.sep}sglang{os.sep}" in path:
            within = f" in {frame.f_code.co_qualname}"
        if path.startswith(_OURS) or (kind == DEVICE_MIX_UP and path.startswith(_DEMO)):
            add(kind, call + within, f"{Path(path).relative_to(_PACKAGE)}:{frame.f_code.co_name}")
            return
        if path.startswith(_TESTS) and not path.startswith(_STAND_IN):
            return
        frame = frame.f_back


def add(*finding):
    found[finding] += 1
    if found[finding] == 1:
        _report(finding)


def launched(kernel):
    launches[kernel] += 1
    if launches[kernel] == 1:
        _report(("launch", kernel, ""))


def take_launches():
    taken = launches.copy()
    launches.clear()
    return taken


def _report(words):
    if path := os.environ.get(REPORT_VARIABLE):
        with open(path, "a") as report:
            print(*words, sep="\t", file=report)


def read_report(path):
    """The findings in a server's report, and the kernels that it has launched."""
    lines = [tuple(line.split("\t")) for line in Path(path).read_text().splitlines()]
    return (
        [line for line in lines if line[0] != "launch"],
        {kernel for kind, kernel, _ in lines if kind == "launch"},
    )
