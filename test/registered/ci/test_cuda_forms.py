"""What can be checked of the CUDA tests without a GPU."""

import argparse
import runpy
import sys

import pytest
from sglang.srt.server_args import ServerArgs
from sglang.test.ci.ci_register import register_cpu_ci

from support.commands import ROOT
from support.servers.cuda import CudaKlChecks

register_cpu_ci(est_time=3, suite="unit")

FOLDER = ROOT / "test/registered/radix_cache/unified_radix_tree"


@pytest.mark.parametrize("form", ["full", "swa", "mamba", "hybrid_bitexact"])
def test_sglang_parses_the_launch_flags(form):
    names = runpy.run_path(str(FOLDER / f"test_unified_radix_cache_kl_{form}_cuda.py"))
    [checks] = [value for name, value in names.items() if name.startswith("Test")]
    assert issubclass(checks, CudaKlChecks)
    parser = argparse.ArgumentParser(allow_abbrev=False)
    ServerArgs.add_cli_args(parser)

    launch = parser.parse_args(checks.new_server().flags)

    assert launch.radix_cache_backend == "unified-cache"
    assert launch.attention_backend == ("fa4" if form == "hybrid_bitexact" else "flashinfer")


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
