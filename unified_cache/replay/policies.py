"""Checks a choice of policy before a replay, since SGLang's argument checks do not run in one."""

import os

import sglang
from sglang.srt.mem_cache.utils import get_eviction_strategy

from unified_cache.core.policies import make_policy
from unified_cache.engine.flags import DEFAULT_POLICY, POLICY_VARIABLE
from unified_cache.replay.release import release
from unified_cache.replay.settings import CHECKPOINT_LEVEL, Settings


def resolve_policy(settings: Settings) -> str:
    """The name of the policy that will run. Raises ValueError if the cache would refuse it."""
    if CHECKPOINT_LEVEL in settings.server_args and not release().has_checkpoint_levels:
        raise ValueError(
            f"SGLang {sglang.__version__} has no checkpoint levels: it always works as level 3."
        )
    options = dict(settings.policy_config or {})
    if settings.backend:
        name = settings.policy or os.environ.get(POLICY_VARIABLE, "").strip() or DEFAULT_POLICY
        make_policy(name.lower(), options)
        return name
    name = settings.policy or "lru"
    try:
        get_eviction_strategy(name, options)
    except (TypeError, ValueError) as error:
        raise ValueError(f"stock SGLang {sglang.__version__} refuses {name!r}: {error}") from None
    return name
