"""Two workers behind the real smg and the real NVIDIA Dynamo. `Chat` checks every reply."""

import sys

import anthropic
import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.capabilities import RUNS_UNDER_DYNAMO, needs
from support.in_process.hints import action, envelope
from support.servers import fleets
from support.servers.chats import FLAGS, PAGE, Chat, agents, save_model, words
from support.servers.kl import OUR_CACHE
from support.servers.network import in_private_network
from unified_cache.cpu.exact import ExactModel
from unified_cache.names import CHECKPOINT

register_cpu_ci(est_time=240, suite="nightly")

EXPLAINS = {"UNIFIED_CACHE_EXPLAIN": "1"}
KEEPS_HITS = ["--router-mode", "kv", "--router-prefill-load-scale", "8"]
ASKS_DYNAMO = {"nvext": {"extra_fields": ["timing"]}}


@pytest.fixture(autouse=True)
def routers():
    fleets.install()


def served(worker):
    return worker.log().count("unified-cache: explain")


def check_follow_ups(fleet):
    turns = agents(fleet)
    assert sum(turn.resumes for turn in turns) >= 0.9 * len(turns)
    # Without a shared system prompt, conversations are spread over the workers.
    turns = agents(fleet, turns=3, system=0)
    assert sum(turn.resumes for turn in turns) >= 0.9 * len(turns)
    assert all(map(served, fleet.workers))


def chat_and_its_worker(fleet):
    before, chat = list(map(served, fleet.workers)), Chat(fleet)
    chat.say(words(400))
    assert chat.say(words(50)).resumes
    (worker,) = (w for w, count in zip(fleet.workers, before, strict=True) if served(w) > count)
    return chat, worker


def second_hit(fleet, field=None):
    """On a prefix that two chats share and `field` marks. The fleet has one worker."""
    shared, fields = words(20 * PAGE + 1), {}
    if field == "kv_hints":
        fields[field] = envelope(action(CHECKPOINT, positions=[len(shared)]))
    chats = (Chat(fleet, shared, is_marked=field == "cache_control") for _ in range(2))
    return [chat.say(words(200), **fields).hit for chat in chats][1]


def second_hit_of_messages(fleet):
    marked = {"type": "text", "text": words(20 * PAGE + 1), "cache_control": {"type": "ephemeral"}}
    with anthropic.Anthropic(base_url=fleet.url, api_key="none") as client:
        for _ in range(2):
            messages = [{"role": "user", "content": words(200)}]
            reply = client.messages.create(
                model=fleets.NAME, max_tokens=8, system=[marked], messages=messages
            )
    return reply.usage.cache_read_input_tokens


def explains(fleet):
    return "unified_cache" in Chat(fleet).say(words(50)).reply


@in_private_network
def test_behind_smg(tmp_path):
    with fleets.Smg(tmp_path, save_model(tmp_path / "model"), FLAGS, env=EXPLAINS) as fleet:
        fleet.route()
        check_follow_ups(fleet)

        moved, worker = chat_and_its_worker(fleet)
        worker.stop()
        fleet.wait_for(1)
        assert moved.say(words(50)).hit == 0
        assert second_hit(fleet) == second_hit(fleet, "cache_control") == 0
        assert second_hit(fleet, "kv_hints") == second_hit_of_messages(fleet) == 20 * PAGE
        assert explains(fleet)
        with worker:
            fleet.wait_for(2)
            assert all(moved.say(words(50)).resumes for _ in range(3))
            assert not served(worker)


@needs(RUNS_UNDER_DYNAMO)
@in_private_network
def test_behind_dynamo(tmp_path):
    with fleets.Dynamo(tmp_path, save_model(tmp_path / "model"), FLAGS, env=EXPLAINS) as fleet:
        fleet.route(*KEEPS_HITS)
        check_follow_ups(fleet)

        def expected_hit(turn):
            return turn.reply["nvext"]["timing"]["kv_hit_rate"] * turn.prompt

        chat, worker = chat_and_its_worker(fleet)
        turn = chat.say(words(50), **ASKS_DYNAMO)
        assert turn.resumes and expected_hit(turn) == pytest.approx(turn.hit, abs=2 * PAGE)
        worker.stop()
        fleet.wait_for(1)
        assert second_hit(fleet, "cache_control") == 0 and not explains(fleet)
        with pytest.raises(AssertionError, match=r"Unsupported.*kv_hints"):
            second_hit(fleet, "kv_hints")
        with worker:
            fleet.wait_for(2)
            turn = chat.say(words(50), **ASKS_DYNAMO)
            assert turn.hit == expected_hit(turn) == 0
            assert chat.say(words(50)).resumes


@needs(RUNS_UNDER_DYNAMO)
@in_private_network
def test_under_dynamo_our_defaults_apply_and_so_does_what_was_typed(tmp_path):
    model = save_model(tmp_path / "model", ExactModel("SFSF", vocab_size=256))
    variable = {"UNIFIED_CACHE_EVICTION_POLICY": "frequency"}
    for flags, policy in ([], "frequency"), (["--radix-eviction-policy", "lru"], "lru"):
        flags = [*OUR_CACHE, "--page-size", PAGE, *flags]
        with fleets.Dynamo(tmp_path, model, flags, count=1, env=variable, memory=1 << 24) as fleet:
            log = fleet.workers[0].log()
        assert f"with the policy {policy}." in log
        assert "The cache added --enable-unified-memory" in log


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
