"""How much memory a cache written in Python holds on to."""

import gc
import sys
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from msgspec import Struct, structs
from torch import Tensor

from unified_cache.replay.engine import Engine


class Footprint(NamedTuple):
    host: int
    """Bytes of Python objects. Torch's own header for each tensor is not seen."""
    tensors: int
    """Bytes behind tensors, which a server keeps on the device."""


def footprint(engine: Engine) -> Footprint:
    """Everything that can be reached from the cache, short of code, the allocator and the rows."""
    seen = {id(engine.allocator), id(engine.rows)}
    storages: dict[int, int] = {}
    host = 0
    stack: list[Any] = [engine.cache]
    while stack:
        item = stack.pop()
        if id(item) in seen or isinstance(item, type | ModuleType):
            continue
        seen.add(id(item))
        host += sys.getsizeof(item)
        if isinstance(item, Tensor):
            storage = item.untyped_storage()
            storages[storage.data_ptr()] = storage.nbytes()
        elif isinstance(item, FunctionType):
            stack += item.__closure__ or ()
        elif isinstance(item, Struct):  # the collector may not know it
            stack += structs.astuple(item)
        else:
            stack += gc.get_referents(item)
    storages.pop(engine.rows.req_to_token.untyped_storage().data_ptr(), None)
    return Footprint(host, sum(storages.values()))
