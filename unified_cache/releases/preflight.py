"""The hook that refuses a launch before the weights load, which can take many minutes."""

import logging
from collections.abc import Callable

from sglang.srt.runtime_context import get_memory

from unified_cache.engine.objects import SglangObject
from unified_cache.releases import cache_class, installed
from unified_cache.settings import StartupError
from unified_cache.startup.process import confirm_scheduler
from unified_cache.startup.refusals import reasons_from_config
from unified_cache.storage.identity.model_files import note_files_before_loading

logger = logging.getLogger(__name__)


def before_loading(load: Callable[..., object], scheduler: SglangObject) -> object:
    confirm_scheduler(installed())
    try:
        reasons = reasons_from_config(scheduler.model_config, cache_class().refusals)
    except Exception:  # a config can be odd in any way, and `build` asks most of this again
        logger.warning("unified-cache: could not check the model's config.", exc_info=True)
        reasons = []
    if reasons:
        raise StartupError(" ".join(reasons))
    if get_memory().enable_hierarchical_cache:  # a store may be attached later
        note_files_before_loading()
    return load(scheduler)
