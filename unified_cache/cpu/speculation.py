"""Lets EAGLE run on a CPU, with greedy verification and a top-k of 1."""

from importlib import import_module

from sglang.srt.layers.attention.base_attn_backend import AttentionBackend

from unified_cache.cpu import patching
from unified_cache.cpu.kernels import draft_chain
from unified_cache.cpu.kernels.attention import ReferenceAttention
from unified_cache.engine.objects import Batch, SglangObject

# These modules have a branch for SGLang's own CPU platform, and import its kernels only there.
_KERNELS: dict[str, dict[str, object]] = {
    "sglang.kernels.ops.speculative.cache_locs": {
        "assign_draft_cache_locs_contiguous_cpu": draft_chain.read_draft_slots,
        "assign_extend_cache_locs_cpu": draft_chain.read_rows,
    },
    "sglang.kernels.ops.speculative.eagle": {
        "fill_bonus_tokens_cpu": draft_chain.pick_last_accepted
    },
    "sglang.kernels.ops.speculative.spec_tree": {
        "sgl_build_tree_kernel_efficient_cpu": draft_chain.link_drafts,
        "sgl_verify_tree_greedy_cpu": draft_chain.verify_greedily,
    },
    "sglang.srt.mem_cache.allocation": {"assign_req_to_token_pool_cpu": draft_chain.write_rows},
    "sglang.srt.speculative.eagle_utils": {},
    "sglang.srt.speculative.eagle_worker_common": {},
}
_KV_POOL = "sglang.srt.mem_cache.memory_pool.MHATokenToKVPool"
_STATES = "sglang.kernels.ops.mamba.mamba_state_scatter_triton"
_FACTORY = "sglang.srt.speculative.draft_utils.DraftBackendFactory"


class _DraftSteps(AttentionBackend):
    """The attention of a draft's decode steps, which need no metadata but their positions."""

    def __init__(self, factory: SglangObject) -> None:
        runner, steps = factory.draft_model_runner, factory.speculative_num_steps
        self.attn_backends = [ReferenceAttention(runner) for _ in range(steps - 1)]

    def init_forward_metadata(self, batch: Batch) -> None:
        pass


def _decode_backend(factory: SglangObject) -> _DraftSteps | None:
    if factory.topk != 1:
        raise ValueError("CPU mode drafts only chains. Set --speculative-eagle-topk 1.")
    if factory.draft_model_runner.model_config.is_hybrid_swa:
        raise ValueError("CPU mode cannot run a draft with a sliding window. Use another draft.")
    return _DraftSteps(factory) if factory.speculative_num_steps > 1 else None


def install() -> None:
    for module, kernels in _KERNELS.items():
        patching.replace(f"{module}._is_cpu", True)
        vars(import_module(module)).update(kernels)
    patching.replace(f"{_STATES}._conv_multi_eligible", lambda _: False)
    for kernel in ("fused_mamba_state_scatter_with_mask", "fused_conv_window_scatter_with_mask"):
        patching.replace(f"{_STATES}.{kernel}", draft_chain.commit_states)
    # Only a tree's accepted tokens need moving.
    patching.replace(f"{_KV_POOL}._init_kv_copy_and_warmup", lambda _: None)
    patching.replace(f"{_FACTORY}.create_decode_backend", _decode_backend)
    patching.replace(f"{_FACTORY}.create_draft_extend_backend", lambda _: None)
    patching.replace(
        "unified_cache.cpu.platform.PlainCpuPlatform.supports_speculative_algorithm",
        lambda _, algorithm: algorithm == "EAGLE",
    )
