"""What each of a server's processes does as soon as it knows its flags.

It imports little, since the launching process must not load the scheduler's GPU code.
"""

from collections.abc import Iterator
from contextlib import suppress

from sglang.srt.runtime_context import get_device

from unified_cache.engine import hooks
from unified_cache.settings import StartupError, share_tenant_key

_prepared: set[str] = set()


def prepare(release: str, process: str) -> None:
    """`process` is "tokenizer" in the one that launches the others. Only that one raises."""
    jobs = [job for job in hooks.of_release(release).values() if job.process == process]
    if process == "tokenizer":
        if reasons := list(reasons_in_the_launcher()):
            raise StartupError(" ".join(reasons))
        share_tenant_key()
        hooks.install(jobs)
    else:
        # A scheduler that fails this early tells no other process, and a data-parallel launch would
        # hang. So `confirm_scheduler` raises the error, from within SGLang's own handler.
        for job in jobs:
            with suppress(StartupError):
                hooks.install([job])
    _prepared.add(process)


def confirm_scheduler(release: str) -> None:
    """Raise `StartupError` unless every required hook is in place. Call it before the weights load,
    and again as the cache is built, since SGLang settles some flags only then.
    """
    if "scheduler" not in _prepared:
        raise StartupError(
            "SGLang did not run our hook on sglang.srt.runtime_context.publish, which installs all"
            " the others. Without them, tenants would share hits. Look above for 'Failed to apply"
            " hooks', and install a tested release of SGLang."
        )
    jobs = hooks.of_release(release).values()
    hooks.install(job for job in jobs if job.process == "scheduler" and job.is_required)


def prepare_replay(release: str) -> None:
    jobs = hooks.of_release(release).values()
    hooks.install(job for job in jobs if job.in_replays)


def reasons_in_the_launcher() -> Iterator[str]:
    """No scheduler could give these, since it would never load the plugin."""
    if get_device().use_ray:
        yield (
            "--use-ray is not supported: SGLang loads no plugin in Ray's workers."
            " Remove it, or --radix-cache-backend."
        )
