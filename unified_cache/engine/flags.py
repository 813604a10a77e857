"""Works out which policy the operator has asked for, from the flags and the variables."""

import logging
import re
import sys
from collections.abc import Callable, Mapping
from functools import partial

from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.runtime_context import get_context, get_memory, get_schedule, get_server_args

from unified_cache.core.policies import make_policy
from unified_cache.core.policies.base import Policy
from unified_cache.engine.objects import SglangObject
from unified_cache.names import BACKEND, OWN_POLICIES
from unified_cache.settings import StartupError, read_variables

logger = logging.getLogger(__name__)

POLICY_VARIABLE = "UNIFIED_CACHE_EVICTION_POLICY"
DEFAULT_POLICY = "adaptive"
_FLAG = "--radix-eviction-policy"
# SGLang copies the attributes of a `ServerArgs` to its other processes.
_TYPED = "_unified_cache_typed"


def flag_of(field: str) -> str:
    """The flag that sets a field of `ServerArgs`."""
    return "--" + field.replace("_", "-")


def note_typed_flags(server_args: SglangObject) -> None:
    """Dynamo parses SGLang's flags by itself, and keeps no record of which were typed."""
    if "dynamo.sglang.args" in sys.modules and server_args.launch_command is None:
        names = [word.partition("=")[0] for word in sys.argv if word.startswith("--")]
        setattr(server_args, _TYPED, " ".join(["", *names, ""]))
        if {"--config", "--disagg-config"} & set(names):
            logger.warning(
                "unified-cache: under Dynamo, a file of flags does not show which defaults you have"
                " chosen. To keep %s lru or --schedule-policy fcfs, put them on the command line.",
                _FLAG,
            )


def launch_command() -> str:
    """SGLang's record of the launch, or the names of its flags. Empty if neither is known."""
    server_args = get_server_args()
    return server_args.launch_command or getattr(server_args, _TYPED, "")


def policy_name(flag: str) -> str:
    """`flag` is what --radix-eviction-policy reads."""
    return _requested_policy(flag)[0]


def choose_policy(params: CacheInitParams) -> Callable[[], Policy]:
    flag = params.eviction_policy
    new_policy = policy_maker(flag, params.eviction_policy_config)
    name, source = _requested_policy(flag)
    if flag == "lru" != name and source == _FLAG and not launch_command():
        logger.info(
            "unified-cache: the policy is %s. A ServerArgs object does not show whether its"
            " radix_eviction_policy='lru' was chosen. For lru, set %s=lru.",
            name,
            POLICY_VARIABLE,
        )
    if name in (*OWN_POLICIES, "lru") and get_memory().radix_eviction_policy != "lru":
        # Only under that name does the scheduler say what its queue is waiting for.
        get_context().override(BACKEND, radix_eviction_policy="lru")
    return new_policy


def counts_priority(flag: str) -> bool:
    """Whether the operator lets clients' priorities steer eviction."""
    if (given := read_variables().priority) is not None:
        return given
    if get_schedule().enable_priority_scheduling:
        return True
    # SGLang picks that policy by itself for some models, which is no choice of the operator's.
    name, source = _requested_policy(flag)
    return name == "priority" and (
        source == POLICY_VARIABLE
        or get_memory()._radix_eviction_policy_explicitly_set
        or get_server_args().radix_eviction_policy == name
    )


def is_order_typed() -> bool:
    """Whether the operator has named a --schedule-policy, even if it is SGLang's default."""
    command = launch_command()
    is_named = re.search(r"(^|\s)--schedule-p|[( ]schedule_policy=", command) is not None
    return is_named and not names_every_field(command)


def policy_maker(flag: str, options: Mapping[str, object] | None) -> Callable[[], Policy]:
    """Raises `StartupError` for an unknown policy or option."""
    name, source = _requested_policy(flag)
    new_policy = partial(make_policy, name, options or {})
    try:
        new_policy()
    except ValueError as error:
        more = " and --radix-eviction-policy-config" if options else ""
        raise StartupError(f"{error} Check {source}{more}.") from None
    return new_policy


def _requested_policy(name: str) -> tuple[str, str]:
    """Its name, and where that is set. The flag wins over the environment, and both over ours."""
    source = _FLAG
    if _was_given_lru():
        name = "lru"  # SGLang takes it for unset, and may have put a model's default in its place
    elif name == "lru" and not get_memory()._radix_eviction_policy_explicitly_set:
        # The flag reads "lru" when nobody has set it.
        name = read_variables().eviction_policy
        name, source = (name, POLICY_VARIABLE) if name else (DEFAULT_POLICY, source)
    return "".join(name.split()).lower(), source


def _was_given_lru() -> bool:
    """Only SGLang's own command line marks the flag as given. `Engine` records its call."""
    server_args, command = get_server_args(), launch_command()
    if f" {_FLAG} " in getattr(server_args, _TYPED, ""):
        return server_args.radix_eviction_policy == "lru"
    named = re.match(r"Engine\((.*, )?radix_eviction_policy='lru'", command, re.DOTALL)
    return named is not None and not names_every_field(command)


def names_every_field(command: str) -> bool:
    """A call of `Engine` that spreads a whole `ServerArgs` names the defaults too."""
    return "_radix_eviction_policy_explicitly_set=" in command
