"""Offers the cache to SGLang, whichever release is installed."""

from unified_cache.names import BACKEND, OWN_POLICIES
from unified_cache.releases import cache_class


def register() -> None:
    """Make the cache selectable. SGLang swallows errors raised here, so checks wait for `build`."""
    from sglang.srt.mem_cache import registry

    if registry.get_radix_cache_factory(BACKEND) is not None:
        return
    registry.register_radix_cache_backend(BACKEND, _build)

    from sglang.srt.arg_groups.choices import add_radix_eviction_policy_choices

    add_radix_eviction_policy_choices(OWN_POLICIES)


def _build(context: object) -> object:
    cache = cache_class()  # refuses an unknown SGLang before we import anything else from it

    from unified_cache.adapter.factory import build

    return build(cache, context)
