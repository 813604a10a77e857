"""A launch is refused where a retraction could give a wrong reply."""

import sys
from contextlib import nullcontext

import pytest
from sglang.srt.configs.kimi_linear import KimiLinearConfig
from sglang.srt.configs.qwen3_next import Qwen3NextConfig
from sglang.test.ci.ci_register import register_cpu_ci

from support.in_process.scheduler import serving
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


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
