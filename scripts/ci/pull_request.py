"""A pull request, as it was when a command arrived. Its files are read as data and never run."""

import base64
from typing import Any
from urllib.parse import quote as quote_url

from ci.commands import Refusal
from ci.github import GitHub

ALLOWED_USERS = ".github/slash-command-users.txt"
LABEL = "run-ci"

_FOLDER, _FILES, _LINK = ("040000",), ("100644", "100755"), "120000"
_FAILED = ("failure", "timed_out", "cancelled")


class PullRequest:
    def __init__(self, github: GitHub, number: int) -> None:
        self._github = github
        self._number = number
        self._pull = github.get(f"pulls/{number}")
        self.head: str = self._pull["head"]["sha"]

    def check_may_run(self, login: str, commented_at: str) -> None:
        """Refuse unless this person may run this head commit."""
        if not (self._has_write_access(login) or login.lower() in self._allowed_users()):
            raise Refusal(
                f"`{login}` has no write access and is not in `{ALLOWED_USERS}` on the base branch."
            )
        if self._pull["state"] != "open":
            raise Refusal("This pull request is closed.")
        source = self._pull["head"]["repo"]
        if source is None:
            raise Refusal("The fork that this pull request came from is gone.")
        # Otherwise its author could swap the code while the command waits for a runner.
        is_fork = source["id"] != self._pull["base"]["repo"]["id"]
        if is_fork and (source["pushed_at"] or "") >= commented_at:
            raise Refusal("The fork was pushed to after this comment. Look again, then repeat it.")

    def read(self, path: str) -> bytes:
        """A file of the head commit. This walks git's trees, as the contents API follows links."""
        sha, parts = self.head, path.split("/")
        for depth, part in enumerate(parts, 1):
            entries = self._github.get(f"git/trees/{sha}")["tree"]
            entry: dict[str, str] = next((e for e in entries if e["path"] == part), {})
            if entry.get("mode") == _LINK:
                raise Refusal(f"`{'/'.join(parts[:depth])}` is a symbolic link.")
            if entry.get("mode") not in (_FILES if depth == len(parts) else _FOLDER):
                raise Refusal(f"`{path}` is not a file of {self.head}.")
            sha = entry["sha"]
        return base64.b64decode(self._github.get(f"git/blobs/{sha}")["content"])

    def is_labelled(self) -> bool:
        return any(label["name"] == LABEL for label in self._pull["labels"])

    def label(self) -> None:
        self._github.post(f"issues/{self._number}/labels", labels=[LABEL])

    def latest_runs(self) -> list[Any]:
        """Each workflow's last run on the head commit. Other events' runs may hold secrets."""
        runs = self._github.each(
            "actions/runs", "workflow_runs", head_sha=self.head, event="pull_request"
        )
        oldest_first = sorted(runs, key=lambda run: run["run_number"])
        return list({run["workflow_id"]: run for run in oldest_first}.values())

    def rerun_if_failed(self, run: Any) -> bool:
        if failed := run["conclusion"] in _FAILED:
            self._github.post(f"actions/runs/{run['id']}/rerun-failed-jobs")
        return failed

    def _has_write_access(self, login: str) -> bool:
        access = self._github.find(f"collaborators/{quote_url(login, safe='')}/permission")
        return access is not None and access["permission"] in ("admin", "write")

    def _allowed_users(self) -> set[str]:
        branch = f"refs/heads/{self._pull['base']['ref']}"
        file = self._github.find(f"contents/{ALLOWED_USERS}", ref=branch)
        text = base64.b64decode(file["content"]).decode(errors="replace") if file else ""
        return {line.partition("#")[0].strip().lower() for line in text.splitlines()}
