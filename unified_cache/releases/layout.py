"""The pools that a replay asks a release for."""

from collections.abc import Mapping
from dataclasses import dataclass

from unified_cache.engine.objects import SglangObject


@dataclass(frozen=True, kw_only=True)
class Layout:
    page: int
    tokens: int
    window_tokens: int
    states: int
    max_running: int
    row_width: int
    head_dim: int
    window_head_dim: int
    layer_count: int
    full_layer: int
    windows: Mapping[int, int]
    """The window length of each sliding-window layer."""
    state: SglangObject | None
    """The `Mamba2CacheParams`, if there are recurrent layers."""
    state_interval: int
    tracks_states: bool
    lazy_tracking: bool
    shared: bool

    @property
    def first_window(self) -> int | None:
        return next(iter(self.windows.values()), None)
