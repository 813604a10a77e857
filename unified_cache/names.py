"""The names by which an operator selects this cache and its policies."""

BACKEND = "unified-cache"
OWN_POLICIES = ("adaptive", "frequency")
