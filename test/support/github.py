"""A server on loopback that answers as GitHub's REST documentation says, for one pull request."""

import base64
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit

REPOSITORY = "octo/cache"
NUMBER = 12
TOKEN = "token-for-tests"
HEAD = "a" * 40
NOT_FOUND = 404, {"message": "Not Found"}


class Link(str):
    """A symbolic link, in `FakeGitHub.files`."""


class FakeGitHub:
    def __init__(self):
        self.url = ""
        self.permissions = {"maintainer": "write", "owner": "admin", "reader": "read"}
        self.pull = {
            "state": "open",
            "labels": [],
            "head": {"sha": HEAD, "repo": {"id": 2, "pushed_at": "2026-01-01T09:00:00Z"}},
            "base": {"ref": "release/1", "repo": {"id": 1}},
        }
        self.files = {}
        """Of the head commit, by path."""
        self.base_files = {}
        self.runs, self.jobs = [], []
        self.answers = {}
        """A (status, body, headers) to give instead, by the end of the path."""
        self.paths, self.comments, self.restarted = [], [], []
        self._objects = [""]

    def answer(self, method, target, authorization, body):
        url = urlsplit(target)
        self.paths.append(url.path)
        if authorization != f"Bearer {TOKEN}":
            return 401, {"message": "Bad credentials"}
        for ending, answer in self.answers.items():
            if url.path.endswith(ending):
                return answer
        # GitHub's own links name a repository by its id.
        path = re.sub(rf"^/(repos/{REPOSITORY}|repositories/1)/", "", url.path)
        query = dict(parse_qsl(url.query))
        match method, *path.split("/"):
            case "GET", "pulls", number if int(number) == NUMBER:
                return 200, self.pull
            case "GET", "collaborators", login, "permission" if login in self.permissions:
                return 200, {"permission": self.permissions[login]}
            case "GET", "contents", *parts:
                on_base = query.get("ref", "").removeprefix("refs/heads/") == "release/1"
                return _file((self.base_files if on_base else self.files).get("/".join(parts)))
            case "GET", "git", "trees", sha:
                return self._tree("" if sha == HEAD else self._objects[int(sha, 16)])
            case "GET", "git", "blobs", sha:
                return _file(self.files[self._objects[int(sha, 16)]])
            case "GET", "actions", "runs":
                filters = {key: query[key] for key in ("head_sha", "event") if key in query}
                runs = [run for run in self.runs if filters.items() <= run.items()]
                return self._page(path, query, "workflow_runs", runs)
            case "GET", "actions", "runs", _, "jobs":
                last = max((job["run_attempt"] for job in self.jobs), default=1)
                first = 1 if query.get("filter") == "all" else last
                jobs = [job for job in self.jobs if job["run_attempt"] >= first]
                return self._page(path, query, "jobs", jobs)
            case "POST", "actions", "runs", run, "rerun-failed-jobs":
                self.restarted.append(int(run))
                return 201, None
            case "POST", "issues", number, "comments" if int(number) == NUMBER:
                self.comments.append(body["body"])
                return 201, body
            case "POST", "issues", number, "labels" if int(number) == NUMBER:
                self.pull["labels"] += [{"name": name} for name in body["labels"]]
                return 200, self.pull["labels"]
        return NOT_FOUND

    def _tree(self, folder):
        inside = (path.removeprefix(folder) for path in self.files if path.startswith(folder))
        entries = []
        for name in {path.partition("/")[0] for path in inside}:
            content = self.files.get(folder + name)
            mode = {type(None): "040000", Link: "120000", str: "100644"}[type(content)]
            self._objects.append(folder + name + ("/" if content is None else ""))
            entries.append({"path": name, "mode": mode, "sha": f"{len(self._objects) - 1:040x}"})
        return 200, {"tree": entries, "truncated": False}

    def _page(self, path, query, key, items):
        size, page = min(int(query.get("per_page", 30)), 100), int(query.get("page", 1))
        neighbours = {"prev": page - 1, "next": page + 1 if page * size < len(items) else 0}
        links = [
            f'<{self.url}/repositories/1/{path}?{urlencode(query | {"page": other})}>; rel="{name}"'
            for name, other in neighbours.items()
            if other
        ]
        body = {"total_count": len(items), key: items[(page - 1) * size : page * size]}
        return 200, body, {"Link": ", ".join(links)} if links else {}


def _file(text):
    if text is None:
        return NOT_FOUND
    return 200, {"encoding": "base64", "content": base64.encodebytes(text.encode()).decode()}


@contextmanager
def serve_github():
    github = FakeGitHub()

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            sent = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "null")
            answer = github.answer(self.command, self.path, self.headers["Authorization"], sent)
            status, body, headers = (*answer, {})[:3]
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            if body is not None:
                self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

        do_GET = do_POST = respond

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        github.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield github
        finally:
            server.shutdown()
