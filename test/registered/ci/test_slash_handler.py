"""The slash commands, against a stand-in for GitHub on loopback."""

import json
import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.github import HEAD, NUMBER, Link, serve_github
from support.slash import GOOD, NOT_A_REGISTERED_PATH, SHELL_SYNTAX, SOURCE, Workflow

register_cpu_ci(est_time=10, suite="unit")
pytestmark = pytest.mark.without_sglang

USERS = ".github/slash-command-users.txt"
ON_GPU = "test/registered/test_gpu.py"
COMMANDS = [f"/rerun-test {GOOD}", "/rerun-failed-ci", "/tag-and-rerun-ci"]


@pytest.fixture
def github():
    with serve_github() as github:
        github.files = {
            GOOD: SOURCE,
            ON_GPU: SOURCE.replace("cpu", "cuda"),
            "test/test_outside.py": SOURCE,
            "test/registered_too/test_good.py": SOURCE,
            "test/registered/test_link.py": Link("../test_outside.py"),
            "test/registered/linked": Link(".."),
            "test/registered/test_bare.py": "",
            "test/registered/test_broken.py": "def (",
            "test/registered/test_off.py": "register_cpu_ci(1, 'unit', disabled='too slow')",
        }
        github.runs = [workflow_run(1)]
        yield github


@pytest.fixture
def workflow(github, tmp_path):
    return Workflow(github, tmp_path)


def workflow_run(number, conclusion="failure", **fields):
    return {
        **dict.fromkeys(("id", "run_number", "workflow_id"), number),
        "name": f"Workflow {number}",
        "html_url": f"/runs/{number}",
        "head_sha": HEAD,
        "event": "pull_request",
        "status": "completed" if conclusion else "in_progress",
        "conclusion": conclusion,
        **fields,
    }


def assert_nothing_ran(github, workflow, why):
    assert (workflow.outputs(), github.restarted, github.pull["labels"]) == ({}, [], [])
    assert [path.name for path in workflow.folder.iterdir()] == ["event.json"]
    if why is None:
        assert github.paths == []
    else:
        [reply] = github.comments
        assert reply.startswith("Nothing was run. ")
        assert why in reply


def test_each_test_gets_its_runner_and_the_commit_is_pinned(github, workflow):
    workflow.env["CUDA_RUNNER"] = "large"
    line = f"/rerun-test {GOOD}::A.b \t{ON_GPU} {ON_GPU} \r\n/tag-and-rerun-ci\n$(touch planted)"

    assert workflow.comment(line, by="owner").returncode == 0

    assert workflow.outputs()["commit"] == HEAD
    assert json.loads(workflow.outputs()["jobs"]) == [
        {"test": f"{GOOD}::A.b", "hardware": "cpu", "runner": "small"},
        {"test": ON_GPU, "hardware": "cuda", "runner": "large"},
    ]
    assert github.comments == [f"Running `{GOOD}::A.b`, `{ON_GPU}` on {HEAD}."]
    assert (github.pull["labels"], github.restarted) == ([], [])


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("login", ["reader", "stranger"])
def test_an_unauthorised_commenter_runs_nothing(github, workflow, command, login):
    github.files[USERS] = login  # the pull request adds its own author
    github.base_files[USERS] = f"# {login}\n{login}2\n"
    workflow.comment(command, by=login)
    assert_nothing_ran(github, workflow, f"`{login}` has no write access")


def test_the_list_of_the_base_branch_authorises(github, workflow):
    github.base_files[USERS] = "someone\r\nReader  # tests on GPUs\n"
    workflow.comment("/rerun-failed-ci", by="reader")
    assert github.restarted == [1]


@pytest.mark.parametrize("arguments", SHELL_SYNTAX + NOT_A_REGISTERED_PATH)
def test_shell_syntax_and_other_paths_run_nothing(github, workflow, arguments):
    workflow.comment(f"/rerun-test {arguments}")
    assert_nothing_ran(github, workflow, "does not name a test under `test/registered/`")


@pytest.mark.parametrize(
    ("line", "why"),
    [
        ("/rerun-test test/registered/test_link.py", "test_link.py` is a symbolic link"),
        ("/rerun-test test/registered/linked/test_outside.py", "linked` is a symbolic link"),
        (f"/rerun-test {GOOD} test/registered/test_none.py", f"is not a file of {HEAD}"),
        ("/rerun-test test/registered/test_bare.py", "calls neither"),
        ("/rerun-test test/registered/test_broken.py", "is not valid Python"),
        ("/rerun-test test/registered/test_off.py", "is disabled: `too slow`"),
        (f"/rerun-test {ON_GPU}", "`CUDA_RUNNER` is not set"),
        (f"/rerun-test\n{GOOD}", "takes 1 to 10 tests"),
        ("/rerun-test" + f" {GOOD}" * 11, "takes 1 to 10 tests"),
        ("/rerun-test `@everyone`", "`?@everyone?` does not"),
        ("/tag-and-rerun-ci ; id", "takes no arguments"),
        ("Thanks!\n/rerun-failed-ci", None),
        ("\n/rerun-failed-ci", None),
        ("> /rerun-failed-ci", None),
        ("/rerun-failed-ci-please", None),
    ],
)
def test_other_lines_that_run_nothing(github, workflow, line, why):
    assert workflow.comment(line).returncode == 0
    assert_nothing_ran(github, workflow, why)


@pytest.mark.parametrize("event", [{"action": "edited"}, {"issue": {"number": NUMBER}}])
def test_only_a_new_comment_on_a_pull_request_counts(github, workflow, event):
    workflow.comment("/rerun-failed-ci", **event)
    assert_nothing_ran(github, workflow, None)


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"state": "closed"}, "is closed"),
        ({"head": {"sha": HEAD, "repo": None}}, "is gone"),
        (
            {"head": {"sha": HEAD, "repo": {"id": 2, "pushed_at": "2026-01-01T10:00:03Z"}}},
            "pushed to after this comment",
        ),
    ],
)
def test_a_pull_request_that_has_changed_runs_nothing(github, workflow, change, why):
    github.pull |= change
    workflow.comment(COMMANDS[0])
    assert_nothing_ran(github, workflow, why)


def test_only_each_workflows_last_failed_run_on_the_head_restarts(github, workflow):
    superseded = [workflow_run(number, workflow_id=0) for number in range(249, 100, -1)]
    github.runs = [
        workflow_run(250, "success", workflow_id=0),
        *superseded,
        workflow_run(6, event="pull_request_target"),
        workflow_run(5, head_sha="b" * 40),
        workflow_run(4, None),
        workflow_run(3, "action_required"),
        workflow_run(2, "timed_out"),
        workflow_run(1),
    ]
    assert workflow.comment("/rerun-failed-ci").returncode == 0
    assert (github.restarted, github.pull["labels"]) == ([1, 2], [])
    assert "[`Workflow 4`](/runs/4): it has not finished" in github.comments[0]


def test_tagging_opens_the_gate_whatever_the_event_says(github, workflow):
    event = {"pull_request": {"number": NUMBER, "labels": []}}
    shut = workflow.step("gate", **event)
    assert shut.returncode == 1
    assert "/tag-and-rerun-ci" in shut.stdout

    workflow.comment("/tag-and-rerun-ci")

    endings = [path.rpartition("/")[2] for path in github.paths]
    assert endings.index("labels") < endings.index("rerun-failed-jobs")
    assert github.restarted == [1]
    assert workflow.step("gate", **event).returncode == 0


def test_a_run_that_cannot_restart_does_not_hold_up_the_others(github, workflow):
    github.runs.append(workflow_run(2))
    github.answers["/1/rerun-failed-jobs"] = 403, {"message": "Created over a month ago"}
    assert workflow.comment("/rerun-failed-ci").returncode == 1
    assert github.restarted == [2]
    assert "403: `Created over a month ago`" in github.comments[0]


@pytest.mark.parametrize(
    ("path", "answer", "why"),
    [
        ("/permission", (403, {"message": "API rate limit exceeded"}), "rate limit exceeded"),
        ("/permission", (502, b"<html>"), "502: `Bad Gateway`"),
        ("/permission", (200, b'{"permission": "adm'), "no usable answer"),
        (f"/pulls/{NUMBER}", (404, {"message": "Not Found"}), "404"),
        ("/actions/runs", (500, None), "500"),
    ],
)
def test_an_error_from_github_runs_nothing(github, workflow, path, answer, why):
    github.answers[path] = answer
    assert workflow.comment("/rerun-failed-ci").returncode == 1
    assert_nothing_ran(github, workflow, why)


@pytest.mark.parametrize(("status", "why"), [(301, "301"), (200, "not at the API's address")])
def test_the_token_follows_no_redirect_or_link_elsewhere(github, workflow, status, why):
    with serve_github() as other:
        headers = {"Location": f"{other.url}/", "Link": f'<{other.url}/>; rel="next"'}
        github.answers["/actions/runs"] = status, {"workflow_runs": []}, headers
        workflow.comment("/rerun-failed-ci")
    assert other.paths == []
    assert_nothing_ran(github, workflow, why)


@pytest.mark.parametrize(
    ("setting", "message"),
    [({"GITHUB_API_URL": ""}, "GITHUB_API_URL is not set"), ({"GITHUB_TOKEN": "old"}, "401")],
)
def test_a_bad_setting_is_named(github, workflow, setting, message):
    workflow.env |= setting
    done = workflow.comment("/rerun-failed-ci")
    assert (done.returncode, github.restarted) == (1, [])
    assert message in done.stderr


@pytest.mark.parametrize(
    ("conclusion", "verdict"), [("success", "passed"), ("cancelled", "did not pass")]
)
def test_the_reply_gives_each_tests_last_attempt(github, workflow, conclusion, verdict):
    workflow.comment(f"/rerun-test {GOOD} {GOOD}::A")
    workflow.env |= {name.upper(): value for name, value in workflow.outputs().items()}
    github.pull["head"]["sha"] = "b" * 40  # a push while the tests ran
    jobs = [(f"{GOOD}::A", 2, conclusion), *[("other", 1, "failure")] * 100]
    jobs += [(f"{GOOD}::A", 1, "failure"), (GOOD, 1, "success")]
    github.jobs = [
        {"name": name, "run_attempt": attempt, "conclusion": ended, "html_url": f"/log/{attempt}"}
        for name, attempt, ended in jobs
    ]

    assert workflow.step("reply").returncode == 0

    reply = github.comments[-1].splitlines()
    assert reply[0] == f"`/rerun-test` **{verdict}** on {HEAD}."
    assert reply[-2:] == [
        f"| `{GOOD}` | cpu | [success](/log/1) |",
        f"| `{GOOD}::A` | cpu | [{conclusion}](/log/2) |",
    ]


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
