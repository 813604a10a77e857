"""A plan as one HTML page that fetches nothing and runs nothing."""

import math

from jinja2 import Environment, PackageLoader, StrictUndefined

from unified_cache.names import BACKEND
from unified_cache.plan import wording
from unified_cache.plan.result import Plan
from unified_cache.plan.sizes import format_bytes
from unified_cache.traces.trace import printable

_REASONS = {
    "kv_evicted": ("KV evicted", "The FULL pool was short."),
    "state_evicted": ("State evicted", "The mamba pool was short."),
    "window_evicted": ("Window evicted", "The SWA pool was short."),
    "no_checkpoint": ("No checkpoint", "Seen before, but nothing was kept to resume from there."),
    "alignment": ("Alignment", "Past the last position where a hit can end."),
    "never_seen": ("Never seen", "New text, or too old to be remembered."),
}
# Where the curve lies in the template's SVG.
_LEFT, _RIGHT, _TOP, _BOTTOM = 78, 398, 12, 216
_GRID_STEPS = (1, 2, 5, 10, 20)
"""In percent."""


def render(plan: Plan) -> str:
    pages = Environment(
        loader=PackageLoader("unified_cache.plan", ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters.update(bytes=format_bytes, percent="{:.1%}".format, printable=printable)
    return pages.get_template("report.html.jinja").render(
        plan=plan, wording=wording, backend=BACKEND, reasons=_REASONS, Axes=_Axes
    )


class _Axes:
    """Hit rate against the logarithm of memory."""

    def __init__(self, plan: Plan) -> None:
        self._curve = plan.curve
        highest = max(1, math.ceil(100 * plan.ceiling))
        step = next(step for step in _GRID_STEPS if highest <= 5 * step)
        self.percents = range(0, highest + step, step)

    def x(self, memory: int) -> float:
        first, last = self._curve[0].memory, self._curve[-1].memory
        return round(_LEFT + math.log(memory / first, last / first) * (_RIGHT - _LEFT), 1)

    def y(self, rate: float) -> float:
        return round(_BOTTOM - 100 * rate / self.percents[-1] * (_BOTTOM - _TOP), 1)

    def points(self, cache: str) -> list[tuple[float, float]]:
        rates = [(point.memory, getattr(point, cache).hit_rate) for point in self._curve]
        return [(self.x(memory), self.y(rate)) for memory, rate in rates if rate is not None]
