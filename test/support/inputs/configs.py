"""Configs of real architectures at made-up sizes, with no weights."""

import json

import transformers


def save(folder, config, architecture):
    config.architectures = [architecture]
    config.save_pretrained(folder)
    return str(folder)


def window_model(folder, **fields):
    """A FULL token takes 2 KiB, and a window token 10 KiB."""
    config = transformers.GptOssConfig(
        num_hidden_layers=6,
        layer_types=["sliding_attention"] * 5 + ["full_attention"],
        sliding_window=1024,
        num_attention_heads=8,
        num_key_value_heads=8,
        head_dim=64,
        dtype="bfloat16",
        **fields,
    )
    return save(folder, config, "GptOssForCausalLM")


def state_model(folder):
    """A FULL token takes 4 KiB, and a state about 6 MiB."""
    config = transformers.Qwen3NextConfig(
        num_hidden_layers=4,
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=256,
        max_position_embeddings=32768,
        dtype="bfloat16",
    )
    config.full_attention_interval = 4
    return save(folder, config, "Qwen3NextForCausalLM")


def uneven_model(folder):
    """As in MiMo-V2, its keys are wider than its values."""
    return window_model(folder, v_head_dim=32, swa_v_head_dim=32)


def compressed_model(folder):
    """DeepSeek V4's layers, two of each ratio."""
    config = {
        "model_type": "deepseek_v4",
        "architectures": ["DeepseekV4ForCausalLM"],
        "num_hidden_layers": 6,
        "compress_ratios": [0, 0, 4, 128, 4, 128, 0],
        "num_key_value_heads": 1,
        "head_dim": 512,
        "qk_rope_head_dim": 64,
        "index_head_dim": 128,
        "sliding_window": 128,
        "max_position_embeddings": 1 << 16,
        "dtype": "bfloat16",
    }
    return write(folder, config)


def grouped_index_model(folder):
    """Its indexer compresses keys in groups."""
    config = transformers.DeepseekV3Config(num_hidden_layers=4, dtype="bfloat16").to_dict()
    index = {"index_topk": 2048, "index_head_dim": 128, "index_n_heads": 64}
    groups = {"index_kpool": 4, "index_kpool_compress": True}
    return write(folder, config | index | groups | {"architectures": ["DeepseekV32ForCausalLM"]})


def write(folder, config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def draft_model(folder, head_dim, **fields):
    """For `window_model`, whose own heads have 64."""
    config = transformers.LlamaConfig(
        num_hidden_layers=1,
        num_attention_heads=8,
        num_key_value_heads=8,
        head_dim=head_dim,
        max_position_embeddings=1 << 17,
        dtype="bfloat16",
        **fields,
    )
    return save(folder, config, "LlamaForCausalLMEagle")
