"""The KL comparison blames the right thing. The KL tests run it against real servers."""

import math
import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from unified_cache.tools.client import ClientError, Generation
from unified_cache.tools.consistency import compare, kl_divergence
from unified_cache.tools.conversations import Turn

register_cpu_ci(est_time=2, suite="unit")

TURNS = [Turn(None, (1, 2, 3), 2), Turn(0, (4,), 2)]


class FaultyClient:
    """Stands for a server with a chosen fault, on which only the second turn hits."""

    def __init__(self, hit_error=0.0, miss_error=0.0, cold_cached_tokens=0):
        self.url = "the faulty server"
        self.hit_error, self.miss_error = hit_error, miss_error
        self.cold_cached_tokens = cold_cached_tokens

    def isolated(self):
        return self

    def generate(self, prompt, length, **_):
        cached, error = (4, self.hit_error) if len(prompt) > 3 else (0, self.miss_error)
        return Generation([9] * length, [-1 + error] * length, cached)

    def score(self, prompt, output_ids):
        return Generation(output_ids, [-1.0] * len(output_ids), self.cold_cached_tokens)


def test_the_estimate_is_the_true_kl_when_tokens_come_in_proportion():
    sampled = [math.log(p) for p in (0.75, 0.75, 0.75, 0.25)]
    true_kl = 0.75 * math.log(0.75 / 0.5) + 0.25 * math.log(0.25 / 0.5)
    assert kl_divergence(sampled, [math.log(0.5)] * 4) == pytest.approx(true_kl)


def test_one_bit_of_a_float32_logprob_shows():
    assert kl_divergence([-1.0, -2.0], [-1.0, -2.0]) == 0
    assert kl_divergence([-1.0, -2.0], [-1.0 - 2**-23, -2.0]) > 0


@pytest.mark.parametrize(("sampled", "other"), [([], []), ([-1.0], [-1.0, -1.0])])
def test_logprobs_must_pair_up(sampled, other):
    with pytest.raises(ValueError, match="same one or more tokens"):
        kl_divergence(sampled, other)


def test_a_wrong_hit_is_blamed_on_the_cache():
    report = compare(FaultyClient(hit_error=0.01), TURNS)
    assert report.cached_tokens == [0, 4]
    assert report.prefill_vs_decode == 0
    assert report.hit_vs_cold > 1e-5


def test_a_wrong_miss_is_blamed_on_the_kernels():
    report = compare(FaultyClient(miss_error=0.01), TURNS)
    assert report.prefill_vs_decode > 1e-5
    assert report.hit_vs_cold == 0


def test_no_hit_or_a_nan_passes_no_limit():
    assert math.isnan(compare(FaultyClient(), TURNS[:1]).hit_vs_cold)
    assert math.isnan(compare(FaultyClient(hit_error=math.nan), TURNS).hit_vs_cold)


def test_a_server_that_ignores_the_salt_is_refused():
    with pytest.raises(ClientError, match="fresh cache salt"):
        compare(FaultyClient(cold_cached_tokens=2), TURNS)


def test_no_turns_are_refused():
    with pytest.raises(ValueError, match="no turns"):
        compare(FaultyClient(), [])


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
