"""Chooses the subpackage for an SGLang, or refuses it. The cache leans on SGLang's internals."""

import logging
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from packaging.version import InvalidVersion, Version

from unified_cache.engine.contract import unmet_overrides, unmet_uses
from unified_cache.settings import StartupError, read_variables

logger = logging.getLogger(__name__)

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
    # A build from a checkout without tags calls itself 0.0.0.dev1, whatever its age.
    is_unnumbered = version.base_version == "0.0.0"
    if version < min(packages) and not is_unnumbered:
        raise refusal(f"it is older than {min(packages)}")
    # A post-release repackages its release, so it does not count as a newer one.
    is_newer = Version(version.base_version) > max(packages)
    if (is_newer or is_unnumbered) and not read_variables().allow_untested_sglang:
        doubt = f"it is newer than {max(packages)}" if is_newer else "it has no release number"
        raise refusal(f"{doubt}. To try it, set UNIFIED_CACHE_ALLOW_UNTESTED_SGLANG=1")

    faults = {}
    for release in sorted(packages, reverse=True):
        faults[release] = unmet(packages[release], tested)
        if not faults[release]:
            _warn_once(installed, release)
            return packages[release]
    nearest = min(faults, key=lambda release: len(faults[release]))
    shown = faults[nearest][:_FAULTS_SHOWN]
    if more := len(faults[nearest]) - len(shown):
        shown.append(f"and {more} more")
    raise refusal(f"it differs from {nearest} in what the cache relies on: {'; '.join(shown)}")


def unmet(package: str, tested: Mapping[str, str]) -> list[str]:
    """How the installed SGLang falls short of that subpackage's contract."""
    if faults := list(unmet_uses(latest(f"{__package__}.{{}}.contract", package, tested).USES)):
        return faults  # our other modules may not even import
    from sglang.srt.mem_cache.base_prefix_cache import BasePrefixCache

    from unified_cache.engine import hooks

    required = (job for job in hooks.of_release(package).values() if job.is_required)
    faults = [f"{target} is missing" for job in required for target in hooks.missing_targets(job)]
    ours = latest(f"{__package__}.{{}}.cache", package, tested).UnifiedRadixCache
    return [*faults, *unmet_overrides(ours, BasePrefixCache)]


def latest(pattern: str, package: str, tested: Mapping[str, str]) -> ModuleType:
    """Import `pattern` for that release, or else for the nearest one before it that has it."""
    packages = list(tested.values())
    names = map(pattern.format, reversed(packages[: packages.index(package) + 1]))
    return import_module(next(filter(find_spec, names)))


@cache
def _warn_once(installed: str, release: Version) -> None:
    logger.warning(
        "unified-cache: SGLang %s is untested. It has the calls that the cache uses in %s, but they"
        " may behave differently. Run `unified-cache verify` against this server.",
        installed,
        release,
    )
