"""The flag alone gives one memory, unless the launch line would lose something by it."""

import os
import sys
from types import SimpleNamespace

import pytest
import transformers
from sglang.srt.arg_groups import resolution_hooks
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.runtime_context import get_memory
from sglang.test.ci.ci_register import register_cpu_ci

from support.inputs import configs
from support.inputs.families import FAMILIES
from unified_cache.engine import patching
from unified_cache.launch import dry_run
from unified_cache.launch.check import check_line
from unified_cache.launch.dry_run import launched, parse
from unified_cache.launch.line import Line
from unified_cache.launch.pool_sizes import size_pools
from unified_cache.launch.serving import serving
from unified_cache.names import BACKEND
from unified_cache.sizing import choice, report, sharing
from unified_cache.sizing.sharing import SHARED_FLAG, SHARING_VARIABLE, SIZING_VARIABLE

register_cpu_ci(est_time=10, suite="unit")

MEMORY = 8 << 30
NO_BUFFER = "--mamba-radix-cache-strategy no_buffer --disable-overlap-schedule"
MTP = (
    "--speculative-algorithm NEXTN --speculative-num-steps 3 --speculative-eagle-topk 1"
    " --speculative-num-draft-tokens 4"
)


@pytest.fixture
def line(tmp_path):
    def line(family, flags=""):
        return ["--model-path", configs.write(tmp_path / family, FAMILIES[family]), *flags.split()]

    return line


@pytest.fixture
def start(line):
    """Goes as far as the pools' sizes, where SGLang makes its later checks."""

    def start(family, flags="", cache=BACKEND):
        with launched(line(family, flags), cache) as configurator:
            pools = size_pools(configurator, MEMORY)
            assert pools.is_shared == get_memory().enable_unified_memory
            chosen = choice.chosen()
            return SimpleNamespace(shares=pools.is_shared, log=chosen and report.describe(chosen))

    return start


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        *((family, "") for family in ("gpt-oss", "gemma-4", "mimo", "kimi-k3")),
        ("qwen3.5", MTP),
        ("nemotron-3", MTP),
        ("qwen3.5", "--tp 2 --attn-dp-size 2 --max-running-requests 16"),
        ("gpt-oss", "--enable-priority-scheduling --disable-priority-preemption"),
    ],
)
def test_a_hybrid_model_shares_and_the_log_says_how_to_undo_it(start, family, flags):
    started = start(family, flags)
    assert started.shares
    assert "share one memory" in started.log and f"{SHARING_VARIABLE}=0 undoes" in started.log
    assert not start(family, flags, cache=None).shares


@pytest.mark.parametrize(
    ("family", "flags", "reason"),
    [
        ("gpt-oss", "--swa-full-tokens-ratio 0.8", "--swa-full-tokens-ratio is given"),
        ("gpt-oss", "--max-total-tokens 100000", "--max-total-tokens is given"),
        ("qwen3.5", "--max-mamba-cache-size 900", "--max-mamba-cache-size is given"),
        ("qwen3.5", "--mamba-full-memory-ratio 0.9", "--mamba-full-memory-ratio is given"),
        ("gpt-oss", "--enable-hierarchical-cache", "a host tier"),
        ("gpt-oss", "--enable-priority-scheduling", "stop preempting"),
        ("gpt-oss", "--disaggregation-mode prefill", "the same layout"),
        ("qwen3.5", "--attention-backend torch_native", 'SGLang says "--enable-page-major'),
        ("qwen3.5", MTP.replace("topk 1", "topk 2"), "a linear draft chain"),
        ("mimo", MTP, "the draft's KV may not fit"),
        ("qwen3.5", f"{MTP} --speculative-draft-attention-backend triton", "may not fit"),
        ("qwen3.5", f"{NO_BUFFER} --enable-linear-replayssm", "drop --enable-linear-replayssm"),
        ("deepseek-v4", "", "cannot lay out"),
    ],
)
def test_the_pools_stay_separate_and_the_log_says_why(start, family, flags, reason):
    started = start(family, flags)
    assert not started.shares
    assert "do not share one memory" in started.log and reason in started.log


@pytest.mark.parametrize(
    ("config", "architecture", "obstacle"),
    [
        (
            transformers.Llama4Config(),
            "Llama4ForConditionalGeneration",
            "SGLang's attention in chunks cannot read from it",
        ),
        (transformers.Mamba2Config(num_hidden_layers=2), "Mamba2ForCausalLM", ""),
    ],
    ids=["chunked attention", "no attention"],
)
def test_nor_does_a_model_share_that_would_fail_after_loading(
    tmp_path, config, architecture, obstacle
):
    flags = parse(
        ["--device", "cuda", "--model-path", configs.save(tmp_path, config, architecture)]
    )
    with patching.environment({}), dry_run._on_a_gpu():
        flags.resolve_once()
        sharing.decide(flags)
    decided = sharing.sharing_of(flags)
    assert not decided.is_ours and decided.obstacle == obstacle


def test_pipeline_stages_keep_separate_pools(line):
    with launched(line("qwen3.5", "--pp-size 2"), BACKEND) as configurator:
        assert not get_memory().enable_unified_memory
        assert "pipeline stages" in sharing.sharing_of(configurator.server_args).obstacle


@pytest.mark.parametrize("variable", [SHARING_VARIABLE, SIZING_VARIABLE])
def test_a_variable_keeps_them_separate_but_the_typed_flag_wins(start, monkeypatch, variable):
    monkeypatch.setenv(variable, "0")
    assert f"{variable} is 0" in start("gpt-oss").log
    assert not start("gpt-oss").shares
    assert start("gpt-oss", SHARED_FLAG).shares


@pytest.mark.parametrize(
    ("family", "flags"), [("qwen3", ""), ("deepseek-v3.2", ""), ("mimo", "--disable-radix-cache")]
)
def test_with_one_pool_or_no_cache_there_is_nothing_to_decide(line, family, flags):
    with launched(line(family, flags), BACKEND) as configurator:
        assert not get_memory().enable_unified_memory
        assert str(sharing.sharing_of(configurator.server_args)) == ""


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("watchdog_timeout", lambda flags: declare_resolution(flags, "", watchdog_timeout=7)),
        ("SOME_KERNEL", lambda _: os.environ.update(SOME_KERNEL="slow")),
    ],
)
def test_any_other_change_that_sglang_would_make_rules_it_out(start, monkeypatch, name, change):
    def step(flags, previous):
        previous(flags)
        if flags.enable_unified_memory:
            change(flags)

    monkeypatch.setitem(resolution_hooks._HOOKS, "handle_unified_memory_pool", [step])
    started = start("gpt-oss")
    assert not started.shares and f"would also change {name}" in started.log
    assert name not in os.environ


def test_a_platform_from_a_plugin_keeps_separate_pools(start, monkeypatch):
    monkeypatch.setattr(sharing, "current_platform", SimpleNamespace(is_out_of_tree=lambda: True))
    assert "a platform from a plugin" in start("gpt-oss").log


@pytest.mark.parametrize(("flags", "shares"), [("", True), ("--swa-full-tokens-ratio 0.5", False)])
def test_check_and_replay_agree(line, flags, shares):
    found = check_line(Line(tuple(line("gpt-oss", flags))), MEMORY)
    assert [pools.is_shared for pools in found.pools.values()] == [shares, False]
    assert serving(line("gpt-oss", flags), MEMORY, 8, BACKEND).settings.shared == shares
    assert any(f"would accept {SHARED_FLAG}" in note for note in found.notes) != shares


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
