"""Gives SGLang a set amount of memory for its pools, in place of what it would measure."""

import os
from types import SimpleNamespace

from unified_cache.cpu import patching

MEMORY_VARIABLE = "UNIFIED_CACHE_CPU_MEMORY"
_MODULE = "sglang.srt.mem_cache.kv_cache_configurator"


def replacements(memory: int) -> dict[str, object]:
    """They hold if SGLang is also told that it had no memory before it loaded the weights."""
    return {
        f"{_MODULE}.get_available_gpu_memory": lambda *_, **__: memory / (1 << 30),
        f"{_MODULE}.mm_runtime_reservation_gb": lambda **_: 0,
        f"{_MODULE}.gc": SimpleNamespace(collect=lambda: None),  # it is there for the measurement
    }


def install() -> None:
    if memory := os.environ.get(MEMORY_VARIABLE):
        for target, value in replacements(int(memory)).items():
            patching.replace(target, value)
        patching.wrap(
            f"{_MODULE}.KVCacheConfigurator._profile_available_bytes",
            lambda profile: lambda configurator, _: profile(configurator, 0),
        )
