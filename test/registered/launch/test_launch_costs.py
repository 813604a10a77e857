"""What a model's cache costs under a launch line, from its config alone."""

import json
import sys

import pytest
import transformers
from sglang.test.ci.ci_register import register_cpu_ci

from support.inputs import configs, tiny_models
from support.inputs.configs import save
from unified_cache.launch.facts import read_facts
from unified_cache.launch.pool_sizes import server_pools

register_cpu_ci(est_time=20, suite="unit")

# Two layers, each with 3 past inputs of 128 channels in bfloat16, and 4 heads of 16 by 16.
CONV_BYTES, RECURRENT_NUMBERS = 2 * 3 * 128 * 2, 2 * 4 * 16 * 16


def facts_of(model, flags=""):
    return read_facts(["--model-path", str(model), *flags.split()])


def slot_bytes(model, flags=""):
    return facts_of(model, flags).needs.slot_bytes


@pytest.mark.parametrize(
    ("flags", "per_layer"),
    [
        ("", 8 * 128 * 2),
        ("--tp 4", 2 * 128 * 2),
        ("--tp 16", 1 * 128 * 2),  # a KV head is never divided
        ("--kv-cache-dtype fp8_e4m3", 8 * 128),
        ("--dtype float32", 8 * 128 * 4),
    ],
)
def test_a_token_of_an_swa_model(tmp_path, flags, per_layer):
    layers = ["sliding_attention"] * 3 + ["full_attention"]
    config = transformers.GptOssConfig(num_hidden_layers=4, layer_types=layers)
    facts = facts_of(save(tmp_path, config, "GptOssForCausalLM"), flags)
    assert facts.needs.slot_bytes == (per_layer, 3 * per_layer, 0)
    assert (facts.shape, facts.needs.window) == ("swa", 128)


@pytest.mark.parametrize(
    ("flags", "state"),
    [
        ("", CONV_BYTES + 4 * RECURRENT_NUMBERS),
        ("--mamba-ssm-dtype bfloat16", CONV_BYTES + 2 * RECURRENT_NUMBERS),
        ("--tp 2", (CONV_BYTES + 4 * RECURRENT_NUMBERS) // 2),
    ],
)
def test_a_state_of_a_mamba_model(tmp_path, flags, state):
    model = save(tmp_path, tiny_models.qwen3_5().config, "Qwen3_5ForCausalLM")
    facts = facts_of(model, flags)
    assert (facts.shape, facts.needs.slot_bytes) == ("mamba", (2 * 128 * 2, 0, state))


@pytest.mark.parametrize("tp", [1, 8])
def test_every_gpu_holds_all_of_an_mla_token(tmp_path, tp):
    model = save(tmp_path, transformers.DeepseekV3Config(), "DeepseekV3ForCausalLM")
    facts = facts_of(model, f"--tp {tp}")
    assert (facts.shape, facts.needs.slot_bytes.tokens) == ("full", 61 * (512 + 64) * 2)


def test_an_architecture_can_have_its_own_default_split(tmp_path):
    from sglang.srt.configs.inkling import InklingMMConfig

    config = InklingMMConfig(text_config={"local_layer_ids": [0, 1, 2]})
    model = save(tmp_path, config, "InklingForConditionalGeneration")
    assert facts_of(model).shape == "swa+mamba"
    sizes = server_pools(["--model-path", model], None, 60 << 30).sizes
    assert sizes.window_tokens == pytest.approx(0.1 * sizes.tokens, rel=0.01)


@pytest.mark.parametrize(
    ("name", "more", "cause"),
    [
        ("config.json", lambda: '"a": "' + "x" * (32 << 20) + '"', "is larger than 32 MiB"),
        ("config.json", lambda: f'"a": {[[]] * (1 << 20)}', "has over 1,048,576 lists"),
        ("hf_quant_config.json", lambda: f'"a": {[{}] * (1 << 20)}', "has over 1,048,576 lists"),
        ("config.json", lambda: '"a": ' + "[" * 100_000, "is nested too deep"),
        ("config.json", lambda: '"num_hidden_layers": 65537', "is over 65,536"),
        ("config.json", lambda: '"text_config": {"num_labels": 65537}', "is over 65,536"),
    ],
)
def test_a_config_past_a_limit_is_refused(tmp_path, name, more, cause):
    model = save(tmp_path, transformers.LlamaConfig(), "LlamaForCausalLM")
    config = (tmp_path / "config.json").read_text().rstrip()
    (tmp_path / name).write_text(f"{config[:-1]}, {more()}}}")
    with pytest.raises(ValueError, match=f"cannot read the config of .* {name} {cause}"):
        facts_of(model)


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("num_key_value_heads", 0, "0 KV heads"),
        ("head_dim", -64, "-64 numbers per head"),
        ("sliding_window", None, "0 tokens per window"),
        ("max_position_embeddings", -1, "-1 tokens of context"),
    ],
)
def test_a_config_with_an_impossible_size_is_refused(tmp_path, field, value, cause):
    config = transformers.GptOssConfig(num_hidden_layers=2, **{field: value})
    with pytest.raises(ValueError, match=f"config gives {cause}"):
        facts_of(save(tmp_path, config, "GptOssForCausalLM"))


def test_the_code_of_a_model_runs_only_when_asked(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "m"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    folder, witness = tmp_path / "model", tmp_path / "ran"
    folder.mkdir()
    (folder / "own.py").write_text(
        f"import transformers\nopen({str(witness)!r}, 'w').close()\n"
        "class Own(transformers.LlamaConfig):\n    model_type = 'own'\n"
    )
    config = {"model_type": "own", "architectures": ["Own"], "auto_map": {"AutoConfig": "own.Own"}}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="If you trust it, add --trust-remote-code"):
        facts_of(folder)
    assert not witness.exists()
    assert slot_bytes(folder, "--trust-remote-code").tokens == 32 * 32 * 256 * 2
    assert witness.exists()


def test_fp8_kv_that_a_checkpoint_declares(tmp_path):
    model = configs.state_model(tmp_path)
    assert slot_bytes(model).tokens == 4096
    declared = {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": []}
    quantization = {"producer": {"name": "modelopt"}, "quantization": declared}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(quantization))
    assert slot_bytes(model).tokens == 2048


def test_a_checkpoint_in_mxfp4(tmp_path):
    model = configs.window_model(tmp_path, quantization_config={"quant_method": "mxfp4"})
    assert slot_bytes(model) == (2048, 10240, 0)


def test_dp_attention_leaves_a_replica_all_of_its_heads(tmp_path):
    model = configs.state_model(tmp_path)
    whole, divided = facts_of(model).needs, facts_of(model, "--tp 4").needs
    assert divided.slot_bytes == tuple(size // 4 for size in whole.slot_bytes)
    assert facts_of(model, "--tp 4 --attn-dp-size 4").needs == whole


def test_compressed_kv_is_priced_as_sglang_spends_on_it(tmp_path):
    model = configs.compressed_model(tmp_path)
    for flags in ("", "--swa-full-tokens-ratio 0.3"):
        line = ["--model-path", model, *flags.split()]
        small, large = (server_pools(line, None, size << 30).sizes for size in (8, 16))
        cost = slot_bytes(model, flags)
        assert large.bytes_at(cost) - small.bytes_at(cost) == pytest.approx(8 << 30, rel=0.005)


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
