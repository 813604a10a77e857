"""The GPU that a launch line is judged for. Importing this does not import SGLang."""

from contextvars import ContextVar
from typing import NamedTuple


class Gpu(NamedTuple):
    name: str
    capability: tuple[int, int]
    gib: int
    """It settles defaults such as the chunk size, and not the pools' memory."""


GPUS = {
    "a100": Gpu("A100", (8, 0), 80),
    "h100": Gpu("H100", (9, 0), 80),
    "h200": Gpu("H200", (9, 0), 140),
    "b200": Gpu("B200", (10, 0), 179),
}
DEFAULT_GPU = "h100"
assumed_gpu = ContextVar("assumed_gpu", default=GPUS[DEFAULT_GPU])
