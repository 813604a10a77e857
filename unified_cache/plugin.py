"""The entry point that SGLang calls in each of its processes."""

from contextlib import suppress

from unified_cache.names import BACKEND, OWN_POLICIES
from unified_cache.releases import cache_class, module


def register() -> None:
    """Make the cache selectable. SGLang swallows errors raised here, so checks wait for `build`."""
    from sglang.srt.mem_cache import registry

    if registry.get_radix_cache_factory(BACKEND) is not None:
        return
    registry.register_radix_cache_backend(BACKEND, _build)

    from sglang.srt.arg_groups.choices import add_radix_eviction_policy_choices

    add_radix_eviction_policy_choices(OWN_POLICIES)

    from sglang.srt.plugins.hook_registry import HookRegistry

    HookRegistry.register("sglang.srt.runtime_context.publish", _after_publish)


def _after_publish(*_: object, role: str, **__: object) -> None:
    """The pools are sized before the cache is built. A process first knows its flags here."""
    from sglang.srt.runtime_context import get_memory

    if role == "tokenizer" and get_memory().radix_cache_backend == BACKEND:
        module("contract")  # refuses an unknown SGLang before we import anything else from it

        from unified_cache.engine import salts
        from unified_cache.settings import StartupError
        from unified_cache.startup import refusals

        if reasons := refusals.reasons_in_the_launcher():
            raise StartupError(" ".join(reasons))
        salts.read_from_requests()
        with suppress(Exception):  # a scheduler refuses a bad setting
            from unified_cache import settings

            settings.share_key()  # before the replicas start
            if settings.explains():
                from unified_cache.metrics import explanation

                explanation.receive_with_replies()
    elif role == "scheduler" and get_memory().radix_cache_backend == BACKEND:
        with suppress(Exception):  # `build` refuses such an SGLang, or says that nothing was sized
            cache = cache_class()
            module("sizing").install()

            from unified_cache.startup import preflight

            preflight.install(cache)


def _build(context: object) -> object:
    cache = cache_class()  # refuses an unknown SGLang before we import anything else from it

    from sglang.srt.runtime_context import publish_role

    from unified_cache.engine import salts
    from unified_cache.startup.build import build

    if publish_role() == "scheduler":
        module("retraction").install(context)
        salts.give_to_requests()
    return build(cache, context)
