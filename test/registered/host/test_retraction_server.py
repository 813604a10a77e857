"""Servers that are made to retract, at their defaults, give every request the right reply."""

import random
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.servers.crowding import PAGED, SMALL_POOLS, assert_exact_under_eviction
from support.servers.disaggregation import disaggregated
from support.servers.drafts import mtp_flags
from unified_cache.cpu.exact import ExactModel
from unified_cache.cpu.server import CpuServer
from unified_cache.tools.conversations import write_text
from unified_cache.tools.exactness import matches_oracle_logprobs

register_cpu_ci(est_time=300, suite="nightly")

FLAGS = [*SMALL_POOLS, *PAGED, "--num-reserved-decode-tokens", 32]
DECODE_CACHE = ["--disaggregation-decode-enable-radix-cache"]
MODEL = ExactModel("MSFMSF", 20)


def retracting(interval):
    return {"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": str(interval)}


def retractions(server):
    return server.log().count("#retracted_reqs: 1")


def assert_exact_under_retraction(pair, model=MODEL):
    assert_exact_under_eviction(pair, model)
    assert retractions(pair.decode) > 10


def test_a_decode_server_resumes_from_the_right_state_and_caches_no_wrong_one():
    with disaggregated(MODEL, FLAGS, decode=DECODE_CACHE, decode_env=retracting(7)) as pair:
        assert_exact_under_retraction(pair)


def test_so_does_one_that_has_no_cache_and_began_as_a_prefill_server():
    flags = ["--disable-radix-cache", "--enable-pd-role-switch"]
    with disaggregated(MODEL, FLAGS, decode=flags, decode_env=retracting(7), switches=True) as pair:
        assert_exact_under_retraction(pair)


def test_so_do_pipeline_stages():
    flags = [*FLAGS, "--pp-size", 2]
    with disaggregated(MODEL, flags, decode_env=retracting(7)) as pair:
        assert_exact_under_retraction(pair)


def test_so_does_one_that_speculates(tmp_path):
    model = ExactModel("MFMF")
    flags = [*FLAGS, *mtp_flags(model, tmp_path)]
    with disaggregated(model, flags, decode_env=retracting(3)) as pair:
        assert_exact_under_retraction(pair, model)


def test_a_retraction_shifts_no_input_logprobs():
    """SGLang retracts the longest of the newest prompts, whose prefill is often still in flight."""
    rng = random.Random(0)
    prompts = [write_text(rng, rng.randint(4, 20)) for _ in range(200)]
    flags = [*SMALL_POOLS, *PAGED, "--max-running-requests", 8, "--max-mamba-cache-size", 48]
    with CpuServer(MODEL, flags, env=retracting(2)) as server, ThreadPoolExecutor(16) as users:

        def is_right(prompt):
            body = {"input_ids": prompt, "return_logprob": True, "logprob_start_len": 0}
            body["sampling_params"] = {"temperature": 0, "max_new_tokens": 3, "ignore_eos": True}
            reply = httpx.post(f"{server.url}/generate", json=body, timeout=120, trust_env=False)
            entries = reply.raise_for_status().json()["meta_info"]["input_token_logprobs"]
            logprobs = [entry[0] for entry in entries[1:]]
            return matches_oracle_logprobs(MODEL, prompt[:1], prompt[1:], logprobs)

        assert list(users.map(is_right, prompts)).count(False) == 0
        assert retractions(server) > 10


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
