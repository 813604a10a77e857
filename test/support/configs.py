"""Configs of real architectures at made-up sizes, with no weights."""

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


def draft_model(folder, head_dim):
    """For `window_model`, whose own heads have 64."""
    config = transformers.LlamaConfig(
        num_hidden_layers=1,
        num_attention_heads=8,
        num_key_value_heads=8,
        head_dim=head_dim,
        max_position_embeddings=1 << 17,
        dtype="bfloat16",
    )
    return save(folder, config, "LlamaForCausalLMEagle")
