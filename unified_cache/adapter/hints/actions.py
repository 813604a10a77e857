"""Reads a request's hint out of its envelope. Nothing that a client sends can raise an error."""

import logging
from collections import Counter
from math import ceil
from typing import NamedTuple

from unified_cache.adapter.protocols import HintAction, HintEnvelope
from unified_cache.adapter.tenancy import RETAIN_SHARE_VARIABLE, Tenancy

logger = logging.getLogger(__name__)

RETAIN, RELEASE = "unified-cache.retain", "unified-cache.release"
_VERSIONS = "1.0", "1"


class Hint(NamedTuple):
    lifetime: int
    """In milliseconds. It is 0 for a release."""


def read_hint(envelope: HintEnvelope, tenancy: Tenancy, outcomes: Counter[str]) -> Hint | None:
    """A request has one hint at most. Every other action is counted in `outcomes`."""
    hint = None
    for action in envelope.actions:
        if action.action_type not in (RETAIN, RELEASE) or action.action_version not in _VERSIONS:
            outcomes["unknown"] += 1  # it may be meant for another component
        elif hint is not None:
            _ignore(outcomes, "malformed", "a request has more than one retain or release")
        elif action.action_type == RELEASE:
            hint = Hint(0)
        elif (seconds := _ttl_of(action)) is None:
            _ignore(outcomes, "malformed", f"{RETAIN} needs ttl_seconds, a number above 0")
        elif not tenancy.retained_share:
            _ignore(outcomes, "disabled", f"{RETAIN} needs {RETAIN_SHARE_VARIABLE} on the server")
        else:
            hint = Hint(ceil(1000 * min(seconds, tenancy.longest_retention)))
    return hint


def _ttl_of(action: HintAction) -> float | None:
    ttl = action.payload.get("ttl_seconds")
    return ttl if isinstance(ttl, int | float) and not isinstance(ttl, bool) and ttl > 0 else None


def _ignore(outcomes: Counter[str], outcome: str, fault: str) -> None:
    outcomes[outcome] += 1
    if (count := outcomes[outcome]).bit_count() == 1:  # ever more seldom
        logger.warning("unified-cache: a hint was ignored (%d so far): %s.", count, fault)
