"""One of several pytests that share a list of files: `claims.py FOLDER [pytest's arguments]`.

Each collects all the files, and runs those that it is the first to claim. So SGLang is imported
once for each process, and a process that is done early takes more files.
"""

import sys
from collections import defaultdict
from pathlib import Path

import pytest


class Claims:
    """A claim is a file in the folder, named after the test file's place among the arguments."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        if session.testsfailed or session.config.option.collectonly:
            return None  # pytest's own loop reports the errors of collection, and runs nothing
        tests = defaultdict(list)
        for test in session.items:
            tests[test.path.resolve()].append(test)
        for place, file in enumerate(session.config.args):
            if self._claim(place):
                _run(session, tests[Path(file).resolve()])
        return True

    def _claim(self, place: int) -> bool:
        try:
            (self._folder / str(place)).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True


def _run(session: pytest.Session, tests: list[pytest.Item]) -> None:
    # With no next test, pytest ends the file's fixtures, and so its servers.
    for test, following in zip(tests, [*tests[1:], None], strict=False):
        test.ihook.pytest_runtest_protocol(item=test, nextitem=following)
        if session.shouldfail:
            raise session.Failed(session.shouldfail)
        if session.shouldstop:
            raise session.Interrupted(session.shouldstop)


if __name__ == "__main__":
    folder, *arguments = sys.argv[1:]
    # The default style shows a percentage of all the files, which no one process reaches.
    arguments += ["--override-ini=console_output_style=classic"]
    sys.exit(pytest.main(arguments, plugins=[Claims(Path(folder))]))
