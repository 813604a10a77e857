"""The promises that only the workflow files can keep."""

import re
import sys

import pytest
import yaml
from sglang.test.ci.ci_register import register_cpu_ci

from support.commands import ROOT

register_cpu_ci(est_time=1, suite="unit")
pytestmark = pytest.mark.without_sglang

FILES = {path.name: path.read_text() for path in (ROOT / ".github/workflows").iterdir()}


@pytest.fixture(params=sorted(FILES))
def text(request):
    return FILES[request.param]


def steps(text):
    return [step for job in yaml.safe_load(text)["jobs"].values() for step in job["steps"]]


def test_no_workflow_has_secrets_or_a_cache(text):
    assert not re.search(r"secrets\b|pull_request_target|workflow_run", text)
    assert yaml.safe_load(text)["cache-mode"] == "none"
    assert text.count("cache-mode") == 1


def test_nothing_is_pasted_into_a_shell(text):
    assert not [step for step in steps(text) if "${{" in step.get("run", "")]
    assert "github.event.comment" not in str(steps(text))


def test_actions_are_pinned_and_leave_no_token_behind(text):
    for step in steps(text):
        if action := step.get("uses"):
            assert re.fullmatch(r"actions/(checkout|setup-python)@[0-9a-f]{40}", action)
            assert "checkout" not in action or step["with"]["persist-credentials"] is False


def test_a_write_token_runs_only_the_default_branchs_handler(text):
    workflow = yaml.safe_load(text)
    for job in workflow["jobs"].values():
        if "write" in job.get("permissions", workflow["permissions"]).values():
            assert list(workflow[True]) == ["issue_comment"]  # YAML reads `on` as True
            assert job["runs-on"] == "ubuntu-24.04"  # never a machine that tests have run on
            checkout, handler = job["steps"]
            assert checkout["with"] == {"persist-credentials": False}
            assert re.fullmatch(r"python3 -m ci\.handler \w+", handler["run"])


def test_the_commit_that_was_accepted_is_the_one_tested():
    job = yaml.safe_load(FILES["slash-commands.yml"])["jobs"]["test"]
    assert job["steps"][0]["with"]["ref"] == "${{ needs.accept.outputs.commit }}"
    assert job["name"] == "${{ matrix.test }}"
    assert "token" not in str(job).lower()


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
