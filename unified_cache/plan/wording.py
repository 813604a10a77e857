"""Lines and table cells that the terminal and the HTML report share."""

from collections.abc import Sequence

from unified_cache.launch.costs import Costs
from unified_cache.plan.result import Plan
from unified_cache.plan.sizes import format_bytes
from unified_cache.plan.trial import Trial
from unified_cache.traces.trace import printable


def summary(plan: Plan) -> list[tuple[str, str]]:
    costs, given = plan.facts.costs, plan.facts.given
    window = f", window {costs.window:,}" if costs.window else ""
    after = f" after a warm-up of {plan.warmup:,}" if plan.warmup else ""
    return [
        ("Model", f"{printable(given.model_path)} ({costs.shape}{window}), TP {given.tp_size}"),
        ("Costs", prices(costs)),
        ("Memory", f"{format_bytes(plan.memory)} for the pools, on each GPU"),
        ("Trace", f"{printable(plan.trace)}, {plan.requests:,} requests{after}"),
        (
            "Replays",
            f"SGLang {plan.versions['sglang']}, at most {plan.verdict.choice.most_running} requests"
            f" ran at once, splits tried: {len(plan.candidates)}",
        ),
    ]


def prices(costs: Costs) -> str:
    named = zip(costs.slot_bytes, ("FULL token", "SWA token", "state"), strict=True)
    return ", ".join(f"{format_bytes(size)} per {what}" for size, what in named if size)


def pool_headings(costs: Costs) -> list[str]:
    named = zip(costs.slot_bytes, ("FULL tokens", "SWA tokens", "States"), strict=True)
    return [name for price, name in named if price]


def pool_cells(costs: Costs, sizes: Sequence[float], is_shared: bool) -> list[str]:
    priced = zip(costs.slot_bytes, sizes, strict=False)
    return ["shared" if is_shared else f"{size:,}" for price, size in priced if price]


def headings(plan: Plan) -> list[str]:
    return [*pool_headings(plan.facts.costs), "Room", "Running", "Hit rate"]


def cells(plan: Plan, trial: Trial) -> list[str]:
    running = "" if trial.hit_rate is None else f"{trial.mean_running:.1f}"
    pools = pool_cells(plan.facts.costs, trial.split, trial.is_shared)
    return [*pools, f"{trial.room:,}", running, trial.shown]
