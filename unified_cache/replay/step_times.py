"""How long a batch takes on a simulated clock. Importing this does not import SGLang."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from importlib.util import find_spec
from textwrap import shorten
from typing import Protocol

import numpy as np

from unified_cache.engine.objects import SglangObject

_PACKAGE = "aiconfigurator_core"
_ENGINES = {"sglang": "SGLang", "vllm": "vLLM", "trtllm": "TensorRT-LLM"}
"""Whose kernel times to use, the best first."""
GIVE_RATES = "give --prefill-rate and --decode-ms"


class StepTimes(Protocol):
    """Times are in seconds."""

    @property
    def source(self) -> str:
        """Ends the sentence "Step times come from ..."."""

    def prefill(self, spans: Sequence[tuple[int, int]]) -> float:
        """A batch, in which each request computes the positions from one to the other."""

    def decode(self, lengths: Sequence[int]) -> float:
        """One step of requests that are so long."""


class NoStepTimesError(ValueError):
    """The message ends with what to do about it."""


@dataclass(frozen=True)
class Rates:
    """What an operator has measured. The length of a context costs nothing here."""

    prefill_tokens_per_second: float
    decode_milliseconds: Mapping[int, float]
    """By batch size. Between two sizes the time is interpolated, and past them extrapolated."""

    source = "the rates that you gave"

    def prefill(self, spans: Sequence[tuple[int, int]]) -> float:
        return sum(end - start for start, end in spans) / self.prefill_tokens_per_second

    def decode(self, lengths: Sequence[int]) -> float:
        sizes, times = zip(*sorted(self.decode_milliseconds.items()), strict=True)
        slope = (times[-1] - times[-2]) / (sizes[-1] - sizes[-2]) if sizes[1:] else 0
        beyond = max(len(lengths) - sizes[-1], 0) * max(slope, 0)
        return (float(np.interp(len(lengths), sizes, times)) + beyond) / 1000


def parse_decode_times(text: str) -> dict[int, float]:
    """Of "1=5,64=22", or of "5" for every batch size."""
    pairs = [each.split("=") if "=" in each else ["1", each] for each in text.split(",")]
    try:
        times = {int(size): float(milliseconds) for size, milliseconds in pairs}
        if len(times) == len(pairs) and all(n > 0 < ms < math.inf for n, ms in times.items()):
            return times
    except ValueError:
        pass
    raise ValueError("give milliseconds for each batch size once, such as 1=5,64=22.")


@dataclass(frozen=True, kw_only=True)
class Deployment:
    """What the time of a step depends on."""

    model_path: str
    gpu: str
    tensor_ranks: int
    expert_ranks: int
    has_fp8_kv: bool


@dataclass(frozen=True)
class KernelTimes:
    """Sums of kernel times that NVIDIA has measured on GPUs. They leave out the scheduler's own."""

    deployment: Deployment
    engine: str

    def __reduce__(self) -> tuple[type, tuple[Deployment, str]]:
        """The compiled model cannot go to another process."""
        return KernelTimes, (self.deployment, self.engine)

    @property
    def source(self) -> str:
        gpus = f"{self.deployment.tensor_ranks} x {self.deployment.gpu}"
        package = f"aiconfigurator-core {version(_PACKAGE)}"
        return f"{package}, with {_ENGINES[self.engine]}'s kernels on {gpus}"

    @cached_property
    def _model(self) -> SglangObject:
        from aiconfigurator_core.sdk.engine import EngineHandle

        deployment = self.deployment
        return EngineHandle.compile(
            deployment.model_path,
            f"{deployment.gpu.lower()}_sxm",
            self.engine,
            tp_size=deployment.tensor_ranks,
            moe_tp_size=deployment.tensor_ranks // deployment.expert_ranks,
            moe_ep_size=deployment.expert_ranks,
            kvcache_quant_mode="fp8" if deployment.has_fp8_kv else "bfloat16",
        )

    def prefill(self, spans: Sequence[tuple[int, int]]) -> float:
        """The package knows only batches of equal requests. So this takes one with as many new
        tokens, and adds what each request's cached prefix costs it alone.
        """
        predict, new = self._model.predict_prefill_latency, sum(end - start for start, end in spans)
        milliseconds = predict(len(spans), max(new // len(spans), 1))
        for start, end in spans:
            if 0 < start < end:
                milliseconds += max(predict(1, end, start) - predict(1, end - start), 0)
        return milliseconds / 1000

    def decode(self, lengths: Sequence[int]) -> float:
        return self._model.predict_decode_latency(len(lengths), sum(lengths) // len(lengths)) / 1000


def kernel_times(deployment: Deployment) -> KernelTimes:
    """Raises NoStepTimesError."""
    if find_spec(_PACKAGE) is None:
        raise NoStepTimesError(
            f"simulated time needs step times. Install the extra `timing`, or {GIVE_RATES}."
        )
    logging.getLogger(_PACKAGE).setLevel(logging.ERROR)  # it warns of tables that no step uses
    causes = []
    for engine in _ENGINES:
        times = KernelTimes(deployment, engine)
        try:
            times.prefill([(1024, 2048)])
            times.decode([1024])
        except Exception as error:  # its models and its tables each refuse in their own way
            causes.append(" ".join(str(error).split()).rstrip(".") or type(error).__name__)
        else:
            return times
    cause = shorten(causes[0].partition(". ")[0], 120, placeholder=" ...")
    raise NoStepTimesError(
        f'aiconfigurator-core has no times for this model and GPU ("{cause}").'
        f" Measure your server, and {GIVE_RATES}."
    )
