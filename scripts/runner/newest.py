"""Try the cache on a release of SGLang that it may never have seen, and say what broke."""

from __future__ import annotations

import os
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from xml.etree import ElementTree

from bootstrap import ROOT, TESTED_SGLANG, prepare, python_of, uninstallable
from run_suite import EXACTNESS_TEST, find_test

# From the cheapest to the dearest. A failure in one usually explains those in the next.
CHECKS = {
    "Contract": "test_release_check.py",
    "Surface": "test_cache_surface.py",
    "Bit-exact": EXACTNESS_TEST,
}
_CAUSES_SHOWN = 4
_CHARACTERS_SHOWN = 700


@dataclass
class Outcome:
    passed: int = 0
    causes: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """Each error message, and the tests that failed with it."""


def check(version: str, pytest_options: Sequence[str]) -> int:
    """Set the release up with its own dependencies, run the checks, and return the exit code."""
    try:
        env = prepare(version, own_dependencies=True)
    except SystemExit as failure:
        if isinstance(failure.code, str):
            _publish(f"## SGLang {version}: not installed\n\n{_quote(failure.code)}")
        raise
    env["UNIFIED_CACHE_ALLOW_UNTESTED_SGLANG"] = "1"
    outcomes = {
        name: run_check(find_test(file), env, pytest_options) for name, file in CHECKS.items()
    }
    _publish(summary(version, outcomes, uninstallable(env)))
    return int(any(outcome.causes for outcome in outcomes.values()))


def run_check(file: Path, env: Mapping[str, str], pytest_options: Sequence[str] = ()) -> Outcome:
    """In a pytest of its own, so that a file that cannot be imported hides no other's result."""
    with TemporaryDirectory() as folder:
        report = Path(folder, "junit.xml")
        command = [python_of(env), "-m", "pytest", f"--junitxml={report}", "--tb=short", str(file)]
        with subprocess.Popen([*command, *pytest_options], cwd=ROOT, env=env) as pytest:
            try:
                code = pytest.wait()
            except KeyboardInterrupt:
                pytest.wait()  # it got the Ctrl-C too, and has servers to stop
                sys.exit(130)
        cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []

    outcome = Outcome()
    for case in cases:
        if faults := [*case.iter("failure"), *case.iter("error")]:
            outcome.causes[_cause(faults[0])].append(case.get("name", ""))
        elif case.find("skipped") is None:
            outcome.passed += 1
    if not outcome.causes and (code or not outcome.passed):
        what = f"pytest exited with {code}" if code else "no test ran"
        outcome.causes[f"{what}; see the log."].append(file.name)
    return outcome


def summary(version: str, outcomes: Mapping[str, Outcome], lacking: Sequence[str]) -> str:
    """Markdown that reads well as plain text too."""
    broken = [name for name, outcome in outcomes.items() if outcome.causes]
    verdict = f"broken ({', '.join(broken).lower()})" if broken else "nothing broke"
    known = "" if version in TESTED_SGLANG else ", which is not a tested release"
    lines = [f"## SGLang {version}{known}: {verdict}", ""]
    for name, outcome in outcomes.items():
        failed = sum(map(len, outcome.causes.values()))
        lines.append(f"- {name} (`{CHECKS[name]}`): {outcome.passed} passed, {failed} failed")
    if lacking:
        lines += ["", "These requirements of the release could not be installed:", ""]
        lines += [f"- `{requirement}`" for requirement in lacking]
    for name in broken:
        lines += ["", f"### {name}"]
        causes = sorted(outcomes[name].causes.items(), key=lambda cause: -len(cause[1]))
        for message, (first, *others) in causes[:_CAUSES_SHOWN]:
            more = f" and {len(others)} more" if others else ""
            lines += ["", f"`{first}`{more}:", "", _quote(message)]
        if hidden := causes[_CAUSES_SHOWN:]:
            lines += ["", f"Other errors, which are in the log: {len(hidden)}."]
    return "\n".join(lines)


def _cause(fault: ElementTree.Element) -> str:
    """The last exception's message up to its first blank line, after which a server's log comes."""
    blocks = re.findall(r"(?:^E(?: .*)?\n?)+", fault.text or "", re.MULTILINE)
    message = re.sub(r"(?m)^E {0,3}", "", blocks[-1]) if blocks else fault.get("message", "")
    message = re.split(r"\n\s*\n", message)[0].strip()
    return message if len(message) <= _CHARACTERS_SHOWN else f"{message[:_CHARACTERS_SHOWN]} ..."


def _quote(message: str) -> str:
    return "\n".join(f"    {line}" for line in message.splitlines())


def _publish(text: str) -> None:
    print(f"\n{text}")
    if job_summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        with open(job_summary, "a") as file:
            print(text, file=file)
