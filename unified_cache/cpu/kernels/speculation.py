"""Lets EAGLE run on a CPU, with greedy verification and a top-k of 1, so that drafts are chains.

The kernels have the signatures of SGLang's own. Each fills tensors that it is given.
"""

from importlib import import_module

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from torch import Tensor

from unified_cache.cpu.kernels.transformer import ReferenceAttention
from unified_cache.engine import patching
from unified_cache.engine.objects import Batch, SglangObject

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


def write_rows(
    rows: Tensor, table: Tensor, starts: Tensor, ends: Tensor, slots: Tensor, _: int
) -> None:
    table[_cells(rows, starts, ends)] = slots[: int((ends - starts).sum())].to(table.dtype)


def read_rows(
    rows: Tensor, table: Tensor, starts: Tensor, ends: Tensor, slots: Tensor, _: int
) -> None:
    found = table[_cells(rows, starts, ends)]
    slots[: len(found)] = found


def read_draft_slots(
    rows: Tensor, table: Tensor, lengths: Tensor, slots: Tensor, width: int, topk: int, steps: int
) -> None:
    read_rows(rows, table, lengths, lengths + topk * steps, slots, width)


def _cells(rows: Tensor, starts: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    columns = [torch.arange(*span) for span in zip(starts.tolist(), ends.tolist(), strict=True)]
    return rows.long().repeat_interleave(ends - starts), torch.cat(columns)


def link_drafts(
    _parents: Tensor,
    _chosen: Tensor,
    lengths: Tensor,
    _mask: Tensor,
    positions: Tensor,
    indices: Tensor,
    children: Tensor,
    siblings: Tensor,
    *_: int,
) -> None:
    depths = torch.arange(indices.shape[1])
    positions.copy_((lengths[:, None] + depths).flatten())
    indices.copy_(torch.arange(indices.numel()).view_as(indices))
    children.copy_(torch.where(depths < depths[-1], depths + 1, -1))
    siblings.fill_(-1)


def verify_greedily(
    *,
    predicts: Tensor,
    accept_index: Tensor,
    accept_token_num: Tensor,
    candidates: Tensor,
    retrive_index: Tensor,
    target_predict: Tensor,
    **_: object,
) -> None:
    """Keep the target's tokens up to and including the first that the draft got wrong."""
    accept_token_num.copy_((candidates[:, 1:] == target_predict[:, :-1]).cumprod(1).sum(1))
    kept = torch.arange(candidates.shape[1]) <= accept_token_num[:, None]
    accept_index.copy_(torch.where(kept, retrive_index, -1))
    predicts[retrive_index[kept]] = target_predict[kept].to(predicts.dtype)


def pick_last_accepted(tokens: Tensor, counts: Tensor, last: Tensor, stride: int) -> None:
    last.copy_(tokens.reshape(-1, stride)[torch.arange(len(counts)), counts.long() - 1])


def commit_states(
    states: Tensor, scratch: Tensor, slots: Tensor, steps: Tensor, rows: Tensor | None = None
) -> None:
    """Copy the state after each request's step into its slot. A negative step copies nothing."""
    rows = torch.arange(len(steps)) if rows is None else rows.long()
    slots, steps = slots[: len(steps)].long(), steps.long()
    wanted = (steps >= 0) & (slots >= 0)
    states[:, slots[wanted]] = scratch[:, rows[wanted], steps[wanted]]


# These modules have a branch for SGLang's own CPU platform, and import its kernels only there.
_KERNELS: dict[str, dict[str, object]] = {
    "sglang.kernels.ops.speculative.cache_locs": {
        "assign_draft_cache_locs_contiguous_cpu": read_draft_slots,
        "assign_extend_cache_locs_cpu": read_rows,
    },
    "sglang.kernels.ops.speculative.eagle": {"fill_bonus_tokens_cpu": pick_last_accepted},
    "sglang.kernels.ops.speculative.spec_tree": {
        "sgl_build_tree_kernel_efficient_cpu": link_drafts,
        "sgl_verify_tree_greedy_cpu": verify_greedily,
    },
    "sglang.srt.mem_cache.allocation": {"assign_req_to_token_pool_cpu": write_rows},
    "sglang.srt.speculative.eagle_utils": {},
    "sglang.srt.speculative.eagle_worker_common": {},
}


def install_state_commits() -> None:
    """SGLang's own kernels for this refuse tensors on a CPU."""
    patching.replace(f"{_STATES}._conv_multi_eligible", lambda _: False)
    for kernel in ("fused_mamba_state_scatter_with_mask", "fused_conv_window_scatter_with_mask"):
        patching.replace(f"{_STATES}.{kernel}", commit_states)


def install() -> None:
    for module, kernels in _KERNELS.items():
        patching.replace(f"{module}._is_cpu", True)
        vars(import_module(module)).update(kernels)
    install_state_commits()
    # SGLang needs this copy kernel only to move the accepted tokens of a tree of drafts.
    patching.replace(f"{_KV_POOL}._init_kv_copy_and_warmup", lambda _: None)
    patching.replace(f"{_FACTORY}.create_decode_backend", _decode_backend)
    patching.replace(f"{_FACTORY}.create_draft_extend_backend", lambda _: None)
