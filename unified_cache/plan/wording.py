"""Lines and table cells that the terminal and the HTML report share."""

from unified_cache.plan.result import Plan
from unified_cache.plan.sizes import format_bytes
from unified_cache.plan.splits import Costs, Split
from unified_cache.traces.trace import printable


def summary(plan: Plan) -> list[tuple[str, str]]:
    costs = plan.costs
    prices = (
        (costs.full_token, "per FULL token"),
        (costs.swa_token, "per SWA token"),
        (costs.state, "per state"),
    )
    window = f", window {costs.window:,}" if costs.window else ""
    after = f" after a warm-up of {plan.warmup:,}" if plan.warmup else ""
    return [
        ("Model", f"{printable(plan.launch.model)} ({costs.shape}{window}), TP {plan.launch.tp}"),
        ("Costs", ", ".join(f"{format_bytes(size)} {what}" for size, what in prices if size)),
        ("Memory", f"{format_bytes(plan.memory)} for the pools, on each GPU"),
        ("Trace", f"{printable(plan.trace)}, {plan.requests:,} requests{after}"),
        (
            "Replays",
            f"SGLang {plan.versions['sglang']}, {plan.serving.max_running} requests in flight,"
            f" splits tried: {len(plan.candidates)}",
        ),
    ]


def pool_headings(costs: Costs) -> list[str]:
    return ["FULL tokens"] + ["SWA tokens"] * bool(costs.swa_token) + ["States"] * bool(costs.state)


def pool_cells(costs: Costs, split: Split) -> list[str]:
    prices = costs.full_token, costs.swa_token, costs.state
    return [f"{size:,}" for size, price in zip(split[:3], prices, strict=True) if price]


def flag_lines(plan: Plan, width: int) -> list[str]:
    """A flag stays on one line with its value. Join them with a backslash for a shell."""
    lines: list[str] = []
    for flag in " ".join(plan.flags()).replace(" --", "\n--").splitlines():
        if lines and len(lines[-1]) + len(flag) < width:
            lines[-1] += f" {flag}"
        else:
            lines.append(flag)
    return lines
