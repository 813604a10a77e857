"""Counts the work of each call into the cache, with no clock."""

import sys
import tracemalloc
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch.overrides import TorchFunctionMode

import unified_cache

PACKAGE = str(Path(unified_cache.__file__).parent)
HOST_READS = {
    *("item", "tolist", "numpy", "cpu", "nonzero", "unique", "equal"),
    *("__array__", "__bool__", "__int__", "__index__", "__iter__"),
}


@dataclass
class Work:
    lines: Counter = field(default_factory=Counter)
    """Lines of the package that ran, by module name."""
    elements: int = 0
    """Tensor elements that were written or newly made."""
    peak_bytes: int = 0
    """Python memory, which shows copies of tokens."""
    host_reads: list = field(default_factory=list)
    """Torch calls that would wait for a GPU."""


class _Torch(TorchFunctionMode):
    def __init__(self, work):
        super().__init__()
        self.work = work

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **(kwargs or {})), function.__name__
        if name in HOST_READS:
            self.work.host_reads.append(name)
        written = args[-1] if name == "__setitem__" else result
        if isinstance(written, torch.Tensor) and (name == "__setitem__" or not written._is_view()):
            self.work.elements += written.numel()
        return result


class WorkMeter:
    """Pass it to `serving` as `wrap`. `calls` has a `Work` for each call, by method name."""

    def __init__(self):
        self.calls = defaultdict(list)

    def __call__(self, name, method):
        def measured(*args, **kwargs):
            work = Work()
            self.calls[name].append(work)

            def trace(frame, event, _):
                path = frame.f_code.co_filename
                if not path.startswith(PACKAGE):
                    return None
                work.lines[frame.f_globals["__name__"]] += event == "line"
                return trace

            previous = sys.gettrace()
            tracemalloc.start()
            sys.settrace(trace)
            try:
                with _Torch(work):
                    return method(*args, **kwargs)
            finally:
                sys.settrace(previous)
                work.peak_bytes = tracemalloc.get_traced_memory()[1]
                tracemalloc.stop()

        return measured

    def all(self):
        return [work for works in self.calls.values() for work in works]
