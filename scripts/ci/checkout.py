"""Run the tests that a command names, in a checkout: a contributor's, or a runner's."""

import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from xml.etree import ElementTree

from ci.commands import Refusal, Target, quote
from ci.registration import hardware_of
from ci.replies import Result

_OUTCOMES = {"failure": "failed", "error": "failed", "skipped": "skipped"}


def check(root: Path, target: Target) -> str:
    """Refuse what GitHub would refuse. Returns the hardware that the file registers for."""
    path = Path(target.path)
    for part in (path, *path.parents[:-1]):
        if (root / part).is_symlink():
            raise Refusal(f"`{part}` is a symbolic link.")
    try:
        source = (root / path).read_bytes()
    except OSError:
        raise Refusal(f"`{path}` is not a file of this checkout.") from None
    return hardware_of(target.path, source)


def run(root: Path, target: Target, hardware: str, python: str, env: Mapping[str, str]) -> Result:
    """pytest writes to standard error, which leaves standard output to the reply."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "junit.xml")
        command = [python, "-m", "pytest", f"--junitxml={report}", target.node_id]
        with subprocess.Popen(command, cwd=root, env=env, stdout=sys.stderr) as pytest:
            try:
                code = pytest.wait()
            except KeyboardInterrupt:
                pytest.wait()  # it got the Ctrl-C too, and has servers to stop
                raise
        cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
    counts = Counter(_outcome(case) for case in cases)
    detail = ", ".join(f"{count} {name}" for name, count in sorted(counts.items())) or "no test ran"
    reasons = {skip.get("message", "") for case in cases for skip in case.iter("skipped")}
    if reasons:
        detail += f" ({', '.join(map(quote, sorted(reasons)))})"
    if code and not counts["failed"]:
        detail += f"; pytest exited with {code}"
    # pytest is content when everything skips, as on a runner that has lost its GPU.
    return Result(str(target), hardware, code == 0 and counts["passed"] > 0, detail)


def _outcome(case: ElementTree.Element) -> str:
    return next((_OUTCOMES[child.tag] for child in case if child.tag in _OUTCOMES), "passed")
