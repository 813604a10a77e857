"""The exact model, served through the cache, is its oracle in every shape and mamba strategy."""

import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.servers.kl import OUR_CACHE
from support.servers.operations import listening_addresses
from support.servers.oracles import assert_matches_exact_model
from unified_cache.cpu.exact import ExactModel
from unified_cache.cpu.server import CpuServer, ServerError
from unified_cache.tools.client import Client, ClientError

register_cpu_ci(est_time=240, suite="nightly")

SMALL_POOLS = "--max-total-tokens 2048 --max-mamba-cache-size 32 --chunked-prefill-size 64"
STRATEGIES = {
    "no_buffer": "--disable-overlap-schedule",
    "extra_buffer": "--page-size 16 --mamba-track-interval 32",
    "extra_buffer_lazy": "--mamba-track-interval 32",
}
CASES = [("FF", ""), ("SS", ""), ("SFSF", "--page-size 64")] + [
    (pattern, f"--mamba-radix-cache-strategy {strategy} {flags}")
    for pattern in ("MFMF", "MSFMSF")
    for strategy, flags in STRATEGIES.items()
]


@pytest.mark.parametrize(("pattern", "flags"), CASES)
def test_every_reply_is_the_oracles(pattern, flags):
    model = ExactModel(pattern)
    with CpuServer(model, [*OUR_CACHE, *SMALL_POOLS.split(), *flags.split()]) as server:
        assert f"hybrid_swa={'S' in pattern} hybrid_ssm={'M' in pattern}" in server.log()
        assert_matches_exact_model(Client(server.url), model)


def test_a_server_listens_on_loopback_flushes_and_stops():
    with CpuServer(ExactModel("F"), OUR_CACHE) as server:
        assert listening_addresses() == {"127.0.0.1"}
        client, prompt = Client(server.url), list(range(40))
        assert [client.generate(prompt, 1).cached_tokens for _ in range(2)] == [0, 39]
        client.flush()
        assert client.generate(prompt, 1).cached_tokens == 0
    with pytest.raises(ClientError, match="No answer"):
        client.generate(prompt, 1)


def test_a_flag_that_sglang_refuses_is_named_first():
    with pytest.raises(ServerError) as error, CpuServer(ExactModel(), ["--no-such-flag"]):
        pass
    assert "--no-such-flag" in str(error.value).splitlines()[0]


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
