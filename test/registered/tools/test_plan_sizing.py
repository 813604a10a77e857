"""What a model's cache costs, how memory is split, and how the best split is found."""

import json
import math
import sys

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from sglang.test.ci.ci_register import register_cpu_ci

from support import tiny_models
from support.configs import save
from unified_cache.plan import search
from unified_cache.plan.launch import Launch
from unified_cache.plan.model import read_costs
from unified_cache.plan.sizes import parse_bytes
from unified_cache.plan.splits import Costs, Mix, Splitter
from unified_cache.replay.settings import Settings

register_cpu_ci(est_time=20, suite="unit")

HYBRID = Costs(full_token=1, swa_token=5, state=3072, window=1024, context=1 << 20)
# Two layers, each with 3 past inputs of 128 channels in bfloat16, and 4 heads of 16 by 16.
CONV_BYTES, RECURRENT_NUMBERS = 2 * 3 * 128 * 2, 2 * 4 * 16 * 16


@pytest.mark.parametrize(
    ("options", "per_layer"),
    [
        ({}, 8 * 128 * 2),
        ({"tp": 4}, 2 * 128 * 2),
        ({"tp": 16}, 1 * 128 * 2),  # a KV head is never divided
        ({"kv_cache_dtype": "fp8_e4m3"}, 8 * 128),
        ({"dtype": "float32"}, 8 * 128 * 4),
    ],
)
def test_a_token_of_an_swa_model(tmp_path, options, per_layer):
    layers = ["sliding_attention"] * 3 + ["full_attention"]
    config = transformers.GptOssConfig(num_hidden_layers=4, layer_types=layers)
    costs = read_costs(Launch(save(tmp_path, config, "GptOssForCausalLM"), **options))
    assert (costs.full_token, costs.swa_token, costs.state) == (per_layer, 3 * per_layer, 0)
    assert (costs.shape, costs.window) == ("swa", 128)


@pytest.mark.parametrize(
    ("options", "state"),
    [
        ({}, CONV_BYTES + 4 * RECURRENT_NUMBERS),
        ({"mamba_ssm_dtype": "bfloat16"}, CONV_BYTES + 2 * RECURRENT_NUMBERS),
        ({"tp": 2}, (CONV_BYTES + 4 * RECURRENT_NUMBERS) // 2),
    ],
)
def test_a_state_of_a_mamba_model(tmp_path, options, state):
    model = save(tmp_path, tiny_models.qwen3_5().config, "Qwen3_5ForCausalLM")
    costs = read_costs(Launch(model, **options))
    assert (costs.shape, costs.full_token, costs.state) == ("mamba", 2 * 128 * 2, state)


@pytest.mark.parametrize("tp", [1, 8])
def test_every_gpu_holds_all_of_an_mla_token(tmp_path, tp):
    model = save(tmp_path, transformers.DeepseekV3Config(), "DeepseekV3ForCausalLM")
    costs = read_costs(Launch(model, tp))
    assert (costs.shape, costs.full_token) == ("full", 61 * (512 + 64) * 2)


def test_an_architecture_can_have_its_own_default_split(tmp_path):
    from sglang.srt.configs.inkling import InklingMMConfig

    config = InklingMMConfig(text_config={"local_layer_ids": [0, 1, 2]})
    costs = read_costs(Launch(save(tmp_path, config, "InklingForConditionalGeneration")))
    assert costs.shape == "swa+mamba"
    assert (costs.default_swa_ratio, costs.default_mamba_ratio) == (0.1, 0.1)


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
    with pytest.raises(ValueError, match=f"cannot plan for .* {name} {cause}"):
        read_costs(Launch(model))


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("num_key_value_heads", 0, "0 KV heads"),
        ("head_dim", -64, "-2,048 bytes per FULL token"),
        ("sliding_window", None, "0 tokens per window"),
        ("max_position_embeddings", -1, "-1 tokens of context"),
    ],
)
def test_a_config_with_an_impossible_size_is_refused(tmp_path, field, value, cause):
    config = transformers.GptOssConfig(num_hidden_layers=2, **{field: value})
    with pytest.raises(ValueError, match=f"its config gives {cause}"):
        read_costs(Launch(save(tmp_path, config, "GptOssForCausalLM")))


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
        read_costs(Launch(str(folder)))
    assert not witness.exists()
    assert read_costs(Launch(str(folder), trust_remote_code=True)).full_token == 32 * 32 * 256 * 2
    assert witness.exists()


@pytest.mark.parametrize(
    ("text", "size"),
    [
        *[("60GiB", 60 << 30), ("1.5 tib", 3 << 39), ("1.8MiB", 1_887_436), ("2KiB", 2048)],
        *[("30.72GB", 30_720_000_000), ("4.1GB", 4_100_000_000), ("512B", 512)],
        *[("2kB", 2000), ("2MB", 2_000_000), (".5TB", 500_000_000_000)],
    ],
)
def test_sizes(text, size):
    assert parse_bytes(text) == size


@pytest.mark.parametrize("text", ["60", "60G", "-1GiB", "0GiB", "nanGiB", "1,5GiB", "9999TiB", ""])
def test_doubtful_sizes_are_refused(text):
    with pytest.raises(ValueError, match=r"such as 60GiB|more than 0"):
        parse_bytes(text)


@settings(deadline=None, derandomize=True, database=None)
@given(
    spare=st.integers(0, 10**10),
    mix=st.builds(Mix, st.floats(1e-6, 2), st.floats(1e-7, 1)),
    page=st.sampled_from([1, 16, 64]),
    running=st.integers(1, 256),
    longest=st.integers(2, 10**6),
)
def test_a_split_fits_serves_and_follows_from_its_flags(spare, mix, page, running, longest):
    splitter = Splitter(HYBRID, Settings(page=page, max_running=running), longest)
    memory = splitter.least_memory + spare
    split = splitter.split(memory, mix)
    assert 0.98 * memory - 3072 * (page + 1) < sum(HYBRID.bytes_of(split)) <= memory
    assert split.tokens > longest + 6
    assert split.window_tokens > running * 1024 + min(8192, longest)
    assert split.states >= 5 * running
    tokens, ratio, states = map(float, split.flags()[1::2])
    assert 0 < ratio <= 1
    assert (tokens, int(tokens * ratio) // page * page, states) == split[:3]


def test_the_default_split_gives_the_states_nine_parts_in_nineteen():
    split = Splitter(HYBRID, Settings(), 1000).default(19 * 3072 * 100)
    assert split.states + 1 == pytest.approx(900, abs=1)
    assert split.tokens == pytest.approx(3072 * 1000 / 5, rel=0.002)
    assert split.window_tokens == pytest.approx(0.8 * split.tokens, abs=64)


@pytest.mark.parametrize("peak", [Mix(0.2, 1 / 8192), Mix(0.4, 1 / 4096), Mix(0.0125, 1 / 32768)])
def test_the_search_climbs_from_the_usual_splits_to_a_peak(peak):
    def distance(split):
        return sum(abs(math.log2(a / b)) for a, b in zip(search.mix_of(split), peak, strict=True))

    splitter, memory = Splitter(HYBRID, Settings(), 100_000), 12_000_000
    climb = search.Search(splitter, memory, search.USUAL, lambda some: [-distance(s) for s in some])
    usual = [split.tokens for split in climb.rates]
    assert usual == pytest.approx([memory / 5.9, memory / 2.375, memory / 1.34375], rel=0.001)
    start = distance(climb.best)
    for _ in range(search.ROUNDS):
        climb.refine()
    assert distance(climb.best) <= max(0.05, start - 0.95)
    assert len(climb.rates) <= 11


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
