"""Chooses the subpackage for an SGLang, or refuses it. The cache leans on SGLang's internals."""

import logging
import os
from collections.abc import Mapping
from functools import cache
from importlib import import_module

from packaging.version import InvalidVersion, Version

from unified_cache.engine.contract import unmet_overrides, unmet_uses
from unified_cache.releases import common_contract
from unified_cache.settings import StartupError

logger = logging.getLogger(__name__)

OPT_IN_VARIABLE = "UNIFIED_CACHE_ALLOW_UNTESTED_SGLANG"
_FAULTS_SHOWN = 10


def choose(installed: str, tested: Mapping[str, str]) -> str:
    """`tested` gives the subpackage of each tested release."""
    packages = {Version(release): package for release, package in tested.items()}
    remedy = f"Install SGLang {' or '.join(tested)}, or remove --radix-cache-backend."

    def refusal(reason: str) -> StartupError:
        return StartupError(f"SGLang {installed} is not supported: {reason}. {remedy}")

    try:
        version = Version(Version(installed).public)  # "+cu129" only names a build of a release
    except InvalidVersion:
        raise refusal("that is not a version number") from None
    if version in packages:
        return packages[version]
    if version < min(packages):
        raise refusal(f"it is older than {min(packages)}")
    # A post-release repackages its release, so it does not count as a newer one.
    if Version(version.base_version) > max(packages) and os.environ.get(OPT_IN_VARIABLE) != "1":
        raise refusal(f"it is newer than {max(packages)}. To try it, set {OPT_IN_VARIABLE}=1")

    faults = {}
    for release in sorted(packages, reverse=True):
        faults[release] = unmet(packages[release])
        if not faults[release]:
            _warn_once(installed, release)
            return packages[release]
    nearest = min(faults, key=lambda release: len(faults[release]))
    shown = faults[nearest][:_FAULTS_SHOWN]
    if more := len(faults[nearest]) - len(shown):
        shown.append(f"and {more} more")
    raise refusal(f"it differs from {nearest} in what the cache relies on: {'; '.join(shown)}")


def unmet(package: str) -> list[str]:
    """How the installed SGLang falls short of that subpackage's contract."""
    uses = import_module(f"{__package__}.{package}.contract").USES
    if faults := [*unmet_uses(common_contract.USES), *unmet_uses(uses)]:
        return faults  # the cache may not even import
    from sglang.srt.mem_cache.base_prefix_cache import BasePrefixCache

    ours = import_module(f"{__package__}.{package}.cache").UnifiedRadixCache
    return list(unmet_overrides(ours, BasePrefixCache))


@cache
def _warn_once(installed: str, release: Version) -> None:
    logger.warning(
        "unified-cache: SGLang %s is untested. It has the calls that the cache uses in %s, but they"
        " may behave differently. Run `unified-cache verify` against this server.",
        installed,
        release,
    )
