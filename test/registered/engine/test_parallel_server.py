"""Two ranks, each with a cache of its own, serve the exact model while they evict.

Every rank computes a part of each answer, so one wrong slot on either changes the output, and
ranks that disagreed on a hit would exchange tensors of different sizes.
"""

import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.servers.crowding import HOST_TIER, PAGED, SMALL_POOLS, assert_exact_under_eviction
from support.servers.operations import listening_addresses
from unified_cache.cpu.exact import ExactModel
from unified_cache.cpu.server import CpuServer
from unified_cache.tools.client import Client

register_cpu_ci(est_time=240, suite="nightly")


@pytest.mark.parametrize("host", [[], HOST_TIER], ids=["device", "host_tier"])
@pytest.mark.parametrize("ranks", ["--tp-size", "--pp-size"])
def test_two_ranks_are_exact_under_eviction(ranks, host):
    model = ExactModel("MSFMSF")
    with CpuServer(model, [*SMALL_POOLS, *PAGED, ranks, 2, *host]) as server:
        assert server.log().count("source=registered('unified-cache')") == 2
        assert listening_addresses() == {"127.0.0.1"}
        share = assert_exact_under_eviction(Client(server.url, timeout=120), model)
        assert share > 0.88 or not host, "the host tier did not make up for the evictions"


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
