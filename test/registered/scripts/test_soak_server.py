"""Short runs of the soak, and proof that its checks can fail."""

import sys

import httpx
import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.commands import ROOT, output_of
from support.servers.operations import streaming_session
from unified_cache.cpu.exact import ExactModel
from unified_cache.cpu.server import CpuServer

register_cpu_ci(est_time=240, suite="nightly")


@pytest.mark.parametrize("options", ["", "--host-tier", "--storage", "--enable-unified-memory"])
def test_a_short_soak_passes(options):
    output = output_of(
        sys.executable, ROOT / "scripts/soak.py", "--requests", "300", *options.split()
    )
    print(output)
    assert "300 requests" in output
    assert "No wrong output and no leak." in output


def test_it_notices_held_slots_and_wrong_tokens(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    import soak

    flags = [*soak.FLAGS, "--enable-streaming-session"]
    with (
        CpuServer(soak.MODEL, flags, env=soak.ENVIRONMENT) as server,
        httpx.Client(base_url=server.url, timeout=600, trust_env=False) as http,
    ):
        run = soak.Soak(server.url, http, seed=0)
        run.check_for_leaks()
        # An open session keeps its prefix locked, which SGLang's idle check accepts.
        with streaming_session(server.url) as session:
            session.say(list(range(1, 100)), 5)
            with pytest.raises(soak.SoakError, match=r"leaked.*kv_used.*swa_used.*mamba_used"):
                run.check_for_leaks()
        run.check_for_leaks()

        monkeypatch.setattr(soak, "MODEL", ExactModel(soak.MODEL.pattern, window=31))
        with pytest.raises(soak.SoakError, match="Wrong output"):
            run.play(4, [90])


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
