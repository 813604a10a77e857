"""Under --enable-dynamic-chunking, only the first pipeline stage admits SGLang's trial prefills.

They leave no slot behind, but the policy has counted them, and would evict unlike the other stages.
"""

from typing import Protocol

from sglang.srt.mem_cache.base_prefix_cache import BasePrefixCache
from sglang.srt.plugins.hook_registry import HookType

from unified_cache.adapter.required_hooks import require_hook

_SIZER = "sglang.srt.managers.scheduler_components.dynamic_chunk_sizer.DynamicChunkSizer"


class _Sizer(Protocol):
    tree_cache: BasePrefixCache


def forget_trial_prefills() -> None:
    risk = "pipeline stages would evict differently. Remove --enable-dynamic-chunking"
    require_hook(f"{_SIZER}.profile_and_fit", _reset, HookType.AFTER, risk)


def _reset(_: bool, sizer: _Sizer) -> None:
    sizer.tree_cache.reset()
