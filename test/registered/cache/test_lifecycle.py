"""A request's life on SGLang's scheduler. Every step also checks each slot's content and owner."""

import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.in_process.engine import WITHOUT_ADMISSION
from support.in_process.points import prompt_point, resumable
from support.in_process.scheduler import follow_up, serving, text

register_cpu_ci(est_time=30, suite="unit")

MODELS = {
    "full": {"shape": "full"},
    "full-paged-eagle": {"shape": "full", "page": 16, "eagle": True},
    "swa": {"shape": "swa"},
    "swa-eagle": {"shape": "swa", "eagle": True},
    "swa-paged": {"shape": "swa", "page": 16},
    "swa-page-above-window-eagle": {"shape": "swa", "page": 64, "eagle": True},
    "mamba": {"shape": "mamba"},
    "mamba-lazy": {"shape": "mamba", "page": 16, "strategy": "extra_buffer_lazy"},
    "mamba-no-buffer": {"shape": "mamba", "strategy": "no_buffer"},
    "hybrid-eagle": {"shape": "swa+mamba", "page": 16, "eagle": True},
    "hybrid-lazy": {"shape": "swa+mamba", "page": 64, "strategy": "extra_buffer_lazy"},
    "hybrid-no-buffer": {"shape": "swa+mamba", "strategy": "no_buffer"},
}


@pytest.fixture(params=MODELS.values(), ids=MODELS)
def model(request):
    return request.param


@pytest.fixture
def server(model):
    with serving(policy=None, **model) as server:
        yield server


def test_each_turn_resumes_at_the_end_of_the_last(server):
    turn = server.serve(text(600), 150)
    assert turn.hit == 0
    for output in (1, 70, 5):
        computed = len(turn.prompt) + len(turn.output) - 1
        turn = server.serve(follow_up(turn, 300), output)
        assert turn.hit == resumable(server, computed)


def test_a_client_that_drops_the_output_resumes_at_the_end_of_the_prompt(server):
    first = server.serve(text(600), 200)
    assert server.serve([*first.prompt, *text(10)]).hit == prompt_point(server, 600)


def test_a_chunk_can_be_resumed_while_its_prefill_goes_on(server):
    long = server.submit(text(1000))
    server.prefill()
    server.prefill()
    assert server.chunked is long
    assert server.cached(long.prompt) == resumable(server, 256)


def test_the_second_request_through_a_fork_leaves_a_checkpoint_there(server):
    shared = text(330)
    hits = [server.serve(shared + text(300)).hit for _ in range(3)]
    settings = server.engine.settings
    # Without a buffer, a state exists only where a chunk ends.
    no_buffer = settings.has_state and not settings.tracks_states
    assert hits[2] == (256 if no_buffer else resumable(server, 330))


def test_identical_requests_in_one_batch_are_stored_once(model):
    with serving(policy=None, environment=WITHOUT_ADMISSION, **model) as server:
        prompt, output = text(100), text(80)
        server.serve(prompt, output)
        alone = server.engine.used()
        server.flush()
        twins = [server.submit(prompt, output) for _ in range(2)]
        assert server.prefill() == twins
        server.run()
        used = server.engine.used()
        assert (used.full, used.state) == (alone.full, alone.state)


def test_a_retracted_request_resumes_from_its_prompt(server):
    request = server.submit(text(200), 150)
    while request not in server.running:  # a margin can take a pass of its own
        server.prefill()
    server.decode(70)
    server.retract(request)
    assert server.engine.protected() == (0, 0, 0)
    assert server.cached([*request.prompt, *request.output]) == prompt_point(server, 200)
    server.run()
    assert server.serve(follow_up(request)).hit == resumable(server, 349)


def test_abort_while_waiting(server):
    first = server.serve(text(200))
    before = server.engine.used()
    waiting = server.submit(follow_up(first))
    server.refuse(waiting)
    server.abort(waiting)
    assert server.engine.used().full == before.full
    assert server.engine.protected() == (0, 0, 0)


@pytest.mark.parametrize("chunks", [1, 3])
def test_abort_between_chunks_keeps_the_chunks_that_were_stored(server, chunks):
    request = server.submit(text(1000))
    for _ in range(chunks):
        server.prefill()
    server.abort(request)
    assert server.serve(request.prompt).hit == max(resumable(server, 256 * (chunks - 1)), 0)


def test_abort_while_decoding_keeps_the_output_so_far(server):
    request = server.submit(text(200), 150)
    while request not in server.running:  # a margin can take a pass of its own
        server.prefill()
    server.decode(70)
    server.abort(request)
    assert server.serve(follow_up(request)).hit == resumable(server, 270)


def test_a_flush_forgets_everything_even_for_a_request_that_has_matched(server):
    first = server.serve(text(300), 10)
    waiting = server.submit(follow_up(first), 10)
    server.refuse(waiting)
    assert server.flush()
    assert server.engine.used() == (0, 0, 0)
    server.run()
    assert waiting.hit == 0
    assert server.serve(follow_up(waiting)).hit == resumable(server, 329)


def test_extra_key_and_cache_salt_keep_prefixes_apart(server):
    prompt = text(200)
    namespaces = [
        {},
        {"extra_key": "ab"},
        {"cache_salt": "ab"},
        {"extra_key": "a", "cache_salt": "b"},
    ]
    assert [server.serve(prompt, **fields).hit for fields in namespaces] == [0] * 4
    hits = [server.serve(prompt + text(5), **fields).hit for fields in namespaces]
    assert hits == [prompt_point(server, 200)] * 4


@pytest.mark.parametrize("shape", ["full", "swa+mamba"])
@pytest.mark.parametrize("schedule", ["lpm", "dfs-weight"])
def test_cache_aware_schedules_put_cached_prefixes_first(shape, schedule, policy):
    with serving(policy=policy, shape=shape, schedule=schedule, max_running=1) as server:
        first = server.serve(text(128))
        cold, warm = server.submit(text(100)), server.submit(follow_up(first))
        assert [server.prefill(), server.prefill()] == [[warm], [cold]]
        assert (warm.hit, cold.hit) == (prompt_point(server, 128), 0)


@pytest.mark.parametrize(("policy", "schedule"), [(None, "fcfs"), ("frequency", "lpm")])
def test_random_conversations_with_interruptions_in_tight_pools(model, policy, schedule):
    pools = {"tokens": 3072, "window_tokens": 1024, "states": 20}
    with serving(policy=policy, schedule=schedule, max_running=4, **pools, **model) as server:
        assert sum(bool(request.hit) for request in server.converse()) >= 10


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
