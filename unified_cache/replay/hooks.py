"""Ways to watch a scheduler at work."""

from collections.abc import Callable

from torch import Tensor

from unified_cache.engine.objects import Batch, TreeCache
from unified_cache.replay.request import Request

Wrapper = Callable[[str, Callable[..., object]], Callable[..., object]]
"""Given the name of a method of the cache and the method, returns what to call in its place."""


class Model:
    """Called where a model would run, with the slots already allocated. This one does nothing."""

    def prefill(self, batch: Batch, requests: list[Request]) -> None:
        """`batch` is SGLang's, ready for its forward pass. `requests` are in the same order."""

    def decode(self, request: Request, start: int, end: int) -> None:
        """Compute the positions from `start` to `end`."""

    def track(self, request: Request, slot: Tensor, length: int) -> None:
        """Put the state after `length` tokens, which `decode` has just passed, in a slot."""


def intercept(cache: TreeCache, wrap: Wrapper) -> TreeCache:
    """A stand-in for the cache whose methods are wrapped. The cache's calls to itself are not."""

    class Intercepted:
        __class__ = type(cache)  # SGLang asks isinstance()

        def __getattr__(self, name: str) -> object:
            value = getattr(cache, name)
            if callable(value) and not name.startswith("supports_"):
                value = self.__dict__[name] = wrap(name, value)
            return value

        def __setattr__(self, name: str, value: object) -> None:
            setattr(cache, name, value)

    return Intercepted()
