"""What a replay builds. Importing this does not import SGLang."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from unified_cache.names import BACKEND
from unified_cache.sizing.rule import Sizes

SHAPES = ("full", "swa", "mamba", "swa+mamba")
PURE_SWA = "pure-swa"
STRATEGIES = ("extra_buffer", "extra_buffer_lazy", "no_buffer")
STATES_PER_REQUEST = 5
"""By default, a server runs no more requests than its mamba pool has this many states for."""
CHECKPOINT_LEVEL = "hybrid_cache_checkpoints_level"
"""The field of `server_args` that tells stock SGLang 1.0.1 which states to keep."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Pool sizes are rounded down to whole pages. Those that the shape lacks are ignored."""

    backend: str | None = BACKEND
    """None is stock SGLang's cache."""
    policy: str | None = None
    """None leaves --radix-eviction-policy unset."""
    policy_config: Mapping[str, object] | None = None

    device: str = "cpu"
    """With "cuda", SGLang allocates with its Triton kernels and copies with its own."""

    shape: str = "full"
    window: int = 1024
    more_windows: tuple[int, ...] = ()
    """Further window lengths, each with a pool of its own. They need `shared` and SGLang 1.0.1."""
    window_gates: bool = True
    """False for a model that rebuilds its window after a hit, as DeepSeek V4 can."""
    window_ring: bool = False
    """Whether each request keeps its window in a ring of its own, and not in a pool of pages."""
    strategy: str = "extra_buffer"
    state_chunk: int = 64
    """The model's prefill kernel yields a state every so many tokens."""
    eagle: bool = False
    """Makes keys bigrams. No draft tokens are allocated."""

    shared: bool = False
    """--enable-unified-memory: the pools are shares of one buffer, and can trade."""
    slot_bytes: Sizes | None = None
    """A real model's bytes per slot on one GPU. Shared pools trade at these, or at 1 : 1 : 2."""
    page: int = 64
    tokens: int = 1 << 20
    window_tokens: int = 1 << 17
    states: int = 256
    head_dim: int = 1
    """Half-precision numbers in one slot's key, for a stand-in model to write to."""

    storage_bytes: float | None = None
    """Adds a modelled store, and a host tier, with this room for one GPU. May be infinite."""

    schedule: str = "fcfs"
    chunk: int = 8192
    max_running: int = 8
    queued: int = 0
    """How many more requests are in flight than can run."""
    states_per_request: int = STATES_PER_REQUEST
    context: int = 1 << 18

    server_args: Mapping[str, object] = field(default_factory=dict)
    """More fields of SGLang's `ServerArgs`."""
    environment: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, choices in (("shape", (*SHAPES, PURE_SWA)), ("strategy", STRATEGIES)):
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
        if self.all_window and self.page != 1:
            raise ValueError("the pure-swa shape needs page 1.")
        if self.shared and (self.shape in ("full", PURE_SWA) or self.window_ring):
            raise ValueError("only a hybrid shape without window_ring can have shared pools.")
        if self.more_windows and not (self.shared and self.has_window):
            raise ValueError("more_windows needs shared pools and a shape with a window.")

    @property
    def most_tokens(self) -> int:
        """The most FULL tokens there can be. In shared memory they can take all of its bytes."""
        if not self.shared or self.slot_bytes is None:
            return self.tokens
        sizes = Sizes(
            self.tokens, self.window_tokens * self.has_window, self.states * self.has_state
        )
        return sizes.bytes_at(self.slot_bytes) // self.slot_bytes.tokens

    def describe_pools(self) -> str:
        if self.most_tokens > self.tokens:
            return f"shared memory the size of {self.most_tokens:,} FULL tokens"
        sizes = [] if self.all_window else [f"{self.tokens:,} FULL tokens"]
        sizes += [f"{self.window_tokens:,} SWA tokens"] * self.has_window
        return ", ".join(sizes + [f"{self.states:,} states"] * self.has_state)

    @property
    def has_window(self) -> bool:
        return "swa" in self.shape

    @property
    def all_window(self) -> bool:
        """No layer has full attention. `window_tokens` is the size of the only pool."""
        return self.shape == PURE_SWA

    @property
    def windows(self) -> tuple[int, ...]:
        return (self.window, *self.more_windows) if self.has_window else ()

    @property
    def has_state(self) -> bool:
        return "mamba" in self.shape

    @property
    def tracks_states(self) -> bool:
        """Whether requests copy their states aside as they go."""
        return self.has_state and self.strategy != "no_buffer"


def shape_of(pools: Sizes) -> str:
    """The `Settings.shape` of a model that has those pools whose number is not 0."""
    if not pools.tokens:
        return PURE_SWA
    return "+".join(["swa"] * bool(pools.window_tokens) + ["mamba"] * bool(pools.states)) or "full"
