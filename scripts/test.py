"""Set up the checkout's environment, then run the linters and the tests on all cores.

Options after -- go to pytest.
"""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path

from bootstrap import ROOT, TESTED_SGLANG, newest_sglang, prepare, site_packages
from run_suite import (
    EXACTNESS_TEST,
    SUITES,
    Registered,
    add_machine_options,
    choose_files,
    find_test,
    load_ci_register,
    split_pytest_options,
)
from runner import newest, workers
from runner.workers import Job

LINTERS = (["ruff", "check"], ["ruff", "format", "--check"], ["mypy"])
WITHOUT_SGLANG = "\npytestmark = pytest.mark.without_sglang\n"

SetUp = Callable[[], dict[str, str]]


def plan(options: argparse.Namespace, pytest_options: Sequence[str]) -> list[Job]:
    """The jobs in the order in which to start them. Sets up the first release."""
    # The later releases are installed without their GPU kernels.
    default_versions = TESTED_SGLANG[:1] if options.hw == "cuda" else TESTED_SGLANG
    versions = [options.sglang] if options.sglang else default_versions
    own_dependencies = options.own_dependencies or "nightly" in (options.suite or ())
    set_ups = {v: cache(partial(prepare, v, own_dependencies=own_dependencies)) for v in versions}
    first = set_ups[versions[0]]
    ci_register = load_ci_register(site_packages(first()) / "sglang")

    def job(title: str, set_up: SetUp, tests: list[Registered]) -> list[Job]:
        # The long files start first, so that the workers end together.
        tests.sort(key=lambda test: 0 if test.suite == "unit" else -test.seconds)
        files = {str(test.path): test.seconds for test in tests}
        return [Job(title, set_up, pytest_options, files)] if files else []

    releases: list[Job] = []
    once: dict[Path, Registered] = {}
    for version, set_up in set_ups.items():
        suites, named = _selection(version, options)
        tests = choose_files(ci_register, suites, named, options)
        once |= {test.path: test for test in tests if WITHOUT_SGLANG in test.path.read_text()}
        releases += job(f"SGLang {version}", set_up, [t for t in tests if t.path not in once])
    rest = job("no SGLang", partial(_without_sglang, first), list(once.values()))
    linters = [Job(" ".join(linter[:2]), first, ["-m", *linter]) for linter in LINTERS]
    # The longest job starts at once. The linters come next, since they are the first to fail.
    return [*releases[:1], *([] if options.no_lint else linters), *rest, *releases[1:]]


def _selection(sglang: str, options: argparse.Namespace) -> tuple[list[str], list[Path]]:
    """The suites for one release, and the files besides them."""
    if options.suite:
        return options.suite, []
    if sglang == TESTED_SGLANG[0] or options.hw == "cuda":
        return ["unit", "server"], []
    return ["unit"], [find_test(EXACTNESS_TEST, options.root)]  # a server takes long to start


def _without_sglang(set_up: SetUp) -> dict[str, str]:
    env = set_up()
    paths = [str(ROOT / "test" / "without_sglang"), env.get("PYTHONPATH")]
    return {**env, "PYTHONPATH": os.pathsep.join(filter(None, paths))}


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--suite",
        action="append",
        choices=SUITES,
        help="run this suite; may be repeated (default: unit and server)",
    )
    add(
        "--sglang",
        metavar="VERSION",
        help=f"test on this SGLang release only (default: {' and '.join(TESTED_SGLANG)})",
    )
    add(
        "--own-dependencies",
        action="store_true",
        help=f"install each release with its own dependencies, and not over {TESTED_SGLANG[0]}'s"
        " (10 GB each; the nightly suite always does)",
    )
    add(
        "--newest",
        action="store_true",
        help="only say what breaks on SGLang's newest release, or on the one given with --sglang",
    )
    add("--no-lint", action="store_true", help="skip ruff and mypy")
    add("--jobs", type=int, metavar="N", help="workers (default: one per core and 7 GiB)")
    add_machine_options(parser)
    options = parser.parse_args(arguments)
    if options.jobs is None:
        options.jobs = 1 if options.hw == "cuda" else workers.room_for_workers()
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    if options.newest and (options.suite or options.hw != "cpu" or options.auto_partition_size > 1):
        parser.error(
            "--newest runs its own three files on the CPU: give no suite, --hw or partition"
        )
    return options


def main() -> int:
    own_options, pytest_options = split_pytest_options(sys.argv[1:])
    options = parse(own_options)
    if options.newest:
        return newest.check(options.sglang or newest_sglang(), pytest_options)
    try:
        jobs = plan(options, pytest_options)
    except (ValueError, SyntaxError) as error:
        sys.exit(f"error: {error}")
    return workers.run(jobs, options.jobs)


if __name__ == "__main__":
    sys.exit(main())
