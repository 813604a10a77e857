"""Whole servers on the stand-in CUDA device, with overlap scheduling and the GPU's host tier."""

import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.cuda.findings import DEVICE_MIX_UP, RACE, read_report
from support.cuda.server import NO_COPY_KERNELS
from support.servers import shrunk
from support.servers.planted import EARLY_READ, EARLY_UNLOCK
from support.servers.shrunk import HOST, MTP, SHARED, TOLERANCE, serving
from unified_cache.tools.conversations import PlayedTurn
from unified_cache.tools.shrunk_run import Run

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


@pytest.mark.parametrize("family", ["gpt-oss", "nemotron-3"])
def test_what_the_flag_alone_gives(tmp_path, family):
    with serving(family, tmp_path, on_cuda=True) as served:
        assert served.client.server_info()["unified_cache"]["shared_memory"]
        shrunk.check_conversations(served)
    assert read_report(served.report)[0] == []


@pytest.mark.parametrize(("family", "flags"), [("qwen3.5", MTP), ("kimi-k3", "")])
def test_the_slowest_families_run_there_too(tmp_path, family, flags):
    with serving(family, tmp_path, flags, on_cuda=True) as served:
        run, prompt = Run(served.client), list(range(20, 110))
        replies = [served.client.generate(prompt, 4, logprobs=True) for _ in range(2)]
        assert replies[1].cached_tokens and run.check(PlayedTurn(prompt, replies[1])) <= TOLERANCE
    assert read_report(served.report)[0] == []


def test_without_sglang_kernel_the_host_tier_copies_with_torch(tmp_path):
    options = {"store": "file", "on_cuda": True, "env": {NO_COPY_KERNELS: "1"}}
    with serving("gpt-oss", tmp_path, HOST, **options) as served:
        assert shrunk.hit_twice(served, shrunk.store_a_prompt(served)) <= TOLERANCE
    found, kernels = read_report(served.report)
    assert "copy" not in kernels and DEVICE_MIX_UP not in {kind for kind, *_ in found}


def test_a_missing_wait_is_caught(tmp_path):
    with serving("gpt-oss", tmp_path, WRITE_BACK, on_cuda=True) as served:
        shrunk.check_conversations(served)
        assert read_report(served.report)[0] == []
        with served.planted(EARLY_UNLOCK):
            list(Run(served.client).play(served.setup.turns(8)))
        assert races(served) == {"with no wait for a copy's read"}
        with served.planted(EARLY_READ):
            list(Run(served.client).play(served.setup.turns(8)))
        assert "with no wait for a copy's write" in races(served)


def races(served):
    return {cause for kind, _, cause in read_report(served.report)[0] if kind == RACE}


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
