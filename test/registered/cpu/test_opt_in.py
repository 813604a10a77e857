"""CPU mode touches nothing until it is asked for."""

import json
import sys
from importlib.metadata import distribution

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.commands import output_of

register_cpu_ci(est_time=15, suite="unit")

IMPORT_THE_PACKAGE = """
import json, os, sys
environment = dict(os.environ)
import unified_cache, unified_cache.cpu.exact, unified_cache.cpu.server
heavy = sorted({"sglang", "torch", "transformers"}.intersection(sys.modules))
print(json.dumps({"heavy": heavy, "same_environment": environment == dict(os.environ)}))
"""

START_LIKE_SGLANG = """
import json, sys
from sglang.srt.platforms import current_platform
from sglang.srt.plugins import load_plugins
load_plugins()
ours = sorted(name for name in sys.modules if name.startswith("unified_cache."))
print(json.dumps({"platform": type(current_platform).__module__, "modules": ours}))
"""


def result_of(script):
    return json.loads(output_of(sys.executable, "-c", script).splitlines()[-1])


def test_the_distribution_declares_a_plugin_and_no_platform():
    groups = distribution("sglang-unified-cache").entry_points.groups
    assert "sglang.srt.plugins" in groups
    assert "sglang.srt.platforms" not in groups


def test_importing_loads_no_engine_and_sets_no_variable():
    assert result_of(IMPORT_THE_PACKAGE) == {"heavy": [], "same_environment": True}


def test_sglang_loads_the_plugin_without_cpu_mode():
    result = result_of(START_LIKE_SGLANG)
    assert result["platform"].startswith("sglang.")
    assert "unified_cache.plugin" in result["modules"]
    assert not [name for name in result["modules"] if name.startswith("unified_cache.cpu")]


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
