"""Which of the launch lines to use, and what that is worth."""

import shlex
from collections.abc import Sequence
from typing import NamedTuple

from unified_cache.launch.line import Line
from unified_cache.plan.trial import Trial

_WORTH_A_CHANGE = 0.01
"""Of the prompt tokens that are computed."""


class Verdict(NamedTuple):
    choice: Trial
    saved: int | None
    """Prefill tokens, against the line as given. None if that cannot serve the trace."""
    stock_does_as_well: bool
    sentences: list[str]


def judge(given: Trial, others: Sequence[Trial]) -> Verdict:
    """`others` has the smaller changes first."""
    choice, *rest = (trial for trial in (given, *others) if trial.hit_rate is not None)
    stocks = [trial for trial in (choice, *rest) if not trial.candidate.is_ours]
    own = [trial for trial in (choice, *rest) if trial.candidate.is_ours]
    for trial in rest:
        if _beats(trial, choice):
            choice = trial
    saved = None if given.hit_rate is None else given.computed - choice.computed
    if choice is given:
        sentences = [
            f"Change nothing: this line hits {given.shown}, and no other that was tried saves"
            f" {_WORTH_A_CHANGE:.0%} of its prefill."
        ]
    else:
        sentences = [_changes(given.candidate.line, choice.candidate.line), _gain(given, choice)]
        if choice.room < given.room:
            sentences.append(
                f"The server then has room for {choice.room:,} running requests, not"
                f" {given.room:,}."
            )
    stock = min(stocks, key=lambda trial: trial.computed, default=None)
    is_even = stock is not None and not _beats(choice, stock)
    ours = min(own, key=lambda trial: trial.computed)
    if stock is not None and _beats(stock, ours):
        sentences.append(f"Stock's cache does better here: this one hits {ours.shown} at best.")
    elif stock is not None and (is_even or stock is not given):
        sentences.append(_against_stock(choice, stock, is_even))
    return Verdict(choice, saved, is_even, sentences)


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
    if not choice.candidate.is_ours:
        return "Stock's cache does as well as this one here."
    if is_even:
        return f"Stock's cache can do as well here: it hits {stock.shown}."
    return f"Stock's cache hits {stock.shown} at best."
