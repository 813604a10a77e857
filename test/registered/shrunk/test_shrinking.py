"""What becomes of a config and a launch line, and what `demo --shrink` refuses before it starts."""

import json
import sys
from copy import deepcopy

import pytest
from click.testing import CliRunner
from sglang.test.ci.ci_register import register_cpu_ci

from support.inputs.families import FAMILIES
from unified_cache.launch.line import Line
from unified_cache.shrunk.config import VOCABULARY, shrink, text_config
from unified_cache.shrunk.server import Kernels
from unified_cache.tools.demo import demo
from unified_cache.tools.shrunk_run import TOLERANCE, Run, Setup

register_cpu_ci(est_time=3, suite="unit")
pytestmark = pytest.mark.without_sglang


def set_up(flags, family="gpt-oss", has_gpu=False):
    setup = Setup.of(FAMILIES[family], Line(tuple(flags.split())), has_gpu=has_gpu)
    return setup, Line(tuple(setup.flags))


@pytest.mark.parametrize(
    ("family", "field", "once", "twice"),
    [
        ("mimo", "hybrid_layer_pattern", [0, 1], [0, 1, 0, 1]),
        ("nemotron-3", "hybrid_override_pattern", "ME*", "ME*ME*"),
        ("qwen3.5", "full_attention_interval", 2, 2),
        ("deepseek-v4", "compress_ratios", [0, 4, 128, 0], [0, 4, 128, 0, 4, 128, 0]),
        ("qwen3", "num_hidden_layers", 2, 2),
    ],
)
def test_each_kind_of_layer_is_kept_in_its_order(family, field, once, twice):
    shrunk = (text_config(shrink(FAMILIES[family], rounds=n).config)[field] for n in (1, 2))
    assert list(shrunk) == [once, twice]


def test_lists_of_layer_numbers_are_renumbered():
    linear = text_config(shrink(FAMILIES["kimi-k3"], rounds=2).config)["linear_attn_config"]
    assert (linear["kda_layers"], linear["full_attn_layers"]) == ([1, 3], [2, 4])


def test_layers_that_borrow_kv_stay_last():
    config = deepcopy(FAMILIES["gemma-4"])
    config["text_config"]["num_kv_shared_layers"] = 4
    model = shrink(config, rounds=2)
    assert model.layers == [0, 3, 0, 3, 4, 7, 4, 7]
    assert text_config(model.config)["num_kv_shared_layers"] == 4


def test_sizes_for_single_layers_move_and_shrink_with_them():
    wide = {"head_dim": 128, "num_key_value_heads": 4}
    model = shrink(FAMILIES["qwen3"] | {"per_layer_config": {"02": wide}})
    assert model.layers == [0, 2]
    assert model.config["per_layer_config"] == {"1": {"head_dim": 64, "num_key_value_heads": 1}}


def test_keys_stay_wider_than_values_and_heads_divide_between_ranks():
    config = shrink(FAMILIES["mimo"], ranks=2).config
    assert (config["head_dim"], config["v_head_dim"]) == (48, 32)
    assert (config["num_attention_heads"], config["num_key_value_heads"]) == (4, 2)


@pytest.mark.parametrize("family", FAMILIES)
def test_special_tokens_stay_distinct_and_no_code_or_quantization_is_left(family):
    whole = FAMILIES[family] | {"auto_map": {"AutoConfig": "theirs.Config"}}
    before = deepcopy(whole)
    config = shrink(whole).config
    tokens = [text_config(config)[f"{name}_token_id"] for name in ("bos", "eos", "pad")]
    assert len(set(tokens)) == 3 and max(tokens) < VOCABULARY
    assert not {"auto_map", "quantization_config"} & set(config)
    assert whole == before


def test_the_operators_flags_are_kept_and_each_change_is_named():
    setup, line = set_up(
        "--model-path x --tp 2 --page-size 128 --enable-unified-memory --max-total-tokens 900000"
        " --chunked-prefill-size 128 --quantization fp8 --attention-backend fa3 --host=0.0.0.0"
        " --hicache-storage-backend mooncake --kv-events-config {}"
    )
    assert [line.value_of(flag) for flag in ("--tp", "--page-size", "--chunked-prefill-size")] == [
        "2",
        "128",
        "128",
    ]
    assert line.has("--enable-unified-memory") and line.value_of("--max-total-tokens") == "1024"
    assert setup.changes == [
        "--attention-backend",
        "--hicache-storage-backend",
        "--host",
        "--kv-events-config",
        "--quantization",
        "--max-total-tokens (now 1024)",
    ]


@pytest.mark.parametrize(
    "flag",
    [
        "--hicache-storage-backend=mooncake",
        "--kv-events x",
        "--nnod 2",
        "--model x",
        "--grpc-port 1",
        "--weight-cache-mode client",
    ],
)
def test_other_spellings_and_other_listeners_are_left_out_too(flag):
    assert set_up(flag)[0].flags == set_up("")[0].flags


@pytest.mark.parametrize(
    ("flags", "has_gpu", "kernels", "head"),
    [
        ("--attention-backend fa3", False, Kernels.INTERPRETED, 32),
        ("", True, Kernels.TRITON, 32),
        ("--attention-backend triton", True, Kernels.TRITON, 32),
        ("--attention-backend fa3", True, Kernels.INSTALLED, 64),
    ],
)
def test_which_kernels_run(flags, has_gpu, kernels, head):
    setup, _ = set_up(flags, has_gpu=has_gpu)
    assert (setup.kernels, setup.model.config["head_dim"]) == (kernels, head)


def test_only_16_bits_are_judged_against_the_misses():
    run = Run(None, differences=[(False, 0.01), (True, 5.0)])
    assert (run.tolerance(Kernels.TRITON), run.tolerance(Kernels.INSTALLED)) == (TOLERANCE, 0.04)
    assert TOLERANCE == 1e-4
    assert Run(None, differences=[(False, 3.0)]).tolerance(Kernels.INSTALLED) == 0.25


def test_sizes_may_have_suffixes_and_are_multiplied_for_replicas():
    _, line = set_up("--max-total-tokens 1M --tp 8 --attn-dp-size 8 --enable-hicache")
    sizes = "--max-total-tokens", "--chunked-prefill-size", "--max-running-requests"
    assert [line.value_of(flag) for flag in sizes] == ["512", "1024", "32"]
    assert line.has("--enable-hierarchical-cache")


@pytest.mark.parametrize(
    ("config", "flags", "words"),
    [
        (b"", "", "Cannot read the architecture"),
        (b"[]", "", "Cannot read the architecture"),
        (b'{"architectures": "X"}', "", "not a list of class names"),
        (b'{"architectures": ["X"]}', "", "num_hidden_layers must be"),
        ({"num_hidden_layers": 10**9}, "", "num_hidden_layers must be"),
        ({"head_dim": "wide"}, "", "Cannot shrink"),
        ({}, "--tp two", "whole number"),
    ],
)
def test_bad_input_is_named(tmp_path, config, flags, words):
    if isinstance(config, dict):
        config = json.dumps(FAMILIES["gpt-oss"] | config).encode("utf-8-sig")
    (tmp_path / "config.json").write_bytes(config)
    result = CliRunner().invoke(demo, ["--shrink", "--model", tmp_path, "--", *flags.split()])
    assert result.exit_code == 2
    assert words in result.stderr


def test_a_model_is_needed():
    assert "--shrink needs a model" in CliRunner().invoke(demo, ["--shrink"]).stderr


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
