"""The kernels of speculative decoding, for drafts that are chains and not trees.

The signatures are those of SGLang's own kernels. Each fills tensors that it is given.
"""

import torch
from torch import Tensor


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
