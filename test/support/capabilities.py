"""What the installed SGLang does, where its releases differ.

A test asks for a capability by name, and never for a version. Each capability gives the first
tested release that has it, or the first that no longer has it, so a new release starts with those
of the release before it. Differences in how SGLang is called are in `support.sglang_api`.
"""

import pytest
import sglang
from packaging.version import Version

_INSTALLED = Version(sglang.__version__).release


def since(release):
    # A build from SGLang's source calls itself 0.0.0, and is taken to be the newest.
    return not any(_INSTALLED) or Version(release).release <= _INSTALLED


def gone_in(release):
    return not since(release)


def by_release(values):
    """The value of the newest release, up to the installed one. `values` lists the oldest first."""
    return [value for release, value in values.items() if since(release)][-1]


def needs(capability):
    return pytest.mark.skipif(not capability, reason="the installed SGLang does not do this")


# Checkpoints and eviction

SPLITS_PREFILL_AT_A_FORK = since("1.0.1")
"""A prompt can then leave a state at a fork or a margin, and another at its end. Otherwise each
forward pass leaves one state."""
HAS_CHECKPOINT_LEVELS = since("1.0.1")
"""At the default level, stock keeps no state at the end of a chunk."""
HAS_STATE_COST_POLICY = since("1.0.1")
HAS_JOINT_LRU_POLICY = since("1.0.1")

# Requests and routes

SHARES_A_SESSIONS_HISTORY = since("1.0.1")
HAS_BIDIRECTIONAL_PREFIXES = since("1.0.1")
HAS_GRPC_SERVER = gone_in("1.0.1")
RUNS_UNDER_DYNAMO = gone_in("1.0.1")
"""Dynamo 1.6.1's worker imports a class that has since moved, whatever the cache."""
LOADS_PLUGINS_IN_TOKENIZER_WORKERS = since("1.0.1")
ACCEPTS_A_SCHEDULE_POLICY_THAT_IT_LACKS = gone_in("1.0.1")
"""`--schedule-policy priority` passes the parser, and stops the scheduler."""

# Models

HAS_SEVERAL_WINDOW_POOLS = since("1.0.1")
SERVES_UNLIMITED_OCR = since("1.0.1")
SERVES_DEEPSEEK_V4_1 = since("1.0.1")
HAS_FP4_INDEXER_FLAGS = since("1.0.1")
KEEPS_A_STATE_FOR_EACH_DRAFT_TOKEN = gone_in("1.0.1")

# Shared memory

OVERADMITS_ON_SHARED_MEMORY = gone_in("1.0.1")
"""Stock can then run out of memory in a prefill. The cache has hooks against that."""
ADMITS_HYBRIDS_BY_EACH_POOLS_SHARE = gone_in("1.0.1")
CHECKS_SHARED_BUDGET_FIRST = since("1.0.1")
"""Too little shared memory is then refused before any pool is sized."""
ROUNDS_HYBRID_MEMORY_DOWN = since("1.0.1")
"""To a multiple of 4 KiB."""
CHARGES_POOLS_FOR_THE_REQUEST_TABLE = since("1.0.1")
COMPACTS_PAGE_BY_PAGE = gone_in("1.0.1")
RECLAIMS_SHARED_MEMORY_BY_EVICT_FOR_ALLOC = gone_in("1.0.1")
SHARES_PAGES_WITH_A_DRAFT_OF_ANOTHER_DTYPE = since("1.0.1")
SHARES_MEMORY_ON_PIPELINE_STAGES = since("1.0.1")
TELLS_SHARED_POOLS_OF_EACH_COPY = since("1.0.1")
"""Otherwise the scheduler keeps their pages from moving while any copy runs."""

# The host tier and the store

WRITES_BACK_WITHOUT_WAITING = since("1.0.1")
"""The device's streams wait for the copy, in place of the scheduler."""
COPIES_RETRACTED_REQUESTS_WITHOUT_WAITING = since("1.0.1")
COPIES_HND_PAGES_TO_THE_HOST = since("1.0.1")
HAS_HOST_ONLY_CHECKPOINTS = since("1.0.1")
HAS_STORAGE_KEY_SCHEMES = since("1.0.1")
ASKS_FOR_STORAGE_HINT_SOURCES = since("1.0.1")

# Disaggregation and ranks

SENDS_A_LAST_CHUNK_BEFORE_ITS_CHECKPOINT = since("1.0.1")
"""On a prefill server with a pipeline."""
TELLS_A_DECODE_CACHE_TO_IGNORE_WINDOWS = since("1.0.1")
"""If pages are longer than a token. Otherwise the cache must work that out from its role."""
HAS_STATE_FREE_DECODE_CACHE = since("1.0.1")
HAS_SHARDED_CONTEXT_PARALLEL_LAYOUT = since("1.0.1")
LEAVES_PIPELINE_SENDS_UNPROFILED = since("1.0.1")

# Faults of stock's cache

KEEPS_A_STATE_FROM_PAST_A_SESSIONS_TURN = gone_in("1.0.1")
SKIPS_A_LEADING_MAMBA_LAYER_IN_A_LOAD = since("1.0.1")
