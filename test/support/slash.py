"""Run the slash commands' handler as a workflow does, and the lines that it must refuse."""

import json
import sys

from support.commands import ROOT, run
from support.github import NUMBER, REPOSITORY, TOKEN

GOOD = "test/registered/cache/test_good.py"
SOURCE = "register_cpu_ci = dict\nregister_cpu_ci(est_time=1, suite='unit')\n"

SHELL_SYNTAX = [
    f"{GOOD}; touch planted",
    f"{GOOD} && touch planted",
    f"{GOOD}::$(touch${{IFS}}planted)",
    f"{GOOD}::`id`",
    f"{GOOD}>planted",
    "test/registered/cache/test_*.py",
]
NOT_A_REGISTERED_PATH = [
    "test/test_outside.py",
    "test/registered/../test_outside.py",
    "test/registered_too/test_good.py",
    f"/{GOOD}",
    f"{GOOD} -p planted",
    f"--rootdir={GOOD}",
    f"@{GOOD}",
    "test/registered/%2e%2e/test_outside.py",
    f"{GOOD}::A.b.c",
]


class Workflow:
    def __init__(self, github, folder):
        self.folder = folder
        self.env = {
            "PYTHONPATH": str(ROOT / "scripts"),
            "GITHUB_API_URL": github.url,
            "GITHUB_REPOSITORY": REPOSITORY,
            "GITHUB_TOKEN": TOKEN,
            "GITHUB_RUN_ID": "5",
            "GITHUB_EVENT_PATH": str(folder / "event.json"),
            "GITHUB_OUTPUT": str(folder / "output"),
            "CPU_RUNNER": "small",
        }

    def step(self, name, **event):
        event = {"action": "created", "issue": {"number": NUMBER, "pull_request": {}}, **event}
        (self.folder / "event.json").write_text(json.dumps(event))
        # -S leaves it the standard library alone, as on the runner.
        done = run(sys.executable, "-S", "-m", "ci.handler", name, env=self.env, cwd=self.folder)
        assert "Traceback" not in done.stderr
        assert TOKEN not in done.stdout + done.stderr
        return done

    def comment(self, body, by="maintainer", **event):
        comment = {"body": body, "user": {"login": by}, "created_at": "2026-01-01T10:00:00Z"}
        return self.step("accept", comment=comment, **event)

    def outputs(self):
        file = self.folder / "output"
        lines = file.read_text().splitlines() if file.exists() else []
        return dict(line.split("=", 1) for line in lines)
