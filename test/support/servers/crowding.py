"""Conversations that overflow small pools, each reply held to the exact model's oracle."""

from support.servers.kl import OUR_CACHE
from unified_cache.tools.conversations import play, reusable_tokens, write_turns
from unified_cache.tools.exactness import matches_oracle

TOKENS = 1536
SMALL_POOLS = [
    *OUR_CACHE,
    *("--max-total-tokens", TOKENS, "--max-mamba-cache-size", 24, "--chunked-prefill-size", 64),
]
PAGED = [
    *("--page-size", 16, "--mamba-track-interval", 32),
    *("--mamba-radix-cache-strategy", "extra_buffer"),
]
HOST_TIER = ["--enable-hierarchical-cache", "--hicache-ratio", 4]


def assert_exact_under_eviction(client, model, turns=48):
    """Return the share of the reusable tokens that were reused."""
    played = list(play(client, write_turns(turns), logprobs=True))
    assert [at for at, turn in enumerate(played) if not matches_oracle(model, turn)] == []
    reusable = reusable_tokens(played)
    distinct = sum(len(turn.prompt) + len(turn.reply.output_ids) for turn in played) - reusable
    assert distinct > 2 * TOKENS, "the pools were not turned over"
    share = sum(turn.reply.cached_tokens for turn in played) / reusable
    assert share > 0.4, "the cache hardly hit"
    return share
