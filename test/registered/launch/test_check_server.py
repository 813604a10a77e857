"""What `check` says of a launch line is what a server with that line does."""

import sys
from importlib.metadata import version

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.checking import findings
from support.inputs.refused import CASES
from support.servers.kl import OUR_CACHE
from unified_cache.cpu.exact import ExactModel
from unified_cache.cpu.server import CpuServer, ServerError
from unified_cache.engine.model import native_architectures
from unified_cache.launch.line import Line
from unified_cache.tools.client import Client

register_cpu_ci(est_time=240, suite="nightly")


@pytest.mark.parametrize("name", CASES)
def test_both_give_the_same_reasons(tmp_path, name):
    pattern, words, _ = CASES[name]
    model, line = ExactModel(pattern).save(tmp_path), Line.parse(words.split())
    reasons = findings(*words.split(), "--model-path", model)["reasons"]
    server = CpuServer(model, [*OUR_CACHE, *line.flags], env=line.variables)
    with pytest.raises(ServerError), server:
        pass
    said = " ".join(server.log().split())
    assert reasons
    assert "Load weight begin" not in said
    assert [reason for reason in reasons if reason not in said] == [], server.log()[-1500:]


@pytest.mark.parametrize("flags", ["", "--pp-size 2"])
def test_both_give_the_same_pools(tmp_path, flags):
    """The two stages hold different layers, and alone would choose differently."""
    model = ExactModel("MSSFMSFF", context_length=2048).save(tmp_path)
    line = [*OUR_CACHE, *f"--page-size 16 --chunked-prefill-size 512 {flags}".split()]
    pools = findings("--model-path", model, *line, memory="28MiB")["pools"]["unified-cache"]
    with CpuServer(model, line, memory=28 << 20) as server:
        shown = Client(server.url).server_info()["unified_cache"]
    assert shown["sized_by_cache"]
    assert shown["version"] == version("sglang-unified-cache")
    assert f"unified-cache: version {shown['version']}," in server.log()
    assert (shown["pools"] | {"max_running_requests": shown["max_running_requests"]}).items() <= (
        pools.items()
    )


def test_every_model_that_sglang_registers_is_known_as_its_own():
    from sglang.srt.models.registry import import_model_classes

    registered = import_model_classes("sglang.srt.models").keys()
    assert "LlamaForCausalLM" in registered
    assert registered - native_architectures() == set()


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
