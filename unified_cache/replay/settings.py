"""What to build. Importing this does not import SGLang."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from unified_cache.plugin import BACKEND

SHAPES = ("full", "swa", "mamba", "swa+mamba")
STRATEGIES = ("extra_buffer", "extra_buffer_lazy", "no_buffer")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Pool sizes are rounded down to whole pages. Those that the shape lacks are ignored."""

    backend: str | None = BACKEND
    """None is stock SGLang's cache."""
    policy: str | None = None
    """None leaves --radix-eviction-policy unset."""
    policy_config: Mapping[str, Any] | None = None

    shape: str = "full"
    window: int = 1024
    strategy: str = "extra_buffer"
    eagle: bool = False
    """Makes keys bigrams. No draft tokens are allocated."""

    page: int = 64
    tokens: int = 1 << 20
    window_tokens: int = 1 << 17
    states: int = 256
    head_dim: int = 1
    """Half-precision numbers in one slot's key, for a stand-in model to write to."""

    schedule: str = "fcfs"
    chunk: int = 8192
    max_running: int = 8
    context: int = 1 << 18

    server_args: Mapping[str, Any] = field(default_factory=dict)
    """More fields of SGLang's `ServerArgs`."""
    environment: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, choices in (("shape", SHAPES), ("strategy", STRATEGIES)):
            if (value := getattr(self, name)) not in choices:
                raise ValueError(f"unknown {name} {value!r}. Use one of: {', '.join(choices)}.")
        least = {"page": 1, "tokens": self.page, "chunk": self.page, "max_running": 1, "context": 2}
        if self.has_window:
            least |= {"window": 1, "window_tokens": self.page}
        if self.has_state:
            least["states"] = 1
        for name, bound in least.items():
            if (value := getattr(self, name)) < bound:
                raise ValueError(f"{name} is {value}. Make it at least {bound}.")
        if self.has_state and self.strategy == "no_buffer" and self.page != 1:
            raise ValueError("the no_buffer strategy needs page 1. Use that, or another strategy.")

    @property
    def has_window(self) -> bool:
        return "swa" in self.shape

    @property
    def has_state(self) -> bool:
        return "mamba" in self.shape

    @property
    def tracks_states(self) -> bool:
        """Whether requests copy their states aside as they go."""
        return self.has_state and self.strategy != "no_buffer"
