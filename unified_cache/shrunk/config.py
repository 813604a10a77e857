"""Shrinks a model's config. It keeps the architecture, and each kind of layer in its order.

Families have different names for the same size, so this goes by tables of names. A field that no
table knows keeps its value.
"""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from itertools import count
from typing import Any

Fields = dict[str, Any]

VOCABULARY = 512
WINDOW = 32
_MOST_LAYERS = 1 << 16
_WIDTH = 64
"""The hidden size for each rank."""
_HEAD = 32
_EXPERTS = 4
"""Every token goes to all of them, so that rounding cannot change which are chosen."""

_TEXT_CONFIGS = "text_config", "llm_config", "language_config"
_DROPPED = "auto_map", "quantization_config", "compression_config", "expert_dtype"
_DEPTHS = "num_hidden_layers", "n_layer", "num_layers"
_ENCODER_DEPTHS = *_DEPTHS, "depth", "vt_num_hidden_layers"

# Ways to give layers their kinds, besides a list with an entry for each.
_PATTERNS = ("hybrid_override_pattern",)
_INTERVALS = (
    "full_attention_interval",
    "sliding_window_pattern",
    "_sliding_window_pattern",
    "global_attn_every_n_layers",
)
_LAYER_IDS = {"attn_layer_indices": 0, "full_attn_idxs": 0, "kda_layers": 1, "full_attn_layers": 1}
"""Lists of layers, and the number that each gives to the first layer."""
_OVERRIDES = "per_layer_config"
_FEED_FORWARD_LISTS = "moe_layer_freq", "mlp_layer_types"
"""These differ between layers too, but not in what a layer caches."""

# Each size is cut to at most this. Those in the first table are divided between the ranks.
_MOST_PER_RANK = {
    _WIDTH: """hidden_size n_embd intermediate_size intermediate_size_mlp dense_intermediate_size
        block_ff_dim block_dim conv_dim shared_intermediate_size""",
    _WIDTH // 2: """moe_intermediate_size expert_intermediate_size shared_expert_intermediate_size
        moe_shared_expert_intermediate_size moe_latent_size routed_expert_hidden_size""",
    2: """num_attention_heads n_head swa_num_attention_heads swa_num_key_value_heads
        mamba_num_heads mamba_n_heads index_n_heads""",
    1: """num_key_value_heads num_global_key_value_heads linear_num_key_heads
        linear_num_value_heads num_heads n_groups mamba_n_groups""",
}
_MOST = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    1 << 13: "max_position_embeddings",
    64: "hidden_size_per_layer_input q_lora_rank chunk_size mamba_chunk_size",
    2: "attn_res_block_size",
    1: "first_k_dense_replace n_group topk_group num_expert_group",
}
_EXPERT_COUNTS = (
    "num_experts",
    "num_local_experts",
    "n_routed_experts",
    "num_experts_per_tok",
    "num_experts_per_token",
    "experts_per_token",
    "top_k_experts",
)
_WINDOWS = "sliding_window", "sliding_window_size", "attention_chunk_size"
_ATTENTION_HEADS = "head_dim", "v_head_dim", "global_head_dim", "swa_head_dim", "swa_v_head_dim"
_OTHER_HEADS = {
    _HEAD: "linear_key_head_dim linear_value_head_dim qk_nope_head_dim",
    _HEAD // 2: "ssm_state_size mamba_d_state",
}


@dataclass(frozen=True)
class ShrunkModel:
    config: Fields
    layers: Sequence[int] = ()
    """The layer of the whole model that each of these is like, where that is known."""

    @property
    def architecture(self) -> str:
        return str(self.config["architectures"][0])

    @property
    def has_stand_in(self) -> bool:
        """Whether its attention is sparse, for which SGLang has only CUDA kernels."""
        return "index_topk" in text_config(self.config)

    @property
    def is_compressed(self) -> bool:
        return "compress_ratios" in text_config(self.config)


def text_config(config: Fields) -> Fields:
    nested = (config.get(name) for name in _TEXT_CONFIGS)
    return next((each for each in nested if isinstance(each, dict)), config)


def shrink(
    config: Fields, *, ranks: int = 1, rounds: int = 1, keeps_heads: bool = False
) -> ShrunkModel:
    """Raises ValueError. `rounds` is how often each kind of layer appears.

    `keeps_heads` leaves the size of a head alone, for kernels that are built for only a few sizes.
    """
    try:
        config = deepcopy(config)
        text = text_config(config)
        model = ShrunkModel(config, _keep_layers(text, rounds))
        _shrink_widths(text, ranks)
        if not model.has_stand_in:  # the layout of those pools is fixed
            _cut(text, dict.fromkeys(_WINDOWS, WINDOW))
            if not keeps_heads:
                _shrink_heads(text)
        _fit_states(text)
        _shrink_the_rest(config, text)
    except (TypeError, LookupError, ArithmeticError, AttributeError, RecursionError) as error:
        raise ValueError(f"Cannot shrink this config ({type(error).__name__}: {error}).") from error
    return model


def _keep_layers(text: Fields, rounds: int) -> list[int]:
    """Keep the first layer of each kind. For example, MMMF MMMF becomes MF."""
    name = next((name for name in _DEPTHS if name in text), _DEPTHS[0])
    depth = text.get(name) or len(text.get("layers_block_type") or "")
    if not isinstance(depth, int) or not 0 < depth <= _MOST_LAYERS:
        raise ValueError(
            f"Cannot shrink this config: {name} must be a whole number from 1 to {_MOST_LAYERS:,},"
            f" and is {text.get(name)!r:.40}."
        )
    lists = [name for name, value in text.items() if _has_entry_per_layer(text, name, value, depth)]
    intervals = [name for name in _INTERVALS if isinstance(text.get(name), int) and text[name] > 1]
    ids = [(fields, name) for fields in _tables(text) for name in _LAYER_IDS if fields.get(name)]
    sets = [{layer - _LAYER_IDS[name] for layer in fields[name]} for fields, name in ids]
    overrides = {int(layer): each for layer, each in (text.get(_OVERRIDES) or {}).items()}
    first_shared = depth - (text.get("num_kv_shared_layers") or 0)

    def kind(layer: int) -> str:
        return repr(
            (
                [text[name][layer] for name in lists if name not in _FEED_FORWARD_LISTS],
                [(layer + 1) % text[name] == 0 for name in intervals],
                [layer in each for each in sets],
                overrides.get(layer),
                layer >= first_shared,
            )
        )

    firsts = sorted({kind(layer): layer for layer in reversed(range(depth))}.values())
    # With one layer, no KV would depend on the tokens before it.
    kept = firsts * (rounds if len(firsts) > 1 else max(rounds, 2))
    kept.sort(key=lambda layer: layer >= first_shared)

    text[name] = len(kept)
    for each in lists:
        entries = [*(text[each][layer] for layer in kept), *text[each][depth:]]
        text[each] = "".join(entries) if each in _PATTERNS else entries
    for each in intervals:
        text[each] = next((n for n, at in enumerate(kept, 1) if (at + 1) % text[each] == 0), depth)
    for (fields, each), layers in zip(ids, sets, strict=True):
        fields[each] = [n for n, layer in enumerate(kept, _LAYER_IDS[each]) if layer in layers]
    if overrides:
        places = enumerate(kept)
        text[_OVERRIDES] = {str(n): dict(overrides[at]) for n, at in places if at in overrides}
    if first_shared < depth:
        text["num_kv_shared_layers"] = sum(layer >= first_shared for layer in kept)
    return kept


def _tables(text: Fields) -> list[Fields]:
    """The config, and the tables in it that have sizes for some of the layers."""
    return [text, text.get("linear_attn_config") or {}, *(text.get(_OVERRIDES) or {}).values()]


def _has_entry_per_layer(text: Fields, name: str, value: object, depth: int) -> bool:
    """A list may go on with the layers of a draft."""
    lengths = depth, depth + (text.get("num_nextn_predict_layers") or 0)
    is_list = isinstance(value, list) or (isinstance(value, str) and name in _PATTERNS)
    is_other = name in _LAYER_IDS or name == "architectures" or name.endswith("token_id")
    return is_list and not is_other and len(text[name]) in lengths


def _shrink_widths(text: Fields, ranks: int) -> None:
    heads = text.get("num_attention_heads")
    is_grouped = heads != text.get("num_key_value_heads", heads)
    for fields in _tables(text):
        _cut(fields, _by_name(_MOST_PER_RANK, ranks) | _by_name(_MOST))
    if heads and not is_grouped:
        text["num_key_value_heads"] = text["num_attention_heads"]
    text["vocab_size"] = VOCABULARY
    text |= {name: max(_EXPERTS, ranks) for name in _EXPERT_COUNTS if text.get(name)}


def _shrink_heads(text: Fields) -> None:
    """Heads keep their proportions, so keys stay wider than values where they were."""
    _cut(text, _by_name(_OTHER_HEADS))
    _cut(text.get("linear_attn_config") or {}, {"head_dim": _HEAD})
    if text.get("kv_lora_rank"):  # SGLang's kernels know only a few widths of latent KV
        _cut(text, {"v_head_dim": _HEAD})
        if "qk_head_dim" in text:
            text["qk_head_dim"] = text["qk_nope_head_dim"] + text["qk_rope_head_dim"]
        return
    sizes = {name: text[name] for name in _ATTENTION_HEADS if text.get(name)}
    factor = max(min(sizes.values(), default=0) // _HEAD, 1)
    text |= {name: size // factor for name, size in sizes.items()}
    for layer in (text.get(_OVERRIDES) or {}).values():
        layer |= {name: layer[name] // factor for name in _ATTENTION_HEADS if layer.get(name)}
    if text.get("rotary_dim"):
        text["rotary_dim"] //= factor
    for rope in text.get("rope_parameters"), text.get("rope_scaling"):
        if rope and (parts := rope.get("mrope_section")):
            rest = [part // factor for part in parts[1:]]
            rope["mrope_section"] = [sum(parts) // factor - sum(rest), *rest]


def _fit_states(text: Fields) -> None:
    """A Mamba 2 layer's heads must add up to its width."""
    if "n_groups" in text:  # SGLang reads both names
        text["mamba_n_groups"] = text["n_groups"]
    for heads, size in ("mamba_num_heads", "mamba_head_dim"), ("mamba_n_heads", "mamba_d_head"):
        if text.get(heads):
            width = text["hidden_size"] * (text.get("expand") or text.get("mamba_expand") or 2)
            text[size] = width // text[heads]
            _cut(text, {"mamba_d_ssm": width})


def _shrink_the_rest(config: Fields, text: Fields) -> None:
    """Special tokens move into the vocabulary. Encoders never run, so one layer is enough."""
    free, moved = count(VOCABULARY - 1, -1), dict[int, int]()

    def move(token: object) -> object:
        if isinstance(token, list):
            return [move(each) for each in token]
        if isinstance(token, int) and token >= VOCABULARY:
            return moved[token] if token in moved else moved.setdefault(token, next(free))
        return token

    for fields in _nested(config):
        for name in _DROPPED:
            fields.pop(name, None)
        tokens = (name for name in sorted(fields) if name.endswith(("token_id", "token_index")))
        fields |= {name: move(fields[name]) for name in tokens}
        if fields is not text and "layer_types" not in fields:
            _cut(fields, dict.fromkeys(_ENCODER_DEPTHS, 1))


def _nested(fields: Fields) -> Iterator[Fields]:
    yield fields
    for value in fields.values():
        if isinstance(value, dict):
            yield from _nested(value)


def _by_name(table: dict[int, str], factor: int = 1) -> dict[str, int]:
    return {name: most * factor for most, names in table.items() for name in names.split()}


def _cut(fields: Fields, limits: dict[str, int]) -> None:
    for name, most in limits.items():
        if isinstance(fields.get(name), int):
            fields[name] = min(fields[name], most)
