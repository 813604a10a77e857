"""Every --schedule-policy. Some match the whole queue on every pass, and some never do."""

import argparse
import sys

import pytest
from sglang.srt.server_args import ServerArgs
from sglang.test.ci.ci_register import register_cpu_ci

from support.in_process.scheduler import serving

register_cpu_ci(est_time=15, suite="unit")


def schedules():
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    (names,) = (action.choices for action in parser._actions if action.dest == "schedule_policy")
    # SGLang 0.5.23 lists "priority", but has no such policy.
    return [name for name in names if name != "priority"]


@pytest.mark.parametrize("schedule", schedules())
def test_random_conversations_under_each_schedule(schedule):
    pools = {"tokens": 3072, "window_tokens": 1024, "states": 14, "max_running": 2, "page": 16}
    with serving(policy=None, shape="swa+mamba", schedule=schedule, **pools) as server:
        assert sum(bool(request.hit) for request in server.converse(30)) >= 5


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
