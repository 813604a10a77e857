"""Describes the exact model's layers to transformers and SGLang."""

from sglang.srt.configs.linear_attn_model_registry import (
    LinearAttnModelSpec,
    register_linear_attn_model,
)
from sglang.srt.configs.mamba_utils import Mamba2CacheParams, Mamba2StateShape
from transformers import AutoConfig, PretrainedConfig

from unified_cache.cpu import arithmetic
from unified_cache.cpu.exact import MODEL_TYPE


class ExactConfig(PretrainedConfig):
    model_type = MODEL_TYPE

    def __init__(self, pattern: str = "F", **settings: object) -> None:
        self.pattern = pattern
        super().__init__(**settings)
        self.num_hidden_layers = len(pattern)
        self.is_hybrid_swa = "S" in pattern
        # SGLang reads 0 as full attention and 1 as a window, and passes over anything else.
        self.hybrid_layer_pattern = ["FSM".index(kind) for kind in pattern]

    @property
    def full_attention_layer_ids(self) -> list[int]:
        """Every layer that holds KV: to SGLang's mamba code, "full" means "not recurrent"."""
        return [layer for layer, kind in enumerate(self.pattern) if kind != "M"]

    @property
    def mamba2_cache_params(self) -> Mamba2CacheParams:
        shape = Mamba2StateShape.create_full_rank(
            tp_world_size=1,
            intermediate_size=arithmetic.WIDTH,
            state_size=1,
            conv_kernel=len(arithmetic.CONV_TAPS),
        )
        layers = [layer for layer, kind in enumerate(self.pattern) if kind == "M"]
        return Mamba2CacheParams(shape=shape, layers=layers)


def install() -> None:
    AutoConfig.register(MODEL_TYPE, ExactConfig)
    # No architecture name in the spec: it would make every pattern a mamba model.
    register_linear_attn_model(
        LinearAttnModelSpec(
            config_class=ExactConfig,
            config_predicate=lambda config: "M" in config.pattern,
            backend_class_name="unified_cache.cpu.models.exact.ExactMambaBackend",
            support_mamba_cache_extra_buffer=True,
        )
    )
