"""Set up the checkout's environment, then run the linters and the tests.

Options after -- go to pytest. The first step that fails ends the run.
"""

from __future__ import annotations

import argparse
import subprocess
import sys

from bootstrap import PYTHON, ROOT, TESTED_SGLANG, prepare
from run_suite import SUITES, add_machine_options, split_pytest_options

LINTERS = (["ruff", "check"], ["ruff", "format", "--check"], ["mypy"])
# A server takes long to start, so by default the later SGLang releases run only this one.
EXACTNESS_TEST = (
    "test/registered/radix_cache/unified_radix_tree/test_unified_radix_cache_kl_hybrid_bitexact.py"
)


def select_tests(sglang: str, suites: list[str] | None, hardware: str) -> list[str]:
    """The arguments of run_suite.py for one SGLang release."""
    if suites:
        return [f"--suite={suite}" for suite in suites]
    if sglang == TESTED_SGLANG[0] or hardware == "cuda":
        return ["--suite=unit", "--suite=server"]
    return ["--suite=unit", EXACTNESS_TEST]


def run(title: str, arguments: list[str], env: dict[str, str]) -> None:
    print(f"\n== {title}", flush=True)
    with subprocess.Popen([PYTHON, *arguments], cwd=ROOT, env=env) as step:
        try:
            step.wait()
        except KeyboardInterrupt:
            step.wait()  # it got the Ctrl-C too, and has servers to stop
            sys.exit(130)
    if step.returncode:
        sys.exit(step.returncode)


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
            run(" ".join(linter), ["-m", *linter], envs[versions[0]])
    for version, env in envs.items():
        tests = [*select_tests(version, options.suite, options.hw), *machine]
        run(f"SGLang {version}", ["scripts/run_suite.py", *tests, "--", *pytest_options], env)


if __name__ == "__main__":
    main()
