"""The exact model is sensitive to all that a cache could get wrong, and to nothing else."""

import sys

import numpy as np
import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from unified_cache.cpu.exact import ExactModel

register_cpu_ci(est_time=2, suite="unit")

TOKENS = list(range(100, 400))


def positions_changed_by_the_first_token(model):
    changed = model.logits(TOKENS) != model.logits([7, *TOKENS[1:]])
    return np.flatnonzero(changed.any(axis=1)).tolist()


@pytest.mark.parametrize("pattern", ["F", "MS", "MSFMSF"])
def test_full_attention_and_mamba_never_forget(pattern):
    assert positions_changed_by_the_first_token(ExactModel(pattern)) == list(range(len(TOKENS)))


def test_a_token_sees_exactly_one_window_back():
    assert positions_changed_by_the_first_token(ExactModel("S", window=8)) == list(range(9))


def test_later_tokens_change_no_earlier_logit():
    model = ExactModel()
    assert np.array_equal(model.logits(TOKENS)[:77], model.logits(TOKENS[:77]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pattern": ""}, "Bad pattern"),
        ({"pattern": "MM"}, "at least one F or S"),
        ({"pattern": "FX"}, "Bad pattern 'FX'"),
        ({"window": 0}, "window must be a positive integer"),
        ({"vocab_size": 1.5}, "vocab_size must be a positive integer"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        ExactModel(**settings)


@pytest.mark.parametrize("ids", [[], [-1], [512]])
def test_tokens_outside_the_vocabulary_are_refused(ids):
    with pytest.raises(ValueError, match="from 0 to 511"):
        ExactModel().logits(ids)


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
