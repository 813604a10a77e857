"""More agents than fit, and a burst, on a real server. Every reply is held to the oracle."""

import random
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
from prometheus_client.parser import text_string_to_metric_families
from sglang.test.ci.ci_register import register_cpu_ci

from support.servers.crowding import PAGED
from support.servers.disaggregation import disaggregated
from support.servers.kl import OUR_CACHE
from support.servers.operations import text
from unified_cache.cpu.exact import ExactModel
from unified_cache.cpu.server import CpuServer
from unified_cache.tools.client import Client, Generation
from unified_cache.tools.conversations import PlayedTurn
from unified_cache.tools.exactness import matches_oracle

register_cpu_ci(est_time=200, suite="nightly")

MODEL = ExactModel("MSFMSF")
AGENTS, TURNS, CONTEXT = 24, 300, 400
FLAGS = [
    *OUR_CACHE,
    *PAGED,
    *("--max-total-tokens", 4096, "--max-mamba-cache-size", 128, "--chunked-prefill-size", 256),
    *("--swa-full-tokens-ratio", 1, "--enable-metrics"),
]
EXPLAIN = {"UNIFIED_CACHE_EXPLAIN": "1"}


def generate(client, prompt, length=4, **fields):
    """One prompt, or a list of them."""
    sampling = {"temperature": 0, "max_new_tokens": length, "ignore_eos": True}
    body = {"input_ids": prompt, "sampling_params": sampling, **fields}
    return client._post("/generate", json=body).json()


def assert_exact(played):
    for prompt, reply in played:
        assert reply["meta_info"]["finish_reason"]["type"] == "length"
        assert matches_oracle(MODEL, PlayedTurn(prompt, Generation(reply["output_ids"], [], 0, 0)))


def play_agents(client, fields=lambda _: {}):
    """Return each turn's `meta_info`. Every agent sends its next turn at once."""
    turns, played = count(), []

    def agent(number):
        prompt, rng = [16 + number, *text(CONTEXT, number)], random.Random(number)
        while next(turns) < TURNS:
            reply = generate(client, prompt, rng.randrange(2, 20), **fields(number))
            played.append((prompt, reply))
            prompt = prompt + reply["output_ids"] + text(2, number)

    with ThreadPoolExecutor(AGENTS) as pool:
        list(pool.map(agent, range(AGENTS)))
    assert_exact(played)  # only now, or the oracle would be slower than the server
    return [reply["meta_info"] for _, reply in played]


def computed(turns):
    assert len(turns) == TURNS
    return sum(turn["prompt_tokens"] - turn["cached_tokens"] for turn in turns)


def held_on_metrics(url, cause):
    samples = (s for f in text_string_to_metric_families(Client(url).metrics()) for s in f.samples)
    name = "sglang:unified_cache_hold_seconds_count"
    return sum(s.value for s in samples if s.name == name and s.labels["cause"] == cause)


@pytest.fixture(scope="module")
def without_admission():
    with CpuServer(MODEL, FLAGS, env={"UNIFIED_CACHE_ADMISSION": "0"}) as server:
        return computed(play_agents(Client(server.url)))


@pytest.mark.parametrize("ranks", ["", "--tp-size 2", "--pp-size 2"])
def test_agents_that_do_not_fit_get_twice_the_turns_for_their_prefill(without_admission, ranks):
    with CpuServer(MODEL, [*FLAGS, *ranks.split()], env=EXPLAIN) as server:
        turns = play_agents(client := Client(server.url))
        held = [turn for turn in turns if turn["unified_cache"]["held_for"] == "room"]
        assert all(turn["unified_cache"]["held_seconds"] > 0 for turn in held)
        generate(client, text(8, 0))  # its end publishes the counts
        assert held_on_metrics(server.url, "room") == len(held) > 0

        # One call with several prompts queues them together.
        prompts = [[99, *text(160, 1), 100 + number, *text(20, 2)] for number in range(6)]
        replies = generate(client, prompts)
    assert_exact(zip(prompts, replies, strict=True))
    assert sum(reply["meta_info"]["cached_tokens"] >= 128 for reply in replies) >= 4
    print(f"prefill tokens: {computed(turns)}, and {without_admission} without admission")
    assert 2 * computed(turns) <= without_admission


def test_one_replica_of_dp_attention_holds_while_the_other_does_not(without_admission):
    ranks = "--tp-size 2 --attn-dp-size 2 --max-mamba-cache-size 256 --chunked-prefill-size 512"
    with CpuServer(MODEL, [*FLAGS, *ranks.split()], env=EXPLAIN) as server:
        turns = play_agents(Client(server.url), lambda agent: {"routed_dp_rank": int(agent == 0)})
    held = [turn for turn in turns if turn["unified_cache"]["held_for"] == "room"]
    assert {turn["dp_rank"] for turn in turns} == {0, 1}
    assert {turn["dp_rank"] for turn in held} == {0}
    assert 2 * computed(turns) <= without_admission


def test_a_prefill_server_lets_hits_pass():
    roomy = ["--max-total-tokens", 1 << 15, "--num-reserved-decode-tokens", 32]
    with disaggregated(MODEL, FLAGS, decode=roomy) as pair:
        assert len(play_agents(pair)) == TURNS
        assert held_on_metrics(pair.prefill.url, "room") > 0
        assert held_on_metrics(pair.decode.url, "room") == 0


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
