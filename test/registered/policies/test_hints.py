"""`unified-cache.retain` and `unified-cache.release`, under the default policy."""

import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.in_process.hints import (
    CLIENTS,
    action,
    check_hints,
    flood,
    hinted,
    outcomes,
    release,
    resumes,
    retain,
    retained,
    set_clock,
)
from support.in_process.host import serving_with_host
from support.in_process.scheduler import follow_up, serving, text
from support.in_process.traffic import traffic
from unified_cache.core.eviction.retain_hint import MOST_RETAINS_PER_POINT
from unified_cache.replay.host import WRITE_POLICIES
from unified_cache.replay.settings import SHAPES

register_cpu_ci(est_time=30, suite="unit")

RETAIN = "unified-cache.retain"
POOLS = {"tokens": 4096, "window_tokens": 1536, "states": 24, "page": 16, "window": 64}
LAYOUTS = [
    *({"shape": shape} for shape in SHAPES),
    {"shape": "swa+mamba", "shared": True},
    {"shape": "swa", "eagle": True},
]
each_layout = pytest.mark.parametrize(
    "layout", LAYOUTS, ids=lambda d: "-".join([d["shape"], *d][::2])
)


@pytest.fixture(autouse=True)
def clock():
    with set_clock() as clock:
        yield clock


@each_layout
def test_a_lifetime_runs_from_the_end_of_the_request(layout, clock):
    with traffic(None, **POOLS | layout) as server:
        slow = server.submit(text(260), text(70), **retain(10))
        server.prefill()
        clock.seconds += 100
        server.run()
        brief = server.serve(text(260), 70, **retain(5))
        clock.seconds += 9
        flood(server)
        assert (resumes(server, slow), resumes(server, brief)) == (True, False)
        clock.seconds += 2
        flood(server, 10)
        assert not any(retained(server.engine.cache.contents.device))
        assert outcomes(server) == {"retained": 2}


@pytest.mark.parametrize("asked", [61, 1e300, float("inf"), 10**400])
def test_a_lifetime_is_capped(asked, clock):
    with traffic(None, environment={"UNIFIED_CACHE_RETAIN_MAX_SECONDS": "60"}, **POOLS) as server:
        turns = [server.serve(text(260), **retain(asked)) for _ in range(2)]
        for turn, wait, is_kept in zip(turns, (59, 1.5), (True, False), strict=True):
            clock.seconds += wait
            flood(server)
            assert resumes(server, turn) == is_kept


@each_layout
@pytest.mark.parametrize("share", ["0.5", "0.25"])
def test_a_client_that_retains_everything_takes_its_share_and_stalls_nobody(layout, share):
    environment = {"UNIFIED_CACHE_RETAIN_SHARE": share}
    with traffic(None, environment=environment, **POOLS | layout) as server:
        contents, (full, window, states) = server.engine.cache.contents, server.engine.capacity
        weights = contents.device.shape.slot_bytes
        chat, fullest = server.serve(text(200)), 0
        for _ in range(12):
            for _ in range(3):
                server.serve(text(130), **retain(3600))
                check_hints(contents)
                slots = retained(contents.device)
                parts = [
                    n / size for n, size in zip(slots, (full, states, window), strict=False) if size
                ]
                if weights:
                    taken = sum(n * weight for n, weight in zip(slots, weights, strict=True))
                    parts = [taken / server.engine.cache.pools.shared_bytes()]
                fullest = max(fullest, *parts)
            last, chat = chat, server.serve(follow_up(chat, 64))
            assert chat.hit >= len(last.prompt) - 80
        limit = float(share)
        assert 0.6 * limit < fullest <= limit
        assert outcomes(server)["refused"] > 0
        assert server.serve(text(3900)).remaining == 0  # it needs the retained room too
        server.engine.drain()
        assert outcomes(server)["cut_short"] > 0


@pytest.mark.parametrize("share", ["", "0"])
def test_without_a_share_retain_is_counted_and_ignored(share, caplog):
    with traffic(None, environment={"UNIFIED_CACHE_RETAIN_SHARE": share}, **POOLS) as server:
        turn = server.serve(text(260), **retain())
        flood(server)
        assert not resumes(server, turn)
        assert outcomes(server) == {"disabled": 1}
        assert "needs UNIFIED_CACHE_RETAIN_SHARE" in caplog.text


@pytest.mark.parametrize(("hog", "agent"), [({"cache_salt": "hog"}, 3600), ({}, 60)])
def test_a_hog_gives_way_to_another_tenant_or_a_shorter_lifetime(hog, agent):
    with traffic(None, shape="swa+mamba", **POOLS) as server:
        flood(server, **retain(3600), **hog)
        turn = server.serve(text(260), **retain(agent))
        flood(server, **retain(3600), **hog)
        assert resumes(server, turn)


@pytest.mark.parametrize("tokens", [1700, 2300], ids=["fits alone", "does not"])
def test_a_large_brief_retain_does_not_cost_others_theirs(tokens, clock):
    with traffic(None, **POOLS) as server:
        turns = [server.serve(text(260), **retain()) for _ in range(5)]
        server.serve(text(tokens), **retain(1))
        clock.seconds += 5
        flood(server)
        check_hints(server.engine.cache.contents)
        assert all(resumes(server, turn) for turn in turns)


def test_a_retained_document_outlasts_the_questions_about_it():
    with traffic(None, shape="swa+mamba", **POOLS) as server:
        document = server.serve(text(512), **retain())
        for _ in range(3):
            assert server.serve([*document.prompt, *text(100)], **release()).hit >= 448
            flood(server)


def test_one_prompt_sent_over_and_over_has_few_holds():
    with traffic(None, **POOLS) as server:
        prompt = text(260)
        for _ in range(100):
            server.serve(prompt, **retain())
        retention = server.engine.cache.contents.hints.retention
        assert (
            0
            < len(*(held.points for held in retention.tiers.values()))
            <= 2 * MOST_RETAINS_PER_POINT
        )


@each_layout
def test_a_retracted_request_is_retained_once(layout):
    with serving(policy=None, **POOLS | layout) as server:
        turn = server.submit(text(260), 70, **retain())
        while not server.running:
            server.prefill()
        server.retract(turn)
        server.run()
        flood(server, 30)
        assert resumes(server, turn)
        assert outcomes(server) == {"retained": 1}


@pytest.mark.parametrize("write_policy", WRITE_POLICIES)
@pytest.mark.parametrize("shape", ["full", "swa+mamba"])
def test_what_the_device_cannot_retain_the_host_does(write_policy, shape):
    pools = POOLS | {"tokens": 1024, "window_tokens": 768, "states": 12}
    with serving_with_host(write_policy, 4, shape=shape, **pools) as server:
        turns = [server.serve(text(260), **retain()) for _ in range(5)]
        for _ in range(24):
            server.serve(follow_up(server.serve(text(260))))
        check_hints(server.engine.cache.contents)
        assert min(server.host.resumes_at(follow_up(turn)) for turn in turns) >= 192
        assert outcomes(server) == {"retained": 5}


# Release


def converse(server, prompt, turns, last=None, earlier=None, client="sends the output back"):
    turn = server.serve(prompt, 70, **earlier or {})
    for left in reversed(range(turns - 1)):
        hint = earlier if left else last
        turn = server.serve(CLIENTS[client](turn) + text(90), 70, **hint or {})
    return turn


def evict_as_much_as(server, tokens):
    server.evict(full=tokens)
    check_hints(server.engine.cache.contents)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("earlier", [None, retain()], ids=["", "retained until then"])
def test_a_released_conversation_goes_first_and_whole(shape, earlier):
    with serving(policy=None, shape=shape, page=16) as server:
        older = converse(server, text(200), 3)
        before = server.engine.used().full
        ended = converse(server, text(200), 3, release(), earlier)
        assert server.cached(follow_up(ended)) >= len(ended.prompt) - 64  # nothing is freed yet
        evict_as_much_as(server, server.engine.used().full - before)
        assert server.cached(follow_up(ended)) == 0
        assert server.engine.used().full == before
        assert resumes(server, older)
        assert outcomes(server)["released"] == 1


@pytest.mark.parametrize("reply", [3, 8, 40])
def test_a_retained_conversation_can_be_released_afterwards(reply):
    with serving(policy=None, page=16) as server:
        turn = server.serve(text(260), reply, **retain())
        server.serve([*turn.prompt, *turn.output], **release())
        assert not any(retained(server.engine.cache.contents.device))


@pytest.mark.parametrize("shape", ["full", "swa+mamba"])
@pytest.mark.parametrize("turns", [1, 2])
def test_releasing_clients_keep_their_system_prompt_through_eviction(shape, turns):
    with traffic(None, shape=shape, **POOLS) as server:
        system, hits = text(512), []
        for _ in range(8):
            hints = [*[{}] * (turns - 1), release()]
            turn = server.serve(system + text(100), 70, **hints[0])
            hits.append(turn.hit)
            for hint in hints[1:]:
                server.serve(follow_up(turn, 90), 70, **hint)
            flood(server, 5)
        assert min(hits[3:]) >= 512


def released_depths(server):
    device = server.engine.cache.contents.device
    return [
        node.start for node in device.tree.nodes() if min(device.protections.get(node, [0])) < 0
    ]


@pytest.mark.parametrize("shape", SHAPES)
class TestNobodyReleasesWhatAnotherUses:
    @pytest.fixture
    def server(self, shape):
        with serving(policy=None, shape=shape, page=16) as server:
            yield server

    def test_a_system_prompt(self, server):
        system = text(256)
        converse(server, system + text(100), 1)
        converse(server, system + text(100), 3, release())
        assert min(released_depths(server)) >= 256

    @pytest.mark.parametrize("hint", [{}, retain()], ids=["", "retained"])
    def test_the_same_prompt(self, server, hint):
        first = server.serve(text(260), 70, **hint)
        server.serve(first.prompt, first.output, **release())
        assert released_depths(server) == []
        assert outcomes(server)["refused"] == 1

    def test_the_same_prompt_at_the_same_time(self, server):
        prompt, output = text(200), text(70)
        server.submit(prompt, output, **release())
        server.submit(prompt, output)
        server.run()
        assert released_depths(server) == []

    def test_a_retained_turn_without_its_reply(self, server):
        turn = converse(server, text(200), 3, retain())
        server.serve([*turn.prompt, *text(200)], 70, **release())
        assert min(released_depths(server)) >= len(turn.prompt) - 80

    def test_a_turn_that_another_request_is_continuing(self, server):
        turn = converse(server, text(200), 2)
        server.submit(follow_up(turn), 900)
        server.prefill()
        ending = server.submit(follow_up(turn, 200), 1, **release())
        while ending.remaining:
            server.prefill()
        assert all(depth >= len(turn.prompt) for depth in released_depths(server))

    def test_another_salt(self, server):
        turn = converse(server, text(200), 2)
        server.serve(follow_up(turn), 70, cache_salt="other", **release())
        server.evict(full=len(turn.prompt))
        assert resumes(server, turn)

    def test_a_conversation_that_goes_on_after_all(self, server):
        turn = converse(server, text(200), 3, release())
        assert released_depths(server)
        assert resumes(server, turn)
        assert released_depths(server) == []


def test_write_back_does_not_copy_what_is_released():
    with serving_with_host("write_back", shape="swa+mamba", **POOLS) as server:
        kept, ended = converse(server, text(200), 2), converse(server, text(200), 2, release())
        server.evict(full=4096)
        server.link.finish()
        hits = [server.host.resumes_at(follow_up(turn)) for turn in (kept, ended)]
        assert hits[0] >= len(kept.prompt) and hits[1] == 0


def test_the_host_evicts_what_is_released_first():
    with serving_with_host("write_through", shape="swa+mamba", **POOLS) as server:
        kept, ended = converse(server, text(200), 2), converse(server, text(200), 2, release())
        server.engine.drain()
        server.engine.cache.evict_host(len(ended.prompt))
        hits = [server.host.resumes_at(follow_up(turn)) for turn in (kept, ended)]
        assert hits[0] >= len(kept.prompt) and hits[1] == 0


# Bad hints


@pytest.mark.parametrize(
    ("actions", "counts"),
    [
        ([], {}),
        ([action("kv.fetch", source="elsewhere")], {"unknown": 1}),
        ([action(RETAIN, "2.0", ttl_seconds=9)], {"unknown": 1}),
        ([action(RETAIN)], {"malformed": 1}),
        *(
            ([action(RETAIN, ttl_seconds=ttl)], {"malformed": 1})
            for ttl in (0, -1, "60", True, None, [60], {}, float("nan"))
        ),
    ],
)
def test_an_unknown_or_malformed_action_is_counted_and_ignored(actions, counts, caplog):
    with traffic(None, **POOLS) as server:
        turn = server.serve(text(600), **hinted(*actions))
        flood(server)
        assert not resumes(server, turn)
        assert outcomes(server) == counts
        assert ("a hint was ignored" in caplog.text) == ("malformed" in counts)


def test_a_good_action_counts_beside_bad_ones():
    good = action(RETAIN, "1", ttl_seconds=0.5, comment="a field that we do not know")
    with traffic(None, **POOLS) as server:
        fields = hinted(action("other"), action(RETAIN), good, action("unified-cache.release"))
        turn = server.serve(text(260), **fields)
        flood(server)
        assert resumes(server, turn)
        assert outcomes(server) == {"retained": 1, "unknown": 1, "malformed": 2}


def test_without_hints_or_priorities_nothing_is_built():
    with serving(policy=None, shape="swa+mamba") as server:
        server.converse(12)
        contents = server.engine.cache.contents
        assert (contents.hints.retention, contents.device.tenants) == (None, None)
        assert not contents.priorities.tiers


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
