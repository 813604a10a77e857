"""All that the cache knows of one request."""

from collections.abc import Sequence

from unified_cache.adapter.hints.actions import Hint
from unified_cache.adapter.protocols import Req
from unified_cache.core.attempt import Attempt
from unified_cache.core.key import Namespace
from unified_cache.core.untracked import Untracked

_ATTRIBUTE = "unified_cache"


class RequestRecord(Untracked):
    attempt: Attempt | None = None
    """None between a release and the next match."""
    misses: Sequence[int] | None = None
    """Tokens for each reason, from the first admission on. Empty if the request does not count."""
    found: tuple[int, int] | None = None
    """The hit and how much of the prompt was known then, if they are to be explained."""
    is_logged: bool = False
    hint: Hint | None = None
    has_read_hint: bool = False
    recording: tuple[float, Namespace] | None = None
    """When it was first admitted and under which namespace, if traffic is being recorded."""


def record_of(req: Req) -> RequestRecord:
    # Kept on the request, since nothing tells us when one is dropped from the queue.
    record = getattr(req, _ATTRIBUTE, None)
    if record is None:
        setattr(req, _ATTRIBUTE, record := RequestRecord())
    return record


def attempt_of(req: Req) -> Attempt:
    record = record_of(req)
    if record.attempt is None:
        record.attempt = Attempt(req.priority or 0)
    return record.attempt
