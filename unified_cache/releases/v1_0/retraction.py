"""Where SGLang 1.0 keeps the steps in flight, for `engine/retraction.py`."""

from collections.abc import Callable

from unified_cache.engine import retraction
from unified_cache.engine.objects import Batch, SglangObject


def update_running_batch(
    update: Callable[..., object], scheduler: SglangObject, batch: Batch
) -> object:
    def pop_step() -> tuple[Batch, SglangObject]:
        step = scheduler.inflight_steps.popleft()
        return step.batch, step.result

    return retraction.update_running_batch(
        lambda: scheduler.inflight_steps, pop_step, update, scheduler, batch
    )
