"""Which checkpoints the adaptive policy takes, keeps and unlocks."""

import sys
from array import array
from itertools import pairwise

import pytest
from sglang.srt.mem_cache.base_prefix_cache import InsertParams
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.session.session_controller import Session
from sglang.test.ci.ci_register import register_cpu_ci

from support.capabilities import SPLITS_PREFILL_AT_A_FORK
from support.in_process.host import serving_with_host
from support.in_process.points import prompt_point, with_margin
from support.in_process.scheduler import follow_up, serving, text
from support.in_process.traffic import make_lru_miss, show_unused_chunk_ends
from unified_cache.core.tree.node import Kind
from unified_cache.replay.host import WRITE_POLICIES, host_tier

register_cpu_ci(est_time=15, suite="unit")


def points(server, prompt):
    """Every depth at which a prompt can be resumed."""
    depths = [server.cached(prompt)]
    while depths[-1]:
        depths.append(server.cached(prompt[: depths[-1] - 1]))
    return depths[-2::-1]


@pytest.mark.parametrize("shape", ["swa", "mamba", "swa+mamba"])
@pytest.mark.parametrize(
    ("fields", "hit"), [({}, 320), ({"extra_key": "a"}, 0), ({"cache_salt": "a"}, 0)]
)
def test_a_fork_from_an_evicted_prompt_gets_a_checkpoint_in_its_own_namespace(shape, fields, hit):
    with serving(policy="adaptive", shape=shape, page=64, chunk=512) as server:
        shared = text(330)
        server.serve(shared + text(700))
        server.engine.drain()
        assert server.serve(shared + text(700), **fields).hit == 0
        assert server.serve(shared + text(700), **fields).hit == hit


def drop_replies(server, conversations=150):
    """Conversations whose clients never send the output back."""
    for _ in range(conversations):
        prompt = text(64)
        for _ in range(3):
            prompt = [*server.serve(prompt + text(64), 70).prompt]


@pytest.mark.parametrize("replies_dropped", [False, True])
def test_a_fork_yields_to_a_needed_prompt_end_but_gets_its_state_in_the_end(replies_dropped):
    with serving(policy="adaptive", shape="mamba", page=64, chunk=1024) as server:
        drop_replies(server, 30 * replies_dropped)
        shared = text(128)
        hits = [server.serve(shared + text(800)).hit for _ in range(16)]
        assert hits[2] == (0 if replies_dropped and not SPLITS_PREFILL_AT_A_FORK else 128)
        assert hits[-1] == 128


@pytest.mark.parametrize("shape", ["swa", "mamba"])
def test_outputs_that_no_client_sends_back_are_kept_while_there_is_room(shape):
    ample = {"tokens": 1 << 17, "window_tokens": 1 << 17, "states": 1024}
    with serving(policy="adaptive", shape=shape, page=64, **ample) as server:
        server.check = lambda: None
        drop_replies(server)
        assert server.serve(follow_up(server.serve(text(128), 70))).hit == 192


@pytest.mark.parametrize("shape", ["swa", "mamba"])
def test_every_chunk_end_is_kept_while_there_is_room(shape):
    with serving(policy="adaptive", shape=shape, page=64, chunk=128) as server:
        assert points(server, server.serve(text(2068)).prompt) == list(range(128, 2049, 128))


@pytest.mark.parametrize("shape", ["swa", "mamba"])
def test_every_turn_is_kept_while_there_is_room(shape):
    pools = {"window_tokens": 8192, "states": 128}
    with serving(policy="adaptive", shape=shape, page=64, **pools) as server:
        prompt = []
        for _ in range(80):
            prompt = [*server.serve(prompt + text(64)).prompt]
        assert points(server, prompt) == list(range(64, 81 * 64, 64))


def test_with_states_short_a_long_prompt_takes_few_chunk_ends_but_always_the_last():
    with serving(policy="adaptive", shape="mamba", page=64, chunk=128, tokens=16384) as server:
        server.check = lambda: None
        show_unused_chunk_ends(server)
        make_lru_miss(server)
        depths = points(server, server.serve(with_margin(server, text(4160))).prompt)
        assert depths[-2:] == [4096, 4160]
        assert 6 <= len(depths) <= 12


@pytest.mark.parametrize("shape", ["swa", "mamba"])
def test_a_prefill_that_is_cut_short_keeps_its_chunks_until_that_is_seen_not_to_pay(shape):
    pools = {"tokens": 16384, "window_tokens": 1024, "states": 16}
    with serving(policy="adaptive", shape=shape, page=64, chunk=128, **pools) as server:
        server.check = lambda: None

        def kept_of_three_chunks():
            for _ in range(16):
                server.serve(text(65))
            request = server.submit(text(8000))
            for _ in range(3):
                server.prefill()
            server.decode(1)
            server.abort(request)
            return server.cached(request.prompt)

        assert kept_of_three_chunks() == 384
        for _ in range(3):
            server.serve(text(4000))
        assert kept_of_three_chunks() < 384
        assert kept_of_three_chunks() == 384


@pytest.mark.parametrize("shape", ["full", "swa", "mamba"])
def test_a_chunk_end_that_is_a_prompts_last_point_counts_as_the_prompts_end(shape):
    with serving(policy="adaptive", shape=shape, page=64, chunk=256) as server:
        server.serve(text(512 + 40))
        kinds = {node.end: node.kind for node in server.cache.contents.device.tree.nodes()}
        assert kinds == {256: Kind.CHUNK_END, 512: Kind.PROMPT_END}


def test_chunk_ends_are_spaced_evenly_when_states_are_short():
    pools = {"tokens": 32_768, "states": 16, "max_running": 1}
    with serving(policy="adaptive", shape="mamba", page=64, chunk=128, **pools) as server:
        prompt = server.serve(text(8192)).prompt
        depths = points(server, prompt)
        gaps = [deeper - depth for depth, deeper in pairwise([0, *depths])]
        assert depths[-1] == prompt_point(server, 8192)
        assert max(gaps) <= 2 * 8192 // len(depths) <= 2048


@pytest.mark.parametrize(("policy", "locked"), [("adaptive", (0, 0)), ("lru", (32, 1))])
def test_a_running_request_gives_up_the_snapshot_that_it_has_passed(policy, locked):
    with serving(policy=policy, shape="swa+mamba", page=16) as server:
        request = server.submit(with_margin(server, text(128)), 600)
        server.prefill()
        assert server.engine.protected().window == 32
        for _ in range(10):  # SGLang frees windows only now and then
            server.decode(50)
        assert server.engine.protected() == (128, *locked)
        server.evict(window=1000, state=10)
        server.run()
        assert server.serve(follow_up(request)).hit == 704


@pytest.mark.parametrize("write_policy", WRITE_POLICIES)
@pytest.mark.parametrize(("policy", "left"), [("adaptive", [256, 0]), ("lru", [0, 64])])
def test_the_host_gives_up_the_state_that_saves_least(write_policy, policy, left):
    with serving_with_host(write_policy, policy=policy, shape="mamba", page=64) as server:
        check, server.check = server.check, lambda: None
        make_lru_miss(server, times=2)
        server.host.evict()
        server.check = check
        prompts = [text(256), text(64)]
        for prompt in prompts:
            server.serve(with_margin(server, prompt))
            server.serve(prompt + text(1))
            server.engine.drain()
        server.engine.cache.evict_host(1, list(server.engine.cache.components)[-1])
        assert [server.host.resumes_at(prompt) for prompt in prompts] == left


def assert_every_worth_ages(server):
    policy = server.engine.cache.contents.policy
    worthy = [
        (tier, n) for tier in policy.valuations for n in tier.tree.nodes() if policy.worths.get(n)
    ]
    assert worthy
    for tier, node in worthy:
        watches = [w for w, point in policy.valuations[tier].points.items() if point is node]
        assert len(watches) == 1, f"{node} is not watched"
        assert watches[0].born, f"{node} has not begun to age"


@pytest.mark.parametrize("shape", ["full", "swa", "swa+mamba"])
@pytest.mark.parametrize("write_policy", ["write_through", "write_back"])
def test_worth_ages_after_aborts_retractions_and_copies(shape, write_policy):
    pools = {"page": 16, "tokens": 3072, "window_tokens": 1024, "states": 20, "max_running": 4}
    with serving_with_host(write_policy, policy="adaptive", shape=shape, **pools) as server:
        server.converse()
        assert_every_worth_ages(server)


def test_worth_ages_where_a_running_requests_prompt_end_was_evicted_and_stored_again():
    with serving(policy="adaptive", shape="mamba", page=64) as server:
        first = server.submit(with_margin(server, text(128)), 100)
        server.prefill()
        server.submit([*first.prompt, *text(1)], 100)
        server.prefill()
        server.evict(state=1)
        server.run()
        assert_every_worth_ages(server)


@pytest.mark.parametrize("shape", ["full", "swa+mamba"])
def test_worth_ages_while_a_streaming_session_is_open(shape):
    with serving(policy="adaptive", shape=shape, page=64) as server:
        server.check = lambda: None  # the oracle does not know a session's slots
        server.serve(text(128), 5, session=Session(1000, "chat", streaming=True))
        assert "chat" in server.cache.session_records()
        assert_every_worth_ages(server)
        server.cache.release_session("chat")


@pytest.mark.parametrize("shape", ["mamba", "swa+mamba"])
def test_a_streaming_turn_whose_point_was_evicted_neither_values_nor_backs_it_up(shape):
    with serving(policy=None, shape=shape, page=16, server_args=host_tier()) as server:
        cache = server.cache
        server.check = cache.sanity_check  # the oracle does not know a session's slots
        session = Session(0, "chat", streaming=True)
        first = server.serve(text(200), 100, session=session)
        turn = server.submit(follow_up(first), 130, session=session)
        server.prefill()
        server.decode(100)
        server.engine.link.finish()
        server.evict(state=64)
        cache.evict_host(1 << 20)
        server.abort(turn)
        contents = cache.contents
        nodes = {*contents.device.tree.nodes(), *contents.host.tier.tree.nodes()}
        assert contents.policy.worths.keys() <= {node for node in nodes if node.resumable}
        server.serve([*first.prompt, *text(5)], 2)


def test_worth_ages_for_a_prefix_that_no_request_holds():
    with serving(policy="adaptive") as server:
        slots = server.engine.allocator.alloc(10)
        server.engine.cache.insert(InsertParams(key=RadixKey(array("q", text(10))), value=slots))
        assert_every_worth_ages(server)


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
