"""A plan as one HTML page that fetches nothing and runs nothing."""

from collections.abc import Iterable, Iterator, Sequence
from xml.etree.ElementTree import Element

from unified_cache.names import BACKEND
from unified_cache.plan import wording
from unified_cache.plan.chart import chart
from unified_cache.plan.markup import document, tag
from unified_cache.plan.result import Plan, Trial
from unified_cache.plan.sizes import format_bytes

Cell = Element | str

_POOLS = {"full": "FULL", "swa": "SWA", "mamba": "States"}
_REASONS = {
    "kv_evicted": ("KV evicted", "The FULL pool was short."),
    "state_evicted": ("State evicted", "The mamba pool was short."),
    "window_evicted": ("Window evicted", "The SWA pool was short."),
    "no_checkpoint": ("No checkpoint", "Seen before, but nothing was kept to resume from there."),
    "alignment": ("Alignment", "Past the last position where a hit can end."),
    "never_seen": ("Never seen", "New text, or too old to be remembered."),
}
_STYLE = """
:root { color-scheme: light dark; --ink: #1c2127; --soft: #59636e; --paper: #fff; --rule: #d8dde3;
  --panel: #f3f5f7; --blue: #0a66b7; --orange: #c45a00; --green: #2e9e78; }
@media (prefers-color-scheme: dark) { :root { --ink: #e4e8ec; --soft: #9ba6b1; --paper: #14171a;
  --rule: #363d45; --panel: #20252a; --blue: #5aaef5; --orange: #f09a4a; --green: #4cc9a0; } }
body { font: 16px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--paper);
  max-width: 46rem; margin: 0 auto; padding: 1rem 1rem 3rem; }
h1 { font-size: 1.6rem; } h2 { font-size: 1.2rem; margin: 2.2rem 0 .4rem; }
dl { display: grid; grid-template-columns: max-content minmax(0, 1fr); gap: .15rem 1rem; }
dt, small, th { color: var(--soft); } dd { margin: 0; overflow-wrap: anywhere; }
small { display: block; white-space: normal; font-weight: 400; }
pre { background: var(--panel); padding: .8rem; overflow-x: auto; font-size: .85rem; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { padding: .3rem .45rem; border-bottom: 1px solid var(--rule); text-align: right; }
th { font-weight: 500; } th:first-child, td:first-child { text-align: left; }
.chosen { background: var(--panel); font-weight: 700; }
.bar { display: flex; height: .8rem; min-width: 3.5rem; width: 22vw; max-width: 13rem; gap: 1px; }
.bar i, .key i { background: currentColor; }
.key { display: flex; flex-wrap: wrap; gap: 0 1.2rem; font-size: .9rem; margin: .4rem 0; }
.key i { display: inline-block; width: .8rem; height: .8rem; margin-right: .35rem; }
.ours, .full { color: var(--blue); } .stock, .swa { color: var(--orange); }
.mamba { color: var(--green); } .ceiling { color: var(--soft); }
svg { display: block; width: 100%; max-width: 36rem; margin-bottom: .8rem; }
svg text { font-size: 13px; fill: var(--soft); }
polyline { fill: none; stroke: currentColor; stroke-width: 2.5; } circle { fill: currentColor; }
line.grid { stroke: var(--rule); } line.ceiling { stroke: currentColor; stroke-dasharray: 6 4; }
@media (max-width: 30rem) { table { font-size: .8rem; } th, td { padding: .3rem .25rem; }
  pre { font-size: .75rem; } }
"""


def render(plan: Plan) -> str:
    policy = "default-src 'none'; style-src 'unsafe-inline'"
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"Cache plan for {wording.printable(plan.launch.model)}"),
        tag("style", _STYLE),
    )
    body = tag("main", *_answer(plan), *_curve(plan), *_splits(plan), *_misses(plan))
    return document(tag("html", head, tag("body", body), lang="en"))


def _answer(plan: Plan) -> Iterator[Element]:
    yield tag("h1", "Cache plan")
    terms = ((tag("dt", name), tag("dd", text)) for name, text in wording.summary(plan))
    yield tag("dl", *(element for term in terms for element in term))
    rows: list[list[Cell]] = [
        [tag("span", cache, tag("small", f"{split} split")), *_figures(plan, trial)]
        for cache, split, trial in plan.comparison()
    ]
    yield _table(["Cache", *wording.pool_headings(plan.costs), "Hit rate"], rows, chosen=0)
    yield tag("h2", "Flags for SGLang")
    yield tag("pre", " \\\n".join(wording.flag_lines(plan, width=0)))
    yield from (tag("p", note) for note in plan.notes)


def _curve(plan: Plan) -> Iterator[Element]:
    if not plan.curve:
        return
    yield tag("h2", "Hit rate against memory")
    yield _key(
        ours=f"{BACKEND}, planned proportions",
        stock="stock, default split",
        ceiling=f"ceiling, {plan.ceiling:.1%}",
    )
    yield chart(plan)
    rows = [[format_bytes(memory), ours.shown, stock.shown] for memory, ours, stock in plan.curve]
    chosen = [point.memory for point in plan.curve].index(plan.memory)
    yield _table(["Memory", BACKEND, "stock"], rows, chosen)
    yield tag("p", "Another amount of memory may have a better split: plan for it to find out.")


def _splits(plan: Plan) -> Iterator[Element]:
    yield tag("h2", "Splits tried")
    prices = plan.costs.bytes_of(plan.best.split)
    yield _key(**{pool: _POOLS[pool] for pool, size in zip(_POOLS, prices, strict=True) if size})
    rows: list[list[Cell]] = []
    for trial in plan.candidates:
        shares = (size / plan.memory for size in plan.costs.bytes_of(trial.split))
        rows.append([_bar(zip(_POOLS, shares, strict=True)), *_figures(plan, trial)])
    yield _table(["Memory", *wording.pool_headings(plan.costs), "Hit rate"], rows, chosen=0)


def _misses(plan: Plan) -> Iterator[Element]:
    if not (misses := plan.best.misses):
        return
    yield tag("h2", "Why it still misses")
    yield tag("p", "Prompt tokens that were not hits with the planned split.")
    rows: list[list[Cell]] = []
    for reason, tokens in sorted(misses.items(), key=lambda pair: -pair[1]):
        name, meaning = _REASONS[reason]
        share = tokens / plan.prompt_tokens
        label = tag("span", name, tag("small", meaning))
        rows.append([label, _bar([("ours", share)]), f"{tokens:,}", f"{share:.1%}"])
    yield _table(["Reason", "", "Tokens", "Share"], rows)


def _figures(plan: Plan, trial: Trial) -> list[str]:
    return [*wording.pool_cells(plan.costs, trial.split), trial.shown]


def _bar(shares: Iterable[tuple[str, float]]) -> Element:
    parts = (tag("i", class_=kind, style=f"width:{share:.1%}") for kind, share in shares if share)
    return tag("div", *parts, class_="bar")


def _key(**labels: str) -> Element:
    entries = (tag("span", tag("i", class_=kind), label) for kind, label in labels.items())
    return tag("div", *entries, class_="key")


def _table(
    headings: Sequence[str], rows: Sequence[Sequence[Cell]], chosen: int | None = None
) -> Element:
    head = tag("tr", *(tag("th", heading, scope="col") for heading in headings))
    lines = [tag("tr", *(tag("td", cell) for cell in row)) for row in rows]
    if chosen is not None:
        lines[chosen].set("class", "chosen")
    return tag("div", tag("table", tag("thead", head), tag("tbody", *lines)), class_="scroll")
