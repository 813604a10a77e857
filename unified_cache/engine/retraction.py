"""Makes a decode server's retraction exact for a model with recurrent states.

SGLang copies a retracted request's state to the host, and later feeds it the request's last output
token. So the slot must hold the state just before that token. Twice it does not:

- Overlap scheduling has launched the step that reads the token. SGLang drops that step's result,
  but a state cannot be cut short as KV can, so the resumed request would read the token twice.
  The hooks here have that result processed first.
- ReplaySSM keeps the newest steps of a 32-bit GDN state in a ring, which no backup copies. That
  launch is refused: SGLang's other way back, a new prefill, loses a request's LoRA and images.

The request's wrong KV and states would then be cached, and spoil each later prompt that hits them.
"""

from collections.abc import Callable, Sized
from contextlib import suppress
from contextvars import ContextVar
from typing import Protocol

from sglang.srt.configs.hybrid_arch import hybrid_gdn_config
from sglang.srt.configs.mamba_utils import mamba2_state_dtype
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.runtime_context import get_disagg, get_exec, get_schedule
from torch import float32

_step_in_flight = ContextVar("step_in_flight", default=False)


class Scheduler(Protocol):
    is_hybrid_ssm: bool
    last_batch: object

    def process_batch_result(self, batch: object, result: object, /) -> None: ...


class _StepInFlightError(Exception):
    """SGLang was about to retract under a step whose result it has not processed."""


def update_running_batch(
    steps_in_flight: Callable[[], Sized],
    pop_step: Callable[[], tuple[object, object]],
    update: Callable[[Scheduler, object], object],
    scheduler: Scheduler,
    batch: object,
) -> object:
    """If SGLang would retract, finish the step in flight and let it decide again.

    It has changed nothing by then, and a request that the step finishes may leave room enough.
    `pop_step` takes the oldest step in flight, and gives its batch and its result.
    """
    may_be_ahead = scheduler.is_hybrid_ssm and not get_schedule().disable_overlap_schedule
    mark = _step_in_flight.set(may_be_ahead and len(steps_in_flight()) > 0)
    try:
        with suppress(_StepInFlightError):
            return update(scheduler, batch)
    finally:
        _step_in_flight.reset(mark)
    scheduler.process_batch_result(*pop_step())
    scheduler.last_batch = None  # tells the event loop that no result is left to process
    return update(scheduler, batch)


def retract(pick_victims: Callable[..., object], *args: object, **options: object) -> object:
    if _step_in_flight.get():
        raise _StepInFlightError
    return pick_victims(*args, **options)


def backs_up_to_host() -> bool:
    """Whether a decode server parks its retracted requests in SGLang's host pools."""
    return bool(get_disagg().disaggregation_decode_retraction_backup == "host_pool")


def reasons_against_retraction(model: ModelConfig) -> list[str]:
    """Any other ReplaySSM that SGLang allows on a decode server updates the slot at each step."""
    roles = get_disagg()
    keeps_backups = roles.disaggregation_decode_retraction_backup != "none"
    has_ring = get_exec().mamba.enable_linear_replayssm_spec
    if not (roles.disaggregation_mode == "decode" and keeps_backups and has_ring):
        return []
    config = hybrid_gdn_config(model)
    if config is None or mamba2_state_dtype(config).temporal is not float32:
        return []
    return [
        "--enable-linear-replayssm-spec cannot be used on a decode server with 32-bit GDN states:"
        " a retracted request would lose its newest steps, and go on with wrong tokens. Remove it,"
        " or add --mamba-ssm-dtype bfloat16 or --disaggregation-decode-retraction-backup none."
    ]
