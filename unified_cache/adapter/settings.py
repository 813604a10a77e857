"""Reads the operator's choice of policy."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from sglang.srt.runtime_context import get_context, get_memory

from unified_cache.adapter import StartupError
from unified_cache.core.policies import make_policy
from unified_cache.core.policies.base import Policy
from unified_cache.plugin import BACKEND, OWN_POLICIES

POLICY_VARIABLE = "UNIFIED_CACHE_EVICTION_POLICY"
DEFAULT_POLICY = "adaptive"


def choose_policy(params: Any) -> Callable[[], Policy]:
    """The flag wins over the environment, and both over our default."""
    name, source = params.eviction_policy, "--radix-eviction-policy"
    # The flag reads "lru" when nobody has set it.
    if name == "lru" and not get_memory()._radix_eviction_policy_explicitly_set:
        name = os.environ.get(POLICY_VARIABLE, "").strip()
        name, source = (name, POLICY_VARIABLE) if name else (DEFAULT_POLICY, source)
    if params.eviction_policy_config:
        source += " and --radix-eviction-policy-config"
    name = "".join(name.split()).lower()
    new_policy = partial(make_policy, name, params.eviction_policy_config or {})
    try:
        new_policy()
    except ValueError as error:
        raise StartupError(f"{error} Check {source}.") from None
    if name in OWN_POLICIES and get_memory().radix_eviction_policy != "lru":
        # Only under that name does the scheduler say what its queue is waiting for.
        get_context().override(BACKEND, radix_eviction_policy="lru")
    return new_policy
