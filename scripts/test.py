"""Set up the checkout's environment, then run the linters and the tests.

Options after -- go to pytest. The SGLang releases are tested side by side if the machine has room.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from contextlib import ExitStack
from tempfile import TemporaryFile

from bootstrap import PYTHON, ROOT, TESTED_SGLANG, prepare
from run_suite import SUITES, add_machine_options, split_pytest_options

LINTERS = (["ruff", "check"], ["ruff", "format", "--check"], ["mypy"])
# A server takes long to start, so by default the later SGLang releases run only this one.
EXACTNESS_TEST = (
    "test/registered/radix_cache/unified_radix_tree/test_unified_radix_cache_kl_hybrid_bitexact.py"
)
BYTES_PER_RELEASE = 7 << 30

Step = tuple[str, list[str], dict[str, str]]
"""A title, Python's arguments and the environment."""


def select_tests(sglang: str, suites: list[str] | None, hardware: str) -> list[str]:
    """The arguments of run_suite.py for one SGLang release."""
    if suites:
        return [f"--suite={suite}" for suite in suites]
    if sglang == TESTED_SGLANG[0] or hardware == "cuda":
        return ["--suite=unit", "--suite=server"]
    return ["--suite=unit", EXACTNESS_TEST]


def run(*steps: Step) -> None:
    """Run the steps at once. The first prints as it goes, and each other one when it has ended."""
    failure = 0
    with ExitStack() as stack:  # after a Ctrl-C too, it waits for the steps to stop their servers
        logs = [None, *(stack.enter_context(TemporaryFile("w+b")) for _ in steps[1:])]
        processes = [
            stack.enter_context(
                subprocess.Popen([PYTHON, *arguments], cwd=ROOT, env=env, stdout=log, stderr=log)
            )
            for (_, arguments, env), log in zip(steps, logs, strict=True)
        ]
        for (title, _, _), process, log in zip(steps, processes, logs, strict=True):
            print(f"\n== {title}", flush=True)
            try:
                failure = process.wait() or failure
            except KeyboardInterrupt:
                sys.exit(130)
            if log is not None:
                log.seek(0)
                print(log.read().decode(errors="replace"), end="", flush=True)
    if failure:
        sys.exit(failure)


def has_room_for(releases: int) -> bool:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return len(os.sched_getaffinity(0)) >= releases and memory >= releases * BYTES_PER_RELEASE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--suite",
        action="append",
        choices=SUITES,
        help="run this suite; may be repeated (default: unit and server)",
    )
    parser.add_argument(
        "--sglang",
        metavar="VERSION",
        help=f"test on this SGLang release only (default: {' and '.join(TESTED_SGLANG)})",
    )
    parser.add_argument("--no-lint", action="store_true", help="skip ruff and mypy")
    add_machine_options(parser)
    own_options, pytest_options = split_pytest_options(sys.argv[1:])
    options = parser.parse_args(own_options)

    # The later releases are installed without their GPU kernels.
    default_versions = TESTED_SGLANG[:1] if options.hw == "cuda" else TESTED_SGLANG
    versions = [options.sglang] if options.sglang else default_versions
    machine = [
        f"--hw={options.hw}",
        f"--auto-partition-size={options.auto_partition_size}",
        f"--auto-partition-id={options.auto_partition_id}",
    ]
    envs = {version: prepare(version) for version in versions}
    if not options.no_lint:
        for linter in LINTERS:
            run((" ".join(linter), ["-m", *linter], envs[versions[0]]))
    steps = []
    for version, env in envs.items():
        tests = [*select_tests(version, options.suite, options.hw), *machine, "--", *pytest_options]
        steps.append((f"SGLang {version}", ["scripts/run_suite.py", *tests], env))
    # A nightly test may start several servers.
    if has_room_for(len(steps)) and "nightly" not in (options.suite or ()):
        run(*steps)
    else:
        for step in steps:
            run(step)


if __name__ == "__main__":
    main()
