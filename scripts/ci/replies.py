"""The replies that read the same on GitHub and in a terminal."""

from collections.abc import Sequence
from dataclasses import dataclass

from ci.commands import RERUN_TEST


@dataclass(frozen=True)
class Result:
    test: str
    hardware: str
    passed: bool
    detail: str


def refused(reason: Exception) -> str:
    return f"Nothing was run. {reason}"


def tested(where: str, results: Sequence[Result]) -> str:
    verdict = "passed" if all(result.passed for result in results) else "did not pass"
    rows = [f"| `{result.test}` | {result.hardware} | {result.detail} |" for result in results]
    header = ["| Test | Runner | Result |", "|---|---|---|"]
    return "\n".join([f"`{RERUN_TEST}` **{verdict}** on {where}.", "", *header, *rows])
