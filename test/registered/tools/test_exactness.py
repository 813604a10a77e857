"""The demo's checks accept a right reply and notice a wrong one."""

import random
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from sglang.test.ci.ci_register import register_cpu_ci

from unified_cache.cpu.exact import ExactModel
from unified_cache.tools.client import ClientError, Generation
from unified_cache.tools.conversations import PlayedTurn
from unified_cache.tools.exactness import matches_cold_run, matches_oracle, matches_oracle_logprobs

register_cpu_ci(est_time=1, suite="unit")
pytestmark = pytest.mark.without_sglang

MODEL = ExactModel()
PROMPT = list(range(1, 80))


@pytest.fixture(scope="module")
def reply():
    tokens, logprobs = [], []
    for _ in range(6):
        best = torch.tensor(MODEL.logits(PROMPT + tokens)[-1]).log_softmax(0).max(0)
        tokens.append(best.indices.item())
        logprobs.append(best.values.item())
    return Generation(tokens, logprobs, 0)


def nudged(reply):
    return replace(reply, logprobs=[*reply.logprobs[:-1], reply.logprobs[-1] - 0.01])


def scoring(cold):
    return SimpleNamespace(url="server", isolated=lambda: SimpleNamespace(score=lambda *_: cold))


def test_the_oracle_accepts_greedy_decoding(reply):
    assert matches_oracle(MODEL, PlayedTurn(PROMPT, reply))
    assert matches_oracle(MODEL, PlayedTurn(PROMPT, replace(reply, logprobs=[])))


def test_the_oracle_notices_a_token_a_logprob_or_a_stale_prefix(reply):
    other_tokens = [*reply.output_ids[:-1], reply.output_ids[-1] ^ 1]
    assert not matches_oracle(MODEL, PlayedTurn(PROMPT, replace(reply, output_ids=other_tokens)))
    assert not matches_oracle(MODEL, PlayedTurn(PROMPT, nudged(reply)))
    assert not matches_oracle(MODEL, PlayedTurn([99, *PROMPT[1:]], reply))


def test_either_token_of_a_tie_is_greedy():
    text = random.Random(0).choices(range(MODEL.vocab_size), k=20_000)
    best = torch.tensor(MODEL.logits(text)).topk(3)
    at = (best.values[:, 0] == best.values[:, 1]).nonzero()[0].item()
    verdicts = [
        matches_oracle(MODEL, PlayedTurn(text[: at + 1], Generation([token], [], 0)))
        for token in best.indices[at].tolist()
    ]
    assert verdicts == [True, True, False]


def test_the_oracle_scores_tokens_that_it_would_not_choose():
    context, tokens = PROMPT[:70], PROMPT[70:]
    table = torch.tensor(MODEL.logits(PROMPT)).log_softmax(1)
    logprobs = [table[at - 1, PROMPT[at]].item() for at in range(70, len(PROMPT))]
    assert matches_oracle_logprobs(MODEL, context, tokens, logprobs)
    assert not matches_oracle_logprobs(MODEL, context, tokens, [*logprobs[1:], logprobs[0]])
    assert not matches_oracle_logprobs(MODEL, context, tokens, logprobs[:-1])


def test_a_cold_run_must_give_the_same_logprobs(reply):
    assert matches_cold_run(scoring(reply), PlayedTurn(PROMPT, reply))
    assert not matches_cold_run(scoring(nudged(reply)), PlayedTurn(PROMPT, reply))


def test_a_comparison_that_would_prove_nothing_is_refused(reply):
    with pytest.raises(ClientError, match="cache salt"):
        matches_cold_run(scoring(replace(reply, cached_tokens=16)), PlayedTurn(PROMPT, reply))
    with pytest.raises(ValueError, match="no logprobs"):
        matches_cold_run(scoring(reply), PlayedTurn(PROMPT, replace(reply, logprobs=[])))


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
