"""What each part of the package pulls in, seen from a fresh interpreter."""

import subprocess
import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

register_cpu_ci(est_time=5, suite="unit")

EVERY_CORE_MODULE = """
import importlib, pkgutil, unified_cache.core as core
for module in pkgutil.walk_packages(core.__path__, "unified_cache.core."):
    importlib.import_module(module.name)
"""


def imported_by(code):
    """The modules outside the standard library that the code loads."""
    program = f"import sys\nbefore = set(sys.modules)\n{code}\nprint(*set(sys.modules) - before)"
    names = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    return {name for name in names if name.partition(".")[0] not in sys.stdlib_module_names}


def test_the_core_knows_no_engine():
    modules = imported_by(EVERY_CORE_MODULE)
    assert "unified_cache.core.policies.simple" in modules
    assert not {name.partition(".")[0] for name in modules} & {"sglang", "torch"}
    assert "unified_cache.engine" not in modules


def test_the_plugin_imports_next_to_nothing():
    ours = {f"unified_cache.{name}" for name in ("plugin", "names", "releases")}
    assert imported_by("import unified_cache.plugin") == {"unified_cache", *ours}


def test_replay_settings_load_without_sglang():
    assert "sglang" not in imported_by("import unified_cache.replay.settings")


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
