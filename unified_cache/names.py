"""The names by which operators select this cache and its policies, and clients give it hints."""

BACKEND = "unified-cache"
OWN_POLICIES = ("adaptive", "frequency")
RETAIN, RELEASE, CHECKPOINT = (f"{BACKEND}.{name}" for name in ("retain", "release", "checkpoint"))
EXPLANATION = "unified_cache"
"""The field of a reply."""
MOST_BREAKPOINTS = 4
"""For each request. One costs a state, and may cost a prefill batch."""
