"""Agreement between the schedulers that run one model together."""

from collections import deque
from collections.abc import Callable
from time import monotonic

import torch
from sglang.srt.distributed.communication_tags import P2PTag
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from torch import distributed


class Ranks:
    def __init__(
        self,
        params: CacheInitParams,
        lag: int,
        isend: Callable[..., distributed.Work],
        tag: int = P2PTag.HICACHE_PP_SYNC,
    ) -> None:
        """The next pipeline stage may run `lag` rounds behind."""
        self._lag = lag
        self._isend = isend
        self._tag = tag
        attention = _with_peers(params.attn_cp_cache_group, params.attn_tp_cache_group)
        self._groups = attention or _with_peers(params.tp_cache_group)
        self._pipeline = params.pp_cache_group if params.pp_size > 1 else None
        self.is_pipelined = self._pipeline is not None
        self._stage, self._stages = params.pp_rank, params.pp_size
        self._sends: deque[tuple[distributed.Work, torch.Tensor]] = deque()

    def agree(self, counts: list[int]) -> list[int]:
        """The least of each count in the first pipeline stage, which the later stages wait for."""
        if not self._groups and self._pipeline is None:
            return counts
        message = torch.tensor(counts, dtype=torch.int64, device="cpu")
        link = {"group": self._pipeline, "tag": self._tag}
        if self._pipeline is None or self._stage == 0:
            for group in self._groups:
                distributed.all_reduce(message, op=distributed.ReduceOp.MIN, group=group)
        else:
            distributed.recv(message, group_src=self._stage - 1, **link)
        if self._pipeline is not None and self._stage + 1 < self._stages:
            while len(self._sends) >= self._lag:
                self._sends.popleft()[0].wait()
            self._sends.append((self._isend(message, group_dst=self._stage + 1, **link), message))
        return message.tolist()


def mean_of_stages(params: CacheInitParams, sizes: tuple[int, ...]) -> tuple[int, ...]:
    """The mean of each size over the pipeline's stages, which must all call this together."""
    if params.pp_size == 1 or not sizes:
        return sizes
    sums = torch.tensor(sizes, dtype=torch.int64, device="cpu")
    distributed.all_reduce(sums, group=params.pp_cache_group)
    return tuple(total // params.pp_size for total in sums.tolist())


def _with_peers(*groups: distributed.ProcessGroup | None) -> list[distributed.ProcessGroup]:
    return [g for g in groups if g is not None and distributed.get_world_size(group=g) > 1]


_CLOCK_TAG = int.from_bytes(b"UcTm")
# A pipeline stage reads the clock once for each request of a batch before the next stage does.
_CLOCK_LAG = 1 << 14


class SharedClock:
    """The time by which a hint's lifetime ends: milliseconds, at the pace of the slowest rank."""

    def __init__(self, params: CacheInitParams, isend: Callable[..., distributed.Work]) -> None:
        self._ranks = Ranks(params, _CLOCK_LAG, isend, _CLOCK_TAG)
        self._start = monotonic()

    def local(self) -> int:
        """This rank's reading, which must decide nothing before it has been through `agree`."""
        return int(1000 * (monotonic() - self._start))

    def agree(self, earlier: list[int]) -> tuple[int, list[int]]:
        """The time now, and that of some earlier readings. All ranks must call it together."""
        now, *agreed = self._ranks.agree([self.local(), *earlier])
        return now, agreed
