"""Hit rate against memory, as inline SVG. The report's style sheet colours it."""

import math
from collections.abc import Iterator
from xml.etree.ElementTree import Element

from unified_cache.plan.markup import tag
from unified_cache.plan.result import Plan
from unified_cache.plan.sizes import format_bytes

_WIDTH, _HEIGHT = 440, 260
_LEFT, _RIGHT, _TOP, _BOTTOM = 44, 432, 12, 216
_INSET = 34
_GRID_STEPS = (1, 2, 5, 10, 20)
"""In percent."""


def chart(plan: Plan) -> Element:
    label = "Hit rate against memory. The table below has the same figures."
    view = f"0 0 {_WIDTH} {_HEIGHT}"
    return tag("svg", *_marks(plan), viewBox=view, role="img", aria_label=label)


def _marks(plan: Plan) -> Iterator[Element]:
    highest = max(1, math.ceil(100 * plan.ceiling))
    step = next(step for step in _GRID_STEPS if highest <= 5 * step)
    top = math.ceil(highest / step) * step
    first, last = math.log(plan.curve[0].memory), math.log(plan.curve[-1].memory)

    def x(memory: int) -> float:
        along = (math.log(memory) - first) / (last - first)
        return round(_LEFT + _INSET + along * (_RIGHT - _LEFT - 2 * _INSET), 1)

    def y(rate: float) -> float:
        return round(_BOTTOM - 100 * rate / top * (_BOTTOM - _TOP), 1)

    def level(rate: float, kind: str) -> Element:
        return tag("line", x1=_LEFT, x2=_RIGHT, y1=y(rate), y2=y(rate), class_=kind)

    for percent in range(0, top + 1, step):
        yield level(percent / 100, "grid")
        yield tag("text", f"{percent}%", x=_LEFT - 6, y=y(percent / 100) + 4, text_anchor="end")
    for point in plan.curve:
        look = {"text_anchor": "middle", "font_weight": 700 if point.memory == plan.memory else 400}
        yield tag("text", format_bytes(point.memory), x=x(point.memory), y=_BOTTOM + 18, **look)
    middle = (_LEFT + _RIGHT) // 2
    yield tag("text", "Memory for the pools", x=middle, y=_HEIGHT - 5, text_anchor="middle")
    yield level(plan.ceiling, "ceiling")
    for kind in ("stock", "ours"):
        rates = [(point.memory, getattr(point, kind).hit_rate) for point in plan.curve]
        points = [(x(memory), y(rate)) for memory, rate in rates if rate is not None]
        line = tag("polyline", points=" ".join(f"{left},{down}" for left, down in points))
        dots = (tag("circle", cx=left, cy=down, r=4) for left, down in points)
        yield tag("g", line, *dots, class_=kind)
