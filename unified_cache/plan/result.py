"""A finished plan."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from unified_cache.launch.facts import Facts
from unified_cache.launch.line import Line
from unified_cache.names import BACKEND
from unified_cache.plan.trial import Trial
from unified_cache.plan.verdict import Verdict

FORMAT_VERSION = 1


class Row(NamedTuple):
    sizes: str
    """Where the pools' sizes come from."""
    trial: Trial


class Point(NamedTuple):
    """This cache with the plan's proportions, and stock with its default ones."""

    memory: int
    ours: Trial
    stock: Trial


@dataclass(frozen=True, kw_only=True)
class Plan:
    trace: str
    facts: Facts
    memory: int
    concurrency: int
    """The most requests that were in flight, running or waiting."""
    versions: Mapping[str, str]
    requests: int
    """Counted ones: those after the warm-up."""
    warmup: int
    prompt_tokens: int
    ceiling: float
    verdict: Verdict
    given: Trial
    rows: Sequence[Row]
    candidates: Sequence[Trial]
    """The fixed splits, the best first."""
    curve: Sequence[Point]
    notes: Sequence[str]

    @property
    def line(self) -> Line:
        return self.verdict.choice.candidate.line

    def as_json(self) -> dict[str, object]:
        facts, costs, given, best = (
            self.facts,
            self.facts.costs,
            self.facts.given,
            self.candidates[0],
        )
        rows = {(trial.candidate.is_ours, sizes): self._trial(trial) for sizes, trial in self.rows}
        return {
            "format_version": FORMAT_VERSION,
            "versions": self.versions,
            "verdict": {
                "text": " ".join(self.verdict.sentences),
                "launch_line": [*self.line.command, *self.line.flags],
                "flags": _flags(self.line),
                "saved_tokens": self.verdict.saved,
                "stock_does_as_well": self.verdict.stock_does_as_well,
                **self._trial(self.verdict.choice),
            },
            "trace": {
                "name": self.trace,
                "warmup": self.warmup,
                "requests": self.requests,
                "prompt_tokens": self.prompt_tokens,
            },
            "model": {
                "model": given.model_path,
                "tp": given.tp_size,
                "dtype": given.dtype,
                "kv_cache_dtype": given.kv_cache_dtype,
                "mamba_ssm_dtype": given.mamba_ssm_dtype,
                "trust_remote_code": given.trust_remote_code,
                "shape": costs.shape,
                "window": costs.window or None,
            },
            "bytes": {
                "memory": self.memory,
                "full_token": costs.full_token,
                "swa_token": costs.swa_token,
                "state": costs.state,
            },
            "settings": {
                "page": facts.page,
                "chunk": facts.chunk,
                "concurrency": self.concurrency,
                "concurrency_reached": best.most_running,
                "replicas": facts.replicas,
            },
            "flags": _flags(best.candidate.line),
            "planned": self._trial(best),
            "given": self._trial(self.given),
            "default": rows[True, "default"],
            "shared": rows.get((True, "shared")),
            "stock_at_planned": rows[False, "planned"],
            "stock_at_default": rows[False, "default"],
            "stock_at_shared": rows.get((False, "shared")),
            "shared_limited": rows.get((True, "shared, limited")),
            "stock_at_default_limited": rows.get((False, "default, limited")),
            "stock_at_shared_limited": rows.get((False, "shared, limited")),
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
            "bytes": sum(trial.split.bytes_at(self.facts.costs)),
            "hit_rate": trial.hit_rate,
            "miss_tokens": trial.misses,
            "failure": trial.failure,
            "stopped": trial.has_stopped,
            "running_requests": trial.room,
            "mean_running": round(trial.mean_running, 1),
            "most_running": trial.most_running,
        }


def _flags(line: Line) -> list[str]:
    """For a caller that names the model itself."""
    return list(line.without("--model-path").flags)
