"""A server that is given a plan's flags builds the pools that the plan predicted, and serves."""

import json
import re
import sys

import pytest
from click.testing import CliRunner
from sglang.test.ci.ci_register import register_cpu_ci

from support.inputs import tiny_models
from support.inputs.traces import conversations, write_trace
from unified_cache.cpu.server import CpuServer
from unified_cache.tools.cli import main
from unified_cache.tools.client import Client

register_cpu_ci(est_time=100, suite="nightly")

MEMORY = 24 << 20
OPTIONS = f"--memory {MEMORY}B --concurrency 2 --json"
LINE = "--dtype float32 --page-size 64 --chunked-prefill-size 512"
# The log gives sizes in hundredths of a GiB, too coarse for these models, so the server is asked
# to state the bytes of its pools' tensors as it builds the cache.
PROBE = """
import json

def size(*tensors):
    return sum(tensor.nbytes for tensor in tensors)

def report(params):
    kv = params.token_to_kv_pool_allocator.get_kvcache()
    pools = {"tokens": kv.full_kv_pool, "window_tokens": getattr(kv, "swa_kv_pool", None)}
    found = {name: pool.size if pool else 0 for name, pool in pools.items()}
    found["bytes"] = sum(size(*pool.k_buffer, *pool.v_buffer) for pool in pools.values() if pool)
    mamba = getattr(params.req_to_token_pool, "mamba_pool", None)
    found["states"] = mamba.size if mamba else 0
    if mamba:
        found["bytes"] += size(*mamba.mamba_cache.conv, mamba.mamba_cache.temporal)
    print("POOLS", json.dumps(found), flush=True)

def register():
    from sglang.srt.mem_cache.cache_init_params import CacheInitParams

    build = CacheInitParams.__init__

    def build_and_report(self, *args, **kwargs):
        build(self, *args, **kwargs)
        if self.token_to_kv_pool_allocator is not None:
            report(self)

    CacheInitParams.__init__ = build_and_report
"""


def install_probe(folder):
    """As a plugin of SGLang that only this server sees."""
    info = folder / "pool_probe-0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: pool_probe\nVersion: 0\n")
    (info / "entry_points.txt").write_text("[sglang.srt.plugins]\nprobe = pool_probe:register\n")
    (folder / "pool_probe.py").write_text(PROBE)
    return folder


@pytest.mark.parametrize(
    ("build", "pool"), [(tiny_models.mellum, "window_tokens"), (tiny_models.qwen3_5, "states")]
)
def test_the_pools_are_as_predicted(tmp_path, monkeypatch, build, pool):
    monkeypatch.setenv("SGLANG_MAMBA_CONV_DTYPE", "float32")  # as in CPU mode
    monkeypatch.setenv("PYTHONPATH", str(install_probe(tmp_path / "site")), prepend=":")
    model, trace = tmp_path / "model", write_trace(tmp_path, conversations(24, 2))
    build().save_pretrained(model)
    line = "--model-path", str(model), *LINE.split()
    result = CliRunner().invoke(main, ["plan", str(trace), *OPTIONS.split(), "--", *line])
    assert result.exit_code == 0, result.stderr
    plan = json.loads(result.stdout)
    with CpuServer(model, plan["flags"]) as server:
        client, longest = Client(server.url), [3 + position % 500 for position in range(2324)]
        client.generate(longest[:1300], 4)
        assert client.generate(longest, 4).cached_tokens == 1280
    built = json.loads(re.search("POOLS (.*)", server.log())[1])
    assert built[pool] > 0
    assert built.pop("bytes") == pytest.approx(MEMORY, rel=0.02)
    assert built == {name: plan["planned"][name] for name in built}


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
