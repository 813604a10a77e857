"""The pools that a server makes of an amount of memory, by its own sizing code."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
from sglang.srt.runtime_context import get_memory, get_parallel
from torch.distributed import ReduceOp

from unified_cache.cpu.platform import fixed_memory
from unified_cache.engine import hooks, patching
from unified_cache.launch.dry_run import launched
from unified_cache.launch.line import RefusedError, assumed_gpu
from unified_cache.releases import installed
from unified_cache.replay.release import release
from unified_cache.sizing.budget import needs_of
from unified_cache.sizing.choice import Choice, chosen
from unified_cache.sizing.rule import ServerPools, Sizes


class _Waiting(BaseException):
    """Stops a stage at an all-reduce. As a BaseException, it passes SGLang's error handlers."""

    def __init__(self, offer: torch.Tensor, op: ReduceOp) -> None:
        self.offer, self.op = offer, op


def server_pools(flags: Sequence[str], cache: str | None, memory: int) -> ServerPools:
    """The pools of a server that has `memory` bytes for them on each GPU. Raises LaunchError."""
    return pools_and_choice(flags, cache, memory)[0]


def pools_and_choice(
    flags: Sequence[str], cache: str | None, memory: int
) -> tuple[ServerPools, Choice | None]:
    """As `server_pools`, with what our sizing chose, if it ran.

    Pipeline stages agree on their sizes by all-reduce, but here they share one process. So each
    stage runs until its first all-reduce whose result is unknown, and stops with its offer. When
    all have offered, the result is recorded, and they run again from the start.

    For example, stage 0 offers 900 tokens to a MIN, and stage 1 offers 800. Stage 0 then runs
    again, is given 800, and goes on to the next all-reduce or to its sizes.
    """
    agreed: list[torch.Tensor] = []
    waiting: list[_Waiting] = []
    while True:
        try:
            with launched(flags, cache, len(waiting)) as configurator:
                stages = configurator.pp_size
                with _exchanges(agreed) if stages > 1 else nullcontext():
                    return size_pools(configurator, memory), chosen()
        except _Waiting as stage:
            waiting.append(stage)
        if len(waiting) == stages:
            offers = torch.stack([stage.offer for stage in waiting])
            agreed.append(offers.amax(0) if waiting[0].op == ReduceOp.MAX else offers.amin(0))
            waiting = []


def reasons_at_any_size(flags: Sequence[str], cache: str | None) -> list[str]:
    """Why the pools cannot be built even of a whole GPU. Raises LaunchError."""
    try:
        server_pools(flags, cache, assumed_gpu.get().gib << 30)
    except RefusedError as refusal:
        return refusal.reasons
    return []


def size_pools(configurator: KVCacheConfigurator, memory: int) -> ServerPools:
    """Run SGLang's sizing, with our hooks, on `memory` bytes. Call it inside `launched`."""
    hooks.install(job for name, job in hooks.of_release(installed()).items() if "sizing" in name)
    with (
        patching.replaced(fixed_memory(memory)),
        get_parallel().override(world_group=SimpleNamespace(cpu_group=None)),
    ):
        try:
            budget = configurator._profile_available_bytes(0)
        except ZeroDivisionError:  # SGLang's error message divides by the free memory, here 0
            raise ValueError(
                "The states leave no memory for KV. Lower --max-mamba-cache-size or"
                " --max-running-requests, or give more memory."
            ) from None
        config = configurator.config_from_budget(budget)
    if get_memory().enable_unified_memory:
        release().check_shared(configurator)
    rows = configurator.resolve_max_num_reqs(config.max_total_num_tokens)
    sizes = Sizes(config.max_total_num_tokens, config.swa_max_total_num_tokens or 0)
    if configurator.mambaish_config is not None:
        sizes = sizes._replace(states=release().state_slots(configurator))
    if get_memory().enable_unified_memory:  # windows have no pool of a fixed size there
        return ServerPools(sizes, rows, rows, is_shared=True)
    return needs_of(configurator).pools(sizes, rows)


@contextmanager
def _exchanges(agreed: list[torch.Tensor]) -> Iterator[None]:
    """Answer each all-reduce from `agreed`, and raise `_Waiting` when that runs out."""
    results = iter(agreed)

    def all_reduce(tensor: torch.Tensor, op: ReduceOp, group: object) -> None:
        if (result := next(results, None)) is None:
            raise _Waiting(tensor, op)
        tensor.copy_(result)

    replacements = {"all_reduce": all_reduce, "is_initialized": lambda: True}
    with patching.replaced({f"torch.distributed.{k}": v for k, v in replacements.items()}):
        yield
