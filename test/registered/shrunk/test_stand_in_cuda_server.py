"""Whole servers on the stand-in CUDA device, with overlap scheduling and the GPU's host tier."""

import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.cuda.findings import RACE, read_report
from support.servers import shrunk
from support.servers.planted import EARLY_UNLOCK
from support.servers.shrunk import HOST, SHARED, serving

register_cpu_ci(est_time=500, suite="nightly")

WRITE_BACK = f"{HOST} --hicache-write-policy write_back"
LAUNCHES = {
    "windows": ("gpt-oss", f"{HOST} --page-size 16"),
    "windows on shared memory": ("gpt-oss", f"{HOST} {SHARED}"),
    "states": ("nemotron-3", WRITE_BACK),
    "latent KV": ("deepseek-v3.2", HOST),
    "compressed KV": ("deepseek-v4", HOST),
}


@pytest.mark.parametrize(("family", "flags"), LAUNCHES.values(), ids=LAUNCHES)
def test_the_cache_mixes_no_devices_and_races_with_no_copy(tmp_path, family, flags):
    with serving(family, tmp_path, flags, on_cuda=True) as served:
        settings = served.client.server_info()
        shrunk.check_conversations(served)
        assert shrunk.total(served, "sglang:load_back_tokens_total") > 0

    assert (settings["device"], settings["hicache_io_backend"]) == ("cuda", "kernel")
    assert not settings["disable_overlap_schedule"]
    found, kernels = read_report(served.report)
    assert found == []
    assert {"copy", "write_req_to_token_pool_triton"} <= kernels


def test_a_missing_wait_is_caught_though_every_reply_is_right(tmp_path):
    with serving("gpt-oss", tmp_path, WRITE_BACK, on_cuda=True) as served:
        shrunk.check_conversations(served)
        assert read_report(served.report)[0] == []
        served.client.flush()
        with served.planted(EARLY_UNLOCK):
            shrunk.check_conversations(served)

    assert {kind for kind, *_ in read_report(served.report)[0]} == {RACE}


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
