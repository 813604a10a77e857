"""Which of the launch lines to use, and what that is worth."""

import shlex
from collections.abc import Sequence
from typing import NamedTuple

from unified_cache.launch.line import Line
from unified_cache.plan.trials import Trial

_WORTH_A_CHANGE = 0.01
"""A line beats another only if it saves this share of the prompt tokens that are computed."""


class Verdict(NamedTuple):
    choice: Trial
    saved: int | None
    """Prefill tokens, against the line as given. None if that cannot serve the trace."""
    stock_does_as_well: bool
    sentences: list[str]


class Kept(NamedTuple):
    """The running requests that a printed line must still allow. See `ServerPools`."""

    rows: int = 0
    room: int = 0

    def holds_for(self, trial: Trial) -> bool:
        return trial.room >= self.room and (trial.candidate.limit or self.rows) >= self.rows


def judge(given: Trial, others: Sequence[Trial], kept: Kept) -> Verdict:
    """Choose the line to print, and say what it gains.

    The choice starts at the given line, and moves on to each of the `others` that beats it. So with
    the smaller changes first, a larger one wins only if it is worth it. For example, of lines that
    compute 1,000, 900 and 895 tokens, the second is chosen: the third saves under 1% more.
    Lines that run fewer requests than `kept` are passed over. At least one line with this cache
    must have served the trace.
    """
    served = [trial for trial in (given, *others) if trial.hit_rate is not None]
    # If the given line fails, a line that lowers a limit is better than none.
    choice, *rest = [trial for trial in served if kept.holds_for(trial)] or served
    for trial in rest:
        if _beats(trial, choice):
            choice = trial
    saved = None if given.hit_rate is None else given.computed - choice.computed
    if choice is given:
        as_many = "" if all(map(kept.holds_for, served)) else " and runs as many requests"
        sentences = [
            f"Change nothing: this line hits {given.shown}, and no other that was tried saves"
            f" {_WORTH_A_CHANGE:.0%} of its prefill{as_many}."
        ]
    else:
        sentences = [_changes(given.candidate.line, choice.candidate.line), _gain(given, choice)]
        if choice.room < given.room:
            sentences.append(
                f"The server then has room for {choice.room:,} running requests, not"
                f" {given.room:,}."
            )
    if _beats(best := best_of(served), choice) and not kept.holds_for(best):
        cache = "this cache" if best.candidate.is_ours else "stock's cache"
        sentences.append(
            f"With room for only {best.room:,} running requests, {cache} hits {best.shown}. If that"
            " is room enough, give your peak as --concurrency."
        )
    ours = best_of([trial for trial in served if trial.candidate.is_ours])
    if not (stocks := [trial for trial in served if not trial.candidate.is_ours]):
        sentences.append("Stock's cache fails on every line that was tried.")
        return Verdict(choice, saved, False, sentences)
    stock = best_of(stocks)
    is_even = not _beats(ours, stock)
    if _beats(stock, ours):
        sentences.append(f"Stock's cache does better here: this one hits {ours.shown} at best.")
    elif is_even or stock is not given:
        sentences.append(_against_stock(choice, stock, is_even))
    return Verdict(choice, saved, is_even, sentences)


def best_of(trials: Sequence[Trial]) -> Trial:
    served = (trial for trial in trials if trial.hit_rate is not None)
    return min(served, key=lambda trial: trial.computed)


def _beats(one: Trial, other: Trial) -> bool:
    return one.computed < (1 - _WORTH_A_CHANGE) * other.computed


def _changes(old: Line, new: Line) -> str:
    added = [group for group in new.groups() if group not in old.groups()]
    removed = [group[0].partition("=")[0] for group in old.groups() if group not in new.groups()]
    removed = [name for name in removed if not any(flag.startswith(name) for flag, *_ in added)]
    steps = [f"set {' '.join(map(shlex.join, added))}"] * bool(added)
    text = ", and ".join(steps + [f"remove {' '.join(removed)}"] * bool(removed))
    return f"{text[:1].upper()}{text[1:]}."


def _gain(given: Trial, choice: Trial) -> str:
    if given.hit_rate is None:
        return f"That hits {choice.shown}. As given, the line fails: {given.failure}"
    saved = given.computed - choice.computed
    return (
        f"That saves {saved:,} prefill tokens on this trace, {saved / given.computed:.0%} of what"
        f" the line computes as given. The hit rate goes from {given.shown} to {choice.shown}."
    )


def _against_stock(choice: Trial, stock: Trial, is_even: bool) -> str:
    if is_even and not choice.candidate.is_ours:
        return "Stock's cache does as well as this one here."
    limit = stock.candidate.limit
    how = f", with a limit of {limit:,} running requests" if limit else ""
    if is_even:
        return f"Stock's cache can do as well here: it hits {stock.shown}{how}."
    return f"Stock's cache hits {stock.shown} at best{how}."
