"""A launch is refused where a retraction could give a wrong reply."""

import sys
from contextlib import nullcontext

import pytest
from sglang.srt.configs.kimi_linear import KimiLinearConfig
from sglang.srt.configs.qwen3_next import Qwen3NextConfig
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.test.ci.ci_register import register_cpu_ci

from support.scheduler import serving
from unified_cache.engine.hooks import require_hook
from unified_cache.replay.engine import MODEL_CONFIG
from unified_cache.settings import StartupError

register_cpu_ci(est_time=3, suite="unit")

RING = {"enable_linear_replayssm_spec": True, "disaggregation_mode": "decode"}


@pytest.mark.parametrize(
    ("config", "dtype", "settings", "is_refused"),
    [
        (Qwen3NextConfig, "float32", {}, True),
        (Qwen3NextConfig, "bfloat16", {}, False),
        (KimiLinearConfig, "float32", {}, False),
        (Qwen3NextConfig, "float32", {"disaggregation_decode_retraction_backup": "none"}, False),
        (Qwen3NextConfig, "float32", {"disaggregation_mode": "null"}, False),
    ],
)
def test_a_state_that_lags_behind_its_ring_is_refused(
    monkeypatch, config, dtype, settings, is_refused
):
    monkeypatch.setattr(MODEL_CONFIG, "hf_config", config(), raising=False)
    with (
        pytest.raises(StartupError, match="add --mamba-ssm-dtype") if is_refused else nullcontext(),
        serving(
            policy=None,
            shape="mamba",
            server_args=RING | settings,
            environment={"SGLANG_MAMBA_SSM_DTYPE": dtype},
        ) as server,
    ):
        assert server.cache.supports_mamba()


class Hooked:
    def free(self):
        return "SGLang's"

    def taken(self):
        return "SGLang's"


def ours(*_):
    return "ours"


@pytest.fixture
def hooked(monkeypatch):
    """Names `Hooked` for a registry that holds no other hook."""
    monkeypatch.setattr(HookRegistry, "_hooks", type(HookRegistry._hooks)(list))
    monkeypatch.setattr(HookRegistry, "_patched", set())
    return f"{__name__}.Hooked"


def test_a_required_hook_is_installed(hooked):
    require_hook(f"{hooked}.free", ours, HookType.AFTER, "replies are wrong")
    assert Hooked().free() == "ours"


@pytest.mark.parametrize(("method", "cause"), [("gone", "lacks it"), ("taken", "another plugin")])
def test_a_hook_that_sglang_passes_over_stops_the_launch(hooked, method, cause):
    HookRegistry.register(f"{hooked}.taken", lambda *_: None)
    HookRegistry.apply_hooks()
    with pytest.raises(StartupError, match=f"{method}: .*{cause}.* replies are wrong"):
        require_hook(f"{hooked}.{method}", ours, HookType.AFTER, "replies are wrong")


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
