"""Reads the operator's choice of policy."""

import os
from typing import Any

from sglang.srt.runtime_context import get_memory

from unified_cache.adapter import StartupError
from unified_cache.core.policies import make_policy
from unified_cache.core.policies.base import Policy

POLICY_VARIABLE = "UNIFIED_CACHE_EVICTION_POLICY"
DEFAULT_POLICY = "lru"


def choose_policy(params: Any) -> Policy:
    """The flag wins over the environment, and both over our default."""
    name, source = params.eviction_policy, "--radix-eviction-policy"
    # The flag reads "lru" when nobody has set it.
    if name == "lru" and not get_memory()._radix_eviction_policy_explicitly_set:
        name = os.environ.get(POLICY_VARIABLE, "").strip()
        name, source = (name, POLICY_VARIABLE) if name else (DEFAULT_POLICY, source)
    if params.eviction_policy_config:
        source += " and --radix-eviction-policy-config"
    try:
        return make_policy("".join(name.split()).lower(), params.eviction_policy_config or {})
    except ValueError as error:
        raise StartupError(f"{error} Check {source}.") from None
