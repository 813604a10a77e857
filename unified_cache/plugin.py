"""The entry point that SGLang calls in each of its processes.

It imports next to nothing until a launch selects the cache. Then it first has `releases` accept the
installed SGLang, since our other modules may not even import on another.
"""

from typing import TYPE_CHECKING

from unified_cache import releases
from unified_cache.names import BACKEND, OWN_POLICIES

if TYPE_CHECKING:
    from unified_cache.engine.objects import SglangObject

_PUBLISH = "sglang.srt.runtime_context.publish"


def register() -> None:
    """Make the cache selectable. SGLang swallows errors raised here, so all checks come later."""
    from sglang.srt.mem_cache import registry

    if registry.get_radix_cache_factory(BACKEND) is not None:
        return
    registry.register_radix_cache_backend(BACKEND, _build)

    from sglang.srt.arg_groups.choices import add_radix_eviction_policy_choices

    add_radix_eviction_policy_choices(OWN_POLICIES)

    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register(_PUBLISH, _before_publish, HookType.BEFORE)
    HookRegistry.register(_PUBLISH, _after_publish)


def _before_publish(server_args: "SglangObject", *, role: str, **_: object) -> None:
    """The launching process can still add to the flags here, and the others inherit them."""
    if role == "tokenizer" and server_args.radix_cache_backend == BACKEND:
        releases.installed()
        from unified_cache.engine import flags
        from unified_cache.sizing import sharing

        flags.note_typed_flags(server_args)
        server_args.resolve_once()
        sharing.decide(server_args)


def _after_publish(*_: object, role: str, **__: object) -> None:
    """A process first knows its flags here, long before it loads weights or builds a cache."""
    from sglang.srt.runtime_context import get_memory

    if role not in ("tokenizer", "scheduler") or get_memory().radix_cache_backend != BACKEND:
        return
    try:
        release = releases.installed()
    except ValueError:
        if role == "tokenizer":
            raise
        return  # `_build` refuses it, where SGLang passes a scheduler's error on
    from unified_cache.startup import process

    process.prepare(release, role)


def _build(context: object) -> object:
    cache_class = releases.cache_class()
    from sglang.srt.runtime_context import publish_role

    from unified_cache.startup import process
    from unified_cache.startup.build import build

    if publish_role() == "scheduler":
        process.confirm_scheduler(releases.installed())
    else:
        process.prepare_replay(releases.installed())
    return build(cache_class, context)
