"""SGLang's flags and switches that change what a request may leave in the cache."""

import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.capabilities import HAS_STATE_FREE_DECODE_CACHE, needs
from support.in_process.points import prompt_point
from support.in_process.scheduler import follow_up, serving, text

register_cpu_ci(est_time=20, suite="unit")

TIGHT = {"tokens": 3072, "window_tokens": 1024, "states": 20, "max_running": 4, "page": 16}
RELEASE_WINDOW = {"SGLANG_OPT_RELEASE_PREFILL_SWA": "1"}
SKIP_STATE_LOCK = {"SGLANG_OPT_MAMBA_SKIP_DECODE_LOCK": "1"}


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("shape", ["swa", "swa+mamba"])
def test_random_conversations_with_locks_dropped_early(shape, shared, policy):
    strict = RELEASE_WINDOW | SKIP_STATE_LOCK | {"SGLANG_INVARIANT_CHECK": "2"}
    with serving(policy=policy, shape=shape, shared=shared, environment=strict, **TIGHT) as server:
        assert sum(bool(request.hit) for request in server.converse()) >= 10


def test_the_window_of_a_prompt_is_unlocked_once_decoding_has_passed_it(policy):
    with serving(policy=policy, shape="swa", environment=RELEASE_WINDOW) as server:
        server.submit(text(100), 100)
        server.prefill()
        for steps, locked in ((31, 32), (1, 32), (1, 0)):
            server.decode(steps)
            assert server.engine.protected().window == locked


def test_a_decoding_request_need_not_lock_its_state(policy):
    with serving(policy=policy, shape="mamba", environment=SKIP_STATE_LOCK) as server:
        request = server.submit(text(100), 100)
        server.prefill()
        server.evict(state=1)
        assert server.cached(request.prompt) == 0
        server.run()
        assert server.serve(follow_up(request)).hit == 192


@pytest.mark.parametrize("shared", [False, True])
def test_a_forced_miss_starts_from_an_empty_state(shared, policy):
    miss = {"SGLANG_RADIX_FORCE_MISS": "1"}
    with serving(policy=policy, shape="swa+mamba", shared=shared, environment=miss) as server:
        assert server.serve(follow_up(server.serve(text(200), 10))).hit == 0


@pytest.mark.parametrize(("page", "length"), [(1, 600), (16, 600), (16, 520)])
def test_a_repeated_prompt_hits_up_to_the_window_that_is_replayed(page, length, policy):
    replay = {"enable_decoder_swa_bounded_replay": True}
    with serving(policy=policy, shape="swa", page=page, server_args=replay) as server:
        prompt = text(length)
        server.serve(prompt, 300)
        assert server.serve(prompt).hit == (length - 32) // page * page


@pytest.mark.parametrize("strategy", ["extra_buffer", "no_buffer"])
@pytest.mark.parametrize("shape", ["swa", "swa+mamba"])
def test_thinking_is_stripped(shape, strategy, policy):
    settings = {"strategy": strategy, "server_args": {"strip_thinking_cache": True}}
    with serving(policy=policy, shape=shape, **settings) as server:
        first = server.submit(text(128), 300)
        first.req.reasoning_tokens = 200
        server.run()
        assert server.serve(follow_up(first)).hit == prompt_point(server, 128)


@pytest.mark.parametrize("shape", ["swa", "swa+mamba"])
def test_a_request_can_ask_not_to_be_stored(shape, policy):
    with serving(policy=policy, shape=shape) as server:
        server.submit(text(600), 100).req.skip_radix_cache_insert = True
        server.run()
        assert server.engine.used() == (0, 0, 0)


@needs(HAS_STATE_FREE_DECODE_CACHE)
@pytest.mark.parametrize("shared", [False, True])
def test_a_decode_worker_can_cache_kv_without_states(shared, policy):
    decode = {"disaggregation_mode": "decode", "disaggregation_decode_enable_radix_cache": True}
    settings = {"server_args": decode, "environment": {"SGLANG_DECODE_STATE_FREE_RADIX": "1"}}
    with serving(
        policy=policy, shape="mamba", strategy="no_buffer", shared=shared, **settings
    ) as server:
        first = server.serve(text(100), 11)
        assert server.engine.used() == (110, 0, 0)
        assert server.cached(follow_up(first)) == 110


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
