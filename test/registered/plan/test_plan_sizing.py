"""How memory is split, and how the best split is found."""

import math
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sglang.test.ci.ci_register import register_cpu_ci

from unified_cache.plan import search
from unified_cache.plan.search import Mix, Splitter
from unified_cache.plan.units import parse_bytes
from unified_cache.sizing.rule import Needs, Sizes

register_cpu_ci(est_time=3, suite="unit")

HYBRID = Needs(
    slot_bytes=Sizes(1, 5, 3072),
    context=1 << 20,
    window=1024,
    usual_window_tokens=1152,
    most_window_tokens=1280,
    prefill_tokens=16_384,
    states_per_request=5,
)


def splitter_for(longest, page=64, running=8):
    return Splitter(HYBRID.slot_bytes, page, longest, search.least_sizes(HYBRID, running))


@pytest.mark.parametrize(
    ("text", "size"),
    [
        *[("60GiB", 60 << 30), ("1.5 tib", 3 << 39), ("1.8MiB", 1_887_436), ("2KiB", 2048)],
        *[("30.72GB", 30_720_000_000), ("4.1GB", 4_100_000_000), ("512B", 512)],
        *[("2kB", 2000), ("2MB", 2_000_000), (".5TB", 500_000_000_000)],
    ],
)
def test_sizes(text, size):
    assert parse_bytes(text) == size


@pytest.mark.parametrize("text", ["60", "60G", "-1GiB", "0GiB", "nanGiB", "1,5GiB", "9999TiB", ""])
def test_doubtful_sizes_are_refused(text):
    with pytest.raises(ValueError, match=r"such as 60GiB|more than 0"):
        parse_bytes(text)


@settings(deadline=None, derandomize=True, database=None)
@given(
    spare=st.integers(0, 10**10),
    mix=st.builds(Mix, st.floats(1e-6, 2), st.floats(1e-7, 1)),
    page=st.sampled_from([1, 16, 64]),
    running=st.integers(1, 256),
    longest=st.integers(2, 10**6),
)
def test_a_split_fits_serves_and_follows_from_its_flags(spare, mix, page, running, longest):
    splitter = splitter_for(longest, page, running)
    memory = splitter.least_memory + spare
    split = splitter.split(memory, mix)
    taken = split.allocated.bytes_at(HYBRID.slot_bytes)
    assert 0.98 * memory - 3072 * (page + 1) < taken <= memory
    assert split.tokens > longest + 6
    assert split.window_tokens > running * 1024 + min(8192, longest)
    assert split.states >= 5 * running
    assert HYBRID.requests_for(split.sizes) >= running
    tokens, ratio, states = map(float, split.flags()[1::2])
    assert 0 < ratio <= 1
    assert (tokens, int(tokens * ratio) // page * page, states) == split[:3]


@pytest.mark.parametrize("peak", [Mix(0.2, 1 / 8192), Mix(0.4, 1 / 4096), Mix(0.0125, 1 / 32768)])
def test_the_search_climbs_from_the_usual_splits_to_a_peak(peak):
    def distance(split):
        return sum(abs(math.log2(a / b)) for a, b in zip(search.mix_of(split), peak, strict=True))

    splitter, memory = splitter_for(100_000), 12_000_000
    climb = search.Search(splitter, memory, search.USUAL, lambda some: [-distance(s) for s in some])
    usual = [split.tokens for split in climb.rates]
    assert usual == pytest.approx([memory / 5.9, memory / 2.375, memory / 1.34375], rel=0.001)
    start = distance(climb.best)
    for _ in range(search.ROUNDS):
        climb.refine()
    assert distance(climb.best) <= max(0.05, start - 0.95)
    assert len(climb.rates) <= 11


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
