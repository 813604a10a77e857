"""The steps of the workflows that speak to GitHub: `python3 -m ci.handler accept|reply|gate`.

`accept` and `reply` hold a write token. They run from the default branch, and take nothing from
the job that runs a pull request's code but GitHub's own word on how it ended.
"""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any

from ci import replies
from ci.commands import RERUN_TEST, TAG_AND_RERUN, Refusal, Target, parse, quote
from ci.github import ApiError, GitHub
from ci.pull_request import LABEL, PullRequest
from ci.registration import hardware_of


def accept(github: GitHub, event: Any) -> bool:
    """Answer a new comment. Tests to run go to the step's outputs, with the commit to run."""
    comment = event["comment"]
    command = parse(comment["body"])
    if command is None or event["action"] != "created" or "pull_request" not in event["issue"]:
        return True
    try:
        pull = PullRequest(github, event["issue"]["number"])
        pull.check_may_run(comment["user"]["login"], comment["created_at"])
        targets = command.targets()
        if command.name == RERUN_TEST:
            jobs = [_job(pull, target) for target in targets]
            names = ", ".join(f"`{target}`" for target in targets)
            _say(github, event, f"Running {names} on {pull.head}.")
            with open(_setting("GITHUB_OUTPUT"), "a") as outputs:
                outputs.write(f"commit={pull.head}\njobs={json.dumps(jobs)}\n")
            return True
        if command.name == TAG_AND_RERUN:
            pull.label()
        report, complete = _rerun_failed(pull)
        labelled = f"Added the label `{LABEL}`. " if command.name == TAG_AND_RERUN else ""
        _say(github, event, labelled + report)
        return complete
    except Refusal as refusal:
        _say(github, event, replies.refused(refusal))
        return True
    except ApiError as error:
        print(f"error: {error}", file=sys.stderr)
        _say(github, event, replies.refused(error))
        return False


def reply(github: GitHub, event: Any) -> bool:
    """Say how the accepted tests ended."""
    # After a partial re-run, the jobs that passed belong to an earlier attempt.
    listed = github.each(f"actions/runs/{_setting('GITHUB_RUN_ID')}/jobs", "jobs", filter="all")
    ended = {job["name"]: job for job in sorted(listed, key=lambda job: job["run_attempt"])}
    results = []
    for job in json.loads(_setting("JOBS")):
        found = ended.get(job["test"], {})
        conclusion = found.get("conclusion") or "no result"
        detail = f"[{conclusion}]({found['html_url']})" if found else conclusion
        results.append(
            replies.Result(job["test"], job["hardware"], conclusion == "success", detail)
        )
    _say(github, event, replies.tested(_setting("COMMIT"), results))
    return True


def gate(github: GitHub, event: Any) -> bool:
    """Whether the pull request has the label now. A re-run's event still lists the old labels."""
    labelled = PullRequest(github, event["pull_request"]["number"]).is_labelled()
    if not labelled:
        print(f"These tests wait for the label {LABEL}. Ask a maintainer for {TAG_AND_RERUN}.")
    return labelled


def _job(pull: PullRequest, target: Target) -> dict[str, str]:
    hardware = hardware_of(target.path, pull.read(target.path))
    variable = f"{hardware.upper()}_RUNNER"
    if not (runner := os.environ.get(variable)):
        raise Refusal(
            f"`{target.path}` is registered for {hardware}, and this repository has no such runner:"
            f" its variable `{variable}` is not set."
        )
    return {"test": str(target), "hardware": hardware, "runner": runner}


def _rerun_failed(pull: PullRequest) -> tuple[str, bool]:
    """What was done about each workflow, and whether GitHub did all that was asked."""
    lines, complete = [], True
    for run in pull.latest_runs():
        try:
            if pull.rerun_if_failed(run):
                outcome = "its failed jobs are running again."
            elif run["status"] != "completed":
                outcome = "it has not finished. If it fails, repeat the command."
            else:
                outcome = f"left alone, as it ended with `{run['conclusion']}`."
        except ApiError as error:
            outcome, complete = f"not restarted. {error}", False
        lines.append(f"- [{quote(run['name'])}]({run['html_url']}): {outcome}")
    if not lines:
        return f"No workflow has run on {pull.head}.", complete
    return "\n".join([f"The workflows of {pull.head}:", "", *lines]), complete


def _say(github: GitHub, event: Any, text: str) -> None:
    github.post(f"issues/{event['issue']['number']}/comments", body=text)


def _setting(name: str) -> str:
    return os.environ.get(name) or sys.exit(f"error: {name} is not set. The workflow sets it.")


def main() -> None:
    steps = {step.__name__: step for step in (accept, reply, gate)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=steps)
    step = steps[parser.parse_args().step]
    try:
        github = GitHub(*map(_setting, ("GITHUB_API_URL", "GITHUB_REPOSITORY", "GITHUB_TOKEN")))
        event = json.loads(Path(_setting("GITHUB_EVENT_PATH")).read_bytes())
        sys.exit(0 if step(github, event) else 1)
    except ApiError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
