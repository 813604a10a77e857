"""How SGLang shortens long texts and lists at its default --log-requests-level."""

from unified_cache.traces.trace import Place, TraceError

CUT = "..."
"""What its JSON log has in place of the middle."""
REMEDY = "Run the server with --log-requests-level 3."

_KEPT_AT_EACH_END = 1024


def refuse_if_cut(place: Place, value: object) -> None:
    middle = slice(_KEPT_AT_EACH_END, -_KEPT_AT_EACH_END)
    if isinstance(value, str | list) and value[middle] in (CUT, [CUT]):
        raise TraceError(place, f"SGLang cut this prompt short. {REMEDY}")
