"""Describes the exact model's layers to transformers and SGLang."""

import re

from sglang.srt.configs.linear_attn_model_registry import (
    LinearAttnModelSpec,
    register_linear_attn_model,
)
from sglang.srt.configs.mamba_utils import Mamba2CacheParams, Mamba2StateShape
from transformers import AutoConfig, PretrainedConfig

from unified_cache.cpu.exact import CONV_TAPS, MODEL_TYPE, WIDTH


def _paired_layers(pattern: str) -> list[int]:
    """A layer id for each letter, such that an M shares one with the F or S beside it.

    For example, "MSFMSF" gives [0, 0, 1, 1, 2, 3].
    """
    layers = re.findall("M[FS]|[FS]M?|M", pattern)
    if "M" in layers:
        raise ValueError(
            "With --enable-unified-memory, SGLang needs attention in every layer of a model that "
            f"has windows and states. Give each M of {pattern!r} an F or an S of its own beside it."
        )
    return [number for number, letters in enumerate(layers) for _ in letters]


class ExactConfig(PretrainedConfig):
    model_type = MODEL_TYPE
    on_shared_memory = False

    def __init__(self, pattern: str = "F", **settings: object) -> None:
        self.pattern = pattern
        super().__init__(**settings)
        paired = self.on_shared_memory and "S" in pattern and "M" in pattern
        self.layer_ids = _paired_layers(pattern) if paired else list(range(len(pattern)))
        self.num_hidden_layers = self.layer_ids[-1] + 1
        self.is_hybrid_swa = "S" in pattern
        # SGLang reads 0 as full attention and 1 as a window, and passes over anything else.
        self.hybrid_layer_pattern = [
            "FSM".index(kind) for kind in pattern if not (paired and kind == "M")
        ]

    @property
    def letters(self) -> list[tuple[int, str]]:
        """Each letter of the pattern, after the number of its layer."""
        return list(zip(self.layer_ids, self.pattern, strict=True))

    @property
    def full_attention_layer_ids(self) -> list[int]:
        """Every layer that holds KV: to SGLang's mamba code, "full" means "not recurrent"."""
        return [layer for layer, kind in self.letters if kind != "M"]

    @property
    def mamba2_cache_params(self) -> Mamba2CacheParams:
        shape = Mamba2StateShape.create_full_rank(
            tp_world_size=1,
            intermediate_size=WIDTH,
            state_size=1,
            conv_kernel=len(CONV_TAPS),
        )
        layers = [layer for layer, kind in self.letters if kind == "M"]
        return Mamba2CacheParams(shape=shape, layers=layers)


def _has_states(config: ExactConfig) -> bool:
    """Not a lambda, since SGLang may pickle it for its workers."""
    return "M" in config.pattern


def install() -> None:
    AutoConfig.register(MODEL_TYPE, ExactConfig)
    # No architecture name in the spec: it would make every pattern a mamba model.
    register_linear_attn_model(
        LinearAttnModelSpec(
            config_class=ExactConfig,
            config_predicate=_has_states,
            backend_class_name="unified_cache.cpu.models.exact_and_draft.ExactMambaBackend",
            support_mamba_cache_extra_buffer=True,
        )
    )
