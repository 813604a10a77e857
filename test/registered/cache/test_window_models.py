"""Models whose window is unusual: it is all that they have, or they rebuild it after a hit."""

import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.in_process.scheduler import follow_up, serving, text
from support.sglang_api import WINDOW_FLOOR

register_cpu_ci(est_time=15, suite="unit")

REBUILT = {"paged": {"window_gates": False}, "ring": {"window_ring": True}}


def test_a_pure_swa_model_resumes_anywhere_in_a_prompt(policy):
    with serving(policy=policy, shape="pure-swa") as server:
        first = server.serve(text(600), 20)
        assert server.serve([*first.prompt[:77], *text(5)]).hit == 77
        assert server.serve(follow_up(first)).hit == 619


def test_a_pure_swa_model_stores_no_output_whose_start_was_freed(policy):
    with serving(policy=policy, shape="pure-swa") as server:
        first = server.serve(text(100), 400)
        assert server.engine.used().window == 100
        assert server.serve(follow_up(first)).hit == 100


def test_a_pure_swa_model_that_keeps_its_whole_prompt_stores_only_that(policy):
    with serving(policy=policy, shape="pure-swa") as server:
        first = server.submit(text(100), 20)
        setattr(first.req.kv, WINDOW_FLOOR, 100)
        server.run()
        assert server.serve(follow_up(first)).hit == 100


def test_random_conversations_on_a_pure_swa_model(policy):
    with serving(policy=policy, shape="pure-swa", window_tokens=2048, max_running=4) as server:
        requests = server.converse()
        assert sum(bool(request.hit) for request in requests) >= 10
        assert server.cached(requests[0].prompt) == 0, "nothing had to be evicted"


@pytest.mark.parametrize("window", REBUILT.values(), ids=REBUILT)
def test_a_window_that_is_rebuilt_never_shortens_a_match(window, policy):
    with serving(policy=policy, shape="swa", page=16, **window) as server:
        first = server.serve(text(600), 300)
        assert server.engine.used().window == 0
        assert server.serve([*first.prompt[:100], *text(5)]).hit == 96
        assert server.serve(follow_up(first)).hit == 896


@pytest.mark.parametrize("window", REBUILT.values(), ids=REBUILT)
def test_random_conversations_with_a_window_that_is_rebuilt(window, policy):
    pools = {"tokens": 3072, "window_tokens": 1024, "max_running": 4}
    with serving(policy=policy, shape="swa", page=16, **pools, **window) as server:
        assert sum(bool(request.hit) for request in server.converse()) >= 10


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
