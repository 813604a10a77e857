"""Streams and events that do all work at once, but keep track of what a GPU would have ordered.

Each stream has a vector clock: how much of every stream's work is sure to come before its next
operation. A wait merges clocks. For each cell of the pools, each stream's last read and write are
kept, so an operation can tell whether another stream's is still unordered with it.
"""

import threading
from bisect import bisect_right
from collections import Counter
from itertools import count

import numpy as np
import torch

from support.cuda import findings

_CELL_BYTES = 8
"""One entry of a page table, whose neighbours may belong to other slots."""
_POLLS_UNTIL_DONE = 3
"""An event says no this often first, as a copy that takes a while would."""

_numbers = count()
_known_to_the_host = Counter()
_thread = threading.local()
_all = []


class Stream:
    device = torch.device("cuda", 0)

    def __init__(self, *_, **__):
        self.cuda_stream = self.stream_id = next(_numbers)
        self.copies = False
        """Whether a copy kernel has run on it."""
        self._clock, self._entered = Counter(), []
        _all.append(self)

    def now(self):
        """Work that the host has seen end comes before all that it queues afterwards."""
        self._clock |= _known_to_the_host
        return self._clock

    def wait_event(self, event):
        self._clock |= event.clock

    def wait_stream(self, other):
        self._clock |= other.now()

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self):
        _known_to_the_host.__ior__(self._clock)

    def query(self):
        self.synchronize()
        return True

    def __enter__(self):
        self._entered.append(current())
        set_stream(self)
        return self

    def __exit__(self, *_):
        set_stream(self._entered.pop())


class Event:
    def __init__(self, *_, **__):
        self.clock, self._polls_left = Counter(), 0

    def record(self, stream=None):
        self.clock, self._polls_left = (stream or current()).now().copy(), _POLLS_UNTIL_DONE

    def wait(self, stream=None):
        (stream or current()).wait_event(self)

    def synchronize(self):
        _known_to_the_host.__ior__(self.clock)
        self._polls_left = 0

    def query(self):
        if self._polls_left and not self.clock <= _known_to_the_host:
            self._polls_left -= 1
            return False
        self.synchronize()
        return True

    def elapsed_time(self, _):
        return 1.0


DEFAULT = Stream()


def current(*_, **__):
    return getattr(_thread, "stream", DEFAULT)


def set_stream(stream):
    _thread.stream = stream


class StreamContext:
    def __init__(self, stream):
        self.stream, self._before = stream, []

    def __enter__(self):
        self._before.append(current())
        set_stream(self.stream or current())

    def __exit__(self, *_):
        set_stream(self._before.pop())


def synchronize(*_, **__):
    for stream in _all:
        stream.synchronize()


class _Buffer:
    def __init__(self, storage):
        self.storage, self.start = storage, storage.data_ptr()
        self.end = self.start + storage.nbytes()
        self._times = {}
        """For each stream and kind of access, the time of the last one to each cell."""

    def touch(self, addresses, writes, operation):
        stream, cells = current(), (addresses.ravel() - self.start) // _CELL_BYTES
        clock = stream.now()
        clock[stream] += 1
        for (other, wrote), times in self._times.items():
            may_race = (writes or wrote) and (stream.copies or other.copies)
            if may_race and times[cells].max(initial=0) > clock[other]:
                before = (
                    "a copy's" if other.copies else "a kernel's",
                    "write" if wrote else "read",
                )
                what = f"{operation} {'writes' if writes else 'reads'}"
                findings.add(findings.RACE, what, f"with no wait for {' '.join(before)}")
        if (stream, writes) not in self._times:
            size = (self.end - self.start) // _CELL_BYTES + 1
            self._times[stream, writes] = np.zeros(size, np.int64)
        self._times[stream, writes][cells] = clock[stream]


_watched = []


def watch(storages):
    """Look for races on these, whose memory then never goes to another tensor."""
    by_address = {storage.data_ptr(): storage for storage in storages if storage.nbytes()}
    _watched[:] = [_Buffer(by_address[address]) for address in sorted(by_address)]


def _buffer_at(address):
    at = bisect_right(_watched, address, key=lambda buffer: buffer.start)
    return _watched[at - 1] if at and address < _watched[at - 1].end else None


def touch(addresses, writes, operation):
    """The addresses all lie in one storage."""
    if _watched and addresses.size and (buffer := _buffer_at(int(addresses.flat[0]))):
        buffer.touch(addresses.astype(np.int64), writes, operation)


def touch_range(start, size, writes, operation):
    if _watched:
        touch(np.arange(start, start + size, _CELL_BYTES), writes, operation)


def touch_tensor(tensor, index, writes):
    if _watched and (buffer := _buffer_at(tensor.data_ptr())):
        addresses = torch.arange(buffer.start, buffer.end, tensor.element_size(), device="cpu")
        view = addresses.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        buffer.touch(view[index].numpy(), writes, "a torch call")
