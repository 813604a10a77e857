"""The eviction policies, by name."""

import inspect
from collections.abc import Mapping

from unified_cache.core.policies.adaptive import Adaptive
from unified_cache.core.policies.base import Policy
from unified_cache.core.policies.simple import (
    Frequency,
    JointLru,
    Lfu,
    Lru,
    Priority,
    Slru,
    StateCost,
    Tlru,
)

POLICIES: dict[str, type[Policy]] = {
    "adaptive": Adaptive,
    "lru": Lru,
    "frequency": Frequency,
    "lfu": Lfu,
    "slru": Slru,
    "priority": Priority,
    "tlru": Tlru,
    "state_cost": StateCost,
    "joint_lru": JointLru,
}


def make_policy(name: str, options: Mapping[str, object]) -> Policy:
    """Raises ValueError, naming the choices, for an unknown name or option."""
    if name not in POLICIES:
        raise ValueError(f"unknown eviction policy {name!r}. Use one of: {', '.join(POLICIES)}.")
    known = list(inspect.signature(POLICIES[name]).parameters)
    for option in options:
        if option not in known:
            advice = f"Its options are: {', '.join(known)}." if known else "It takes none."
            raise ValueError(f"the {name} policy has no option {option!r}. {advice}")
    return POLICIES[name](**options)
