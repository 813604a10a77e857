"""Hold a server to answers computed outside it. KL alone would pass one that is always wrong."""

import pytest

from unified_cache.tools.consistency import compare
from unified_cache.tools.conversations import write_turns
from unified_cache.tools.exactness import matches_oracle


def assert_matches_exact_model(client, model, turns=24):
    report = compare(client, write_turns(turns, users=4))
    kl = (report.prefill_vs_decode, report.hit_vs_cold)
    assert kl == (0, 0), f"KL is {kl}"
    for index, request in enumerate(report.requests):
        assert matches_oracle(model, request.turn), f"turn {index} of {report.cached_tokens}"


def assert_matches_transformers(client, model):
    import torch

    prompt = list(range(16, 166))
    reply = client.isolated().generate(prompt, 16, logprobs=True)
    with torch.no_grad():
        logits = model(torch.tensor([prompt + reply.output_ids[:-1]])).logits[0, len(prompt) - 1 :]
    expected = logits.log_softmax(-1).max(-1)
    assert reply.output_ids == expected.indices.tolist()
    assert reply.logprobs == pytest.approx(expected.values.tolist(), abs=1e-4)
