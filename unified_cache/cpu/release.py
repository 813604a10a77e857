"""What CPU mode needs from SGLang that differs between releases.

`v0_5.py` and `v1_0.py` each subclass `Release`. A new release needs a file only if it changes
something here, and then subclasses the release before it. So that a later release can still
import an earlier one's file, those files import from SGLang only inside their methods.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from types import MappingProxyType

from torch import Tensor

from unified_cache.engine.objects import AttentionBackend, Batch, Layer, SglangObject
from unified_cache.releases import for_release


class Release(ABC):
    id_space_module: str
    """The module that defines `IdSpaceKind`."""
    shared_allocator_module: str
    """The module that launches the kernels of the shared pools' allocator."""
    transfer_stand_ins: Mapping[str, object] = MappingProxyType({})
    """Replacements, by dotted name, that let a prefill server send KV without CUDA."""

    def id_space(self, in_window: bool) -> SglangObject:
        """SGLang's name for the slots of the SWA pool, or of the FULL pool."""
        kinds = import_module(self.id_space_module).IdSpaceKind
        return kinds.SLIDING_WINDOW if in_window else kinds.FULL

    @abstractmethod
    def state_layer(self, backend: AttentionBackend, layer_id: int) -> SglangObject:
        """The buffers of one recurrent layer."""

    @abstractmethod
    def locate(self, backend: AttentionBackend, slots: Tensor, in_window: bool) -> Tensor:
        """Map the slots in a request's row to their present places in the SWA or FULL pool."""

    @abstractmethod
    def store_kv(
        self, backend: AttentionBackend, layer: Layer, batch: Batch, keys: Tensor, values: Tensor
    ) -> None:
        """Write a batch's KV to the slots that SGLang has planned for it."""


@cache
def release() -> Release:
    """The `Release` for the installed SGLang."""
    return for_release("unified_cache.cpu.{}").RELEASE
