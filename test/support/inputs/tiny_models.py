"""Tiny models of real architectures, with random weights and no tokenizer."""

import torch
import transformers

WINDOW = 32

_SHARED = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "max_position_embeddings": 4096,
    "initializer_range": 0.15,  # large enough that the past sways the logits
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
    "tie_word_embeddings": False,
}


def mellum():
    """FULL+SWA."""
    config = transformers.MellumConfig(
        **_SHARED,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
        sliding_window=WINDOW,
        layer_types=["sliding_attention", "full_attention"] * 2,
        mlp_layer_types=["dense"] * 4,
    )
    torch.manual_seed(0)
    return transformers.MellumForCausalLM(config).eval()


def qwen3_5():
    """FULL+mamba."""
    config = transformers.Qwen3_5TextConfig(
        **_SHARED,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=64,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=16,
        linear_value_head_dim=16,
        layer_types=["linear_attention", "full_attention"] * 2,
    )
    config.full_attention_interval = 2  # SGLang reads this rather than layer_types
    torch.manual_seed(0)
    model = transformers.Qwen3_5ForCausalLM(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data.fill_(-6.0)  # slow decay, or a wrong state is forgotten in a few tokens
    return model
