"""Lets several ranks run on a CPU, whatever its number of cores."""

from collections.abc import Callable

from sglang.srt.layers.dp_attention import memcpy_cpu

from unified_cache.cpu import patching


def _without_gpu_collectives(create_group: Callable[..., object]) -> Callable[..., object]:
    def create(*args: object, **options: object) -> object:
        return create_group(*args, **options | {"use_custom_allreduce": False})

    return create


def install() -> None:
    # SGLang wants a NUMA node for each rank, or a list of cores. Ours share what there is.
    patching.replace("sglang.srt.distributed.bootstrap._bind_threads_if_cpu", lambda **_: None)
    patching.replace("sglang.srt.distributed.bootstrap._init_cpu_threads_env", lambda **_: None)
    patching.wrap(
        "sglang.srt.distributed.parallel_state.init_model_parallel_group", _without_gpu_collectives
    )
    # DP attention has branches for SGLang's own CPU platform.
    patching.replace("sglang.srt.model_executor.forward_batch_info._is_cpu", True)
    patching.replace("sglang.srt.layers.dp_attention.memcpy_func", memcpy_cpu)
