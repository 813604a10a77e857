"""A finished plan."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import NamedTuple

from unified_cache.names import BACKEND
from unified_cache.plan.launch import Launch
from unified_cache.plan.splits import Costs, Split
from unified_cache.replay.settings import Settings

FORMAT_VERSION = 1


class Trial(NamedTuple):
    """One replay. It has a hit rate, or else the reason why these pools cannot serve the trace."""

    split: Split
    hit_rate: float | None
    misses: Mapping[str, int] | None
    """Prompt tokens by reason. Stock's cache tells none."""
    failure: str | None

    @property
    def shown(self) -> str:
        return "too small" if self.hit_rate is None else f"{self.hit_rate:.1%}"


class Point(NamedTuple):
    """This cache with the plan's proportions, and stock with its default ones."""

    memory: int
    ours: Trial
    stock: Trial


@dataclass(frozen=True, kw_only=True)
class Plan:
    trace: str
    launch: Launch
    costs: Costs
    memory: int
    serving: Settings
    versions: Mapping[str, str]
    requests: int
    """Counted ones: those after the warm-up."""
    warmup: int
    prompt_tokens: int
    ceiling: float
    best: Trial
    stock_at_best: Trial
    stock_at_default: Trial
    candidates: Sequence[Trial]
    curve: Sequence[Point]
    notes: Sequence[str]

    def flags(self) -> list[str]:
        """With all that the replays assumed, since SGLang's defaults vary with the device."""
        serving = self.serving
        flags = ["--radix-cache-backend", BACKEND, *self.best.split.flags()]
        flags += ["--page-size", str(serving.page), "--chunked-prefill-size", str(serving.chunk)]
        if serving.has_state:
            flags += ["--mamba-radix-cache-strategy", serving.strategy]
            flags += ["--disable-overlap-schedule"] * (not serving.tracks_states)
        return flags + self.launch.flags()

    def comparison(self) -> list[tuple[str, str, Trial]]:
        """Cache, split and result."""
        return [
            (BACKEND, "planned", self.best),
            ("stock", "planned", self.stock_at_best),
            ("stock", "default", self.stock_at_default),
        ]

    def as_json(self) -> dict[str, object]:
        costs, serving = self.costs, self.serving
        return {
            "format_version": FORMAT_VERSION,
            "versions": self.versions,
            "trace": {
                "name": self.trace,
                "warmup": self.warmup,
                "requests": self.requests,
                "prompt_tokens": self.prompt_tokens,
            },
            "model": {**asdict(self.launch), "shape": costs.shape, "window": costs.window or None},
            "bytes": {
                "memory": self.memory,
                "full_token": costs.full_token,
                "swa_token": costs.swa_token,
                "state": costs.state,
            },
            "settings": {
                "page": serving.page,
                "chunk": serving.chunk,
                "concurrency": serving.max_running,
            },
            "flags": self.flags(),
            "planned": self._trial(self.best),
            "stock_at_planned": self._trial(self.stock_at_best),
            "stock_at_default": self._trial(self.stock_at_default),
            "ceiling": {"hit_rate": self.ceiling},
            "candidates": [self._trial(trial) for trial in self.candidates],
            "curve": [
                {"memory": memory, BACKEND: self._trial(ours), "stock": self._trial(stock)}
                for memory, ours, stock in self.curve
            ],
            "notes": list(self.notes),
        }

    def _trial(self, trial: Trial) -> dict[str, object]:
        return {
            **trial.split._asdict(),
            "bytes": sum(self.costs.bytes_of(trial.split)),
            "hit_rate": trial.hit_rate,
            "miss_tokens": trial.misses,
            "failure": trial.failure,
        }
