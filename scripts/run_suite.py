"""Choose test files by their register_cpu_ci or register_cuda_ci call, and run them in one pytest.

Options after -- go to pytest. This needs SGLang installed; scripts/test.py sets that up.
"""

from __future__ import annotations

import argparse
import importlib.util
import os
import sys
from collections.abc import Collection
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from bootstrap import ROOT

SUITES = ("unit", "server", "nightly")
TESTS = ROOT / "test" / "registered"
EXACTNESS_TEST = "test_unified_radix_cache_kl_hybrid_bitexact.py"


class Registered(NamedTuple):
    path: Path
    suite: str
    seconds: float


def find_test(name: str, root: Path = TESTS) -> Path:
    (path,) = root.rglob(name)
    return path


def split_pytest_options(arguments: list[str]) -> tuple[list[str], list[str]]:
    """The arguments before and after the first --."""
    end = arguments.index("--") if "--" in arguments else len(arguments)
    return arguments[:end], arguments[end + 1 :]


def installed_sglang() -> Path:
    sglang = importlib.util.find_spec("sglang")
    if sglang is None or sglang.origin is None:
        raise ValueError("SGLang is not installed here. Run scripts/test.py, which sets it up.")
    return Path(sglang.origin).parent


def load_ci_register(sglang: Path) -> ModuleType:
    """SGLang's reader of registrations, without the seconds that importing SGLang takes."""
    path = sglang / "test" / "ci" / "ci_register.py"
    spec = importlib.util.spec_from_file_location("ci_register", path)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def choose_files(
    ci_register: ModuleType,
    suites: Collection[str],
    besides: Collection[Path],
    options: argparse.Namespace,
) -> list[Registered]:
    """The files for the machine in `options`, quick suites first. A bad one is a ValueError."""
    if not 0 <= options.auto_partition_id < options.auto_partition_size:
        raise ValueError("--auto-partition-id must be at least 0 and below --auto-partition-size")
    # Not only test_*.py, or a misnamed file would never run and nobody would notice.
    files = options.root.resolve().rglob("*.py")
    found = sorted(str(path) for path in files if path.name != "conftest.py")
    try:
        registered = ci_register.collect_tests(found)
    except ValueError as error:
        raise ValueError(
            f"{error}\nEach test file calls register_cpu_ci(est_time=SECONDS, suite=SUITE) at its"
            " top level and can run by itself. Shared code belongs in test/support."
        ) from error
    for test in registered:
        if test.effective_suite not in SUITES:
            raise ValueError(
                f"{test.filename} is in the unknown suite {test.effective_suite!r}."
                f" Use one of: {', '.join(SUITES)}."
            )
        if test.nightly and test.effective_suite != "nightly":
            raise ValueError(f"{test.filename} sets nightly=True. Give suite='nightly' instead.")
    named = {str(path.resolve()) for path in besides}
    if unknown := named.difference(found):
        raise ValueError(f"{min(unknown)} is not a test file under {options.root}")
    registered = [test for test in registered if test.backend.name.lower() == options.hw]
    if elsewhere := named.difference(test.filename for test in registered):
        raise ValueError(f"{min(elsewhere)} is not registered for {options.hw}. Change --hw.")

    chosen = {}
    for test in registered:
        if test.effective_suite in suites or test.filename in named:
            if test.disabled is None:
                chosen[test.filename] = test
            else:
                print(f"{test.filename} is disabled: {test.disabled}", file=sys.stderr)
    if not chosen:
        raise ValueError(f"no {options.hw} test matches. Give --suite, or name test files.")
    partition = ci_register.auto_partition(
        list(chosen.values()), options.auto_partition_id, options.auto_partition_size
    )
    partition.sort(key=lambda test: (SUITES.index(test.effective_suite), test.filename))
    return [
        Registered(Path(test.filename), test.effective_suite, test.est_time) for test in partition
    ]


def add_machine_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--hw", choices=("cpu", "cuda"), default="cpu", help="the hardware (default: cpu)")
    add("--auto-partition-size", type=int, default=1, metavar="N", help="split by estimated time")
    add("--auto-partition-id", type=int, default=0, metavar="I", help="run part I, from 0")
    add("--root", type=Path, default=TESTS, help="the folder of tests")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("files", nargs="*", type=Path, help="test files to run besides the suites")
    add("--suite", action="append", default=[], choices=SUITES, help="may be repeated")
    add_machine_options(parser)
    add("--list", action="store_true", help="print the chosen files and stop")
    own_options, pytest_options = split_pytest_options(sys.argv[1:])
    options = parser.parse_args(own_options)
    try:
        ci_register = load_ci_register(installed_sglang())
        tests = choose_files(ci_register, options.suite, options.files, options)
    except (ValueError, SyntaxError) as error:
        sys.exit(f"error: {error}")
    files = [os.path.relpath(test.path) for test in tests]
    if options.list:
        print(*files, sep="\n")
    elif files:
        os.execv(sys.executable, [sys.executable, "-m", "pytest", *files, *pytest_options])
    else:
        print("This partition is empty: there are more partitions than files.")


if __name__ == "__main__":
    main()
