"""`unified-cache check` on configs of real architectures, and of the exact model."""

import os
import re
import shlex
import sys
from importlib.metadata import entry_points

import pytest
import transformers
from sglang.test.ci.ci_register import register_cpu_ci

from support.capabilities import (
    ACCEPTS_A_SCHEDULE_POLICY_THAT_IT_LACKS,
    KEEPS_A_STATE_FOR_EACH_DRAFT_TOKEN,
    SHARES_PAGES_WITH_A_DRAFT_OF_ANOTHER_DTYPE,
    by_release,
)
from support.checking import check, findings
from support.commands import ROOT
from support.inputs import configs
from support.inputs.families import FAMILIES
from support.inputs.refused import BACKUP, CASES, DECODE, HOST, STORE
from unified_cache.cpu.exact import ExactModel
from unified_cache.launch import features
from unified_cache.launch.features import SWITCHES
from unified_cache.launch.line import Line

register_cpu_ci(est_time=25, suite="unit")

DRAFTS = "--speculative-algorithm NEXTN --speculative-num-steps 3 --speculative-num-draft-tokens 4"


@pytest.fixture(scope="module")
def window(tmp_path_factory):
    return configs.window_model(tmp_path_factory.mktemp("window"))


@pytest.fixture(scope="module")
def state(tmp_path_factory):
    return configs.state_model(tmp_path_factory.mktemp("state"))


def test_layers_bytes_and_pools(window, monkeypatch):
    monkeypatch.setenv("UNIFIED_CACHE_SHARED_MEMORY", "0")
    found = findings("--model-path", window, "--page-size", 64, memory="16GiB")
    assert (found["format_version"], found["verdict"]) == (1, "works")
    assert found["model"]["layers"] == {"full": 1, "window": 5, "state": 0}
    sizes = {"full_token": 2 << 10, "swa_token": 10 << 10, "window": 10 << 20, "state": 0}
    assert found["bytes"] == {"memory": 16 << 30, **sizes}
    ours, stock = found["pools"]["unified-cache"], found["pools"]["stock"]
    # SGLang's ratio of 0.8 makes a FULL token cost 10 KiB.
    assert (stock["tokens"], stock["states"]) == ((16 << 20) // 10 // 64 * 64, None)
    assert ours["tokens"] > 2 * stock["tokens"]
    assert 128 <= ours["running_requests"] < stock["running_requests"]
    assert findings("--model-path", window)["pools"] is None


def test_the_tables(state):
    result = check("--memory", "16GiB", "--", "--model-path", state, "--kv-cache-dtype", "fp8_e5m2")
    assert result.exit_code == 0
    assert result.stdout.startswith("This launch line works")
    for pattern in (
        "1 full attention, 3 recurrent",
        "2 KiB per FULL token",
        r"stock +[\d,]+ +[\d,]+ +\d+\n",
        "recurrent states +tested on a server",
        "quantized KV +untested",
        "checked with --radix-cache-backend unified-cache",
    ):
        assert re.search(pattern, result.stdout)


@pytest.mark.parametrize(
    "line",
    [
        "python -m sglang.launch_server --model-path {model} --tp-size 2 --page-size 16",
        "CUDA_VISIBLE_DEVICES=0,1 /opt/bin/python3 -u -m sglang.launch_server --model {model}"
        " --tensor-parallel-size=2 --page-s 16",
        "sglang serve {model} --model-type llm --tp 2 --page-size 16",
        "docker run --gpus all image sglang serve --model-path {model} --tp 2 --page-size 16",
        "'sglang serve {model} \\\r\n  --tp 2 \\\n  --page-size 16  # two GPUs\n'",
        "--config {file} --page-size 16",
    ],
)
def test_the_forms_of_a_line(state, tmp_path, line):
    file = tmp_path / "flags.yaml"
    file.write_bytes(f"\ufeffmodel-path: {state}\r\n\r\ntp-size: 2\r\npage-size: 64\r\n".encode())
    plain = findings("--model-path", state, "--tp-size", 2, "--page-size", 16, memory="8GiB")
    assert findings(*shlex.split(line.format(model=state, file=file)), memory="8GiB") == plain


def test_dynamos_line_is_checked_without_its_own_flags(state):
    command = f"python3 -m dynamo.sglang --model-path {state} --namespace=a --tp 2"
    found = findings(f"{command} --dyn-tool-call-parser qwen3 --disaggregation-mode agg")
    assert found.pop("notes")[0].endswith("unchecked: --namespace --dyn-tool-call-parser.")
    assert found.items() < findings("--model-path", state, "--tp", 2).items()
    (reason,) = findings(f"{command} --radix-eviction-policy frequency")["reasons"]
    assert "set UNIFIED_CACHE_EVICTION_POLICY=frequency" in reason


def test_it_says_why_the_pools_are_stocks_and_warns_of_fewer_requests(window):
    def notes(*line, memory=None):
        return " ".join(findings("--model-path", window, *line, memory=memory)["notes"])

    assert "keep stock's sizes: --max-total-tokens is given" in notes("--max-total-tokens", 9999)
    typed = notes("--swa-full-tokens-ratio", 0.5, memory="16GiB")
    assert "the SWA pool is left alone, since --swa-full" in typed and "Warning" not in typed
    sized = notes("--enable-hierarchical-cache", memory="16GiB")
    assert "stock's sizes" not in sized
    ours, stock = re.search(r"Warning: .* (\d+) running .* for ([\d,]+)\.", sized).groups()
    assert int(ours) < int(stock.replace(",", ""))


def test_an_amd_line_or_a_made_up_policy_is_not_called_tested(window):
    found = findings(f"SGLANG_USE_AITER=1 sglang serve {window}")
    assert {each["evidence"] for each in found["features"]} == {"untested"}
    assert "Nothing was tested for AMD GPUs" in found["notes"][-1]
    found = findings("UNIFIED_CACHE_EVICTION_POLICY=best", "--model-path", window)
    assert {"name": "the eviction policy best", "evidence": "untested"} in found["features"]


@pytest.mark.parametrize(
    ("line", "hardware"),
    [
        ("--attention-backend aiter", "AMD"),
        ("--decode-attention-backend=wave", "AMD"),
        ("HIP_VISIBLE_DEVICES=0 --tp 1", "AMD"),
        ("docker run --device=/dev/kfd image sglang serve m", "AMD"),
        ("--device npu", "hardware"),
        ("--model-path rocm/waiter --served-model-name wave --device cuda", ""),
    ],
)
def test_the_signs_of_other_hardware(line, hardware):
    assert (features.other_hardware(Line.parse([line])) or "").partition(" ")[0] == hardware


def test_variables_in_the_line_count_and_then_go(window):
    before = dict(os.environ)
    line = "UNIFIED_CACHE_SIZE_POOLS=0", "UNIFIED_CACHE_EVICTION_POLICY=lfu", "--model", window
    found = findings(*line, memory="8GiB")
    assert found["pools"]["unified-cache"] == found["pools"]["stock"]
    assert (found["settings"]["policy"], dict(os.environ)) == ("lfu", before)


@pytest.mark.parametrize("name", CASES)
def test_what_the_manual_refuses(tmp_path, name):
    pattern, line, named = CASES[name]
    reasons = findings(*line.split(), "--model-path", ExactModel(pattern).save(tmp_path))["reasons"]
    assert [sum(each in reason for reason in reasons) for each in named] == [1] * len(named), (
        reasons
    )
    assert len(reasons) == len(named), reasons


def test_sglangs_objections_and_ours_come_at_once(state):
    line = "--enable-int8-mamba-checkpoint --enable-unified-cache-external-linker --enable-flexkv"
    reasons = findings("--model-path", state, *line.split(), "--tp", 3)["reasons"]
    for flag in (*line.split(), "--tp-size"):
        assert any(flag in reason for reason in reasons), reasons


def test_what_depends_on_the_model_is_read_from_its_config(tmp_path):
    model = configs.grouped_index_model(tmp_path)
    (reason,) = findings("--model-path", model, *BACKUP.split())["reasons"]
    assert "indexer's newest keys" in reason


def test_a_family_has_the_evidence_of_its_shrunk_servers(tmp_path):
    def first_feature(model):
        return tuple(findings("--model-path", model)["features"][0].values())

    served = {config["architectures"][0] for config in FAMILIES.values()}
    assert set(features.FAMILIES) == served | {"Qwen3_5ForConditionalGeneration"}
    assert first_feature(configs.window_model(tmp_path / "a")) == ("gpt-oss, shrunk", "server")
    assert "stand-in forward pass" in first_feature(configs.compressed_model(tmp_path / "b"))[0]
    assert first_feature(configs.state_model(tmp_path / "c"))[1] == "untested"


def test_a_store_takes_uneven_keys_and_values_but_not_scales_that_are_kept_apart(tmp_path, window):
    def reasons(model, flags):
        return findings("--model-path", model, *flags.split())["reasons"]

    uneven = configs.uneven_model(tmp_path / "uneven")
    assert reasons(uneven, STORE) == reasons(uneven, f"{STORE} --enable-unified-memory") == []
    draft = configs.draft_model(tmp_path / "draft", 64, v_head_dim=32)
    drafts = f"--speculative-algorithm EAGLE --speculative-draft-model-path {draft}"
    assert reasons(window, f"{STORE} {drafts}") == []
    assert "keeps their scales apart" in "".join(reasons(window, f"{STORE} --kv-cache-dtype mxfp8"))


def test_a_store_is_refused_for_block_scaled_kv(state):
    line = "--gpu", "B200", "--", "--model-path", state, "--kv-cache-dtype", "mxfp8"
    assert check(*line, *HOST.split()).exit_code == 0
    assert "mxfp8 keeps their scales apart" in check(*line, *STORE.split()).stdout


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("--use-ray", "--use-ray is not supported"),
        ("--use-ray --disable-radix-cache", "--use-ray is not supported"),
        ("SGLANG_PLUGINS=another", "Add unified_cache"),
        (f"{DECODE} {HOST}", "incompatible with --enable-hierarchical-cache"),
        *[("--schedule-policy priority", "does not implement it")]
        * ACCEPTS_A_SCHEDULE_POLICY_THAT_IT_LACKS,
    ],
)
def test_what_would_stop_a_server_after_it_has_loaded_the_weights(window, line, named):
    (reason,) = findings(*line.split(), "--model-path", window)["reasons"]
    assert named in reason


def test_a_list_of_plugins_may_name_ours(window):
    (ours,) = (each for each in entry_points(group="sglang.srt.plugins") if "cache" in each.module)
    assert findings(f"SGLANG_PLUGINS=a, {ours.name}", "--model-path", window)["reasons"] == []


def test_compressed_kv_takes_no_size_for_the_host(tmp_path):
    line = "--model-path", configs.compressed_model(tmp_path), "--enable-hierarchical-cache"
    (reason,) = findings(*line, "--hicache-size", 100)["reasons"]
    assert "Use --hicache-ratio" in reason


@pytest.mark.parametrize(
    ("config", "architecture", "verdict", "said"),
    [
        ("GptOss", "NoSuchForCausalLM", "refused", "Neither SGLang nor Transformers"),
        ("Bloom", "BloomForCausalLM", "refused", "cannot run Transformers' code"),
        ("RecurrentGemma", "RecurrentGemmaForCausalLM", "refused", "keeps no recurrent state"),
        ("VaultGemma", "VaultGemmaForCausalLM", "works", "on Transformers' code"),
        ("Gemma3Text", "Gemma3ForCausalLM", "works", "22 sliding-window layers no pool"),
    ],
)
def test_what_sglang_does_with_an_architecture(tmp_path, config, architecture, verdict, said):
    model = configs.save(tmp_path, getattr(transformers, f"{config}Config")(), architecture)
    found = findings("--model-path", model)
    assert found["verdict"] == verdict
    assert said in " ".join(found["reasons"] or found["notes"])


def test_an_unknown_architecture_may_come_with_its_code(tmp_path, window):
    config = transformers.GptOssConfig(auto_map={"AutoModel": "its_code.Model"})
    own = configs.save(tmp_path / "own", config, "NoSuchForCausalLM")
    assert "on Transformers' code" in findings("--model-path", own)["notes"][0]
    bare = configs.save(tmp_path / "bare", transformers.GptOssConfig(), "NoSuchForCausalLM")
    found = findings("SGLANG_EXTERNAL_MODEL_PACKAGE=json", "--model-path", bare)
    assert (found["verdict"], "or package adds it" in found["notes"][0]) == ("works", True)
    assert not any("Transformers" in note for note in findings("--model-path", window)["notes"])


def test_the_gpu_matters(state):
    line = (
        "--",
        "--model-path",
        state,
        "--attention-backend",
        "trtllm_mha",
        "--kv-cache-dtype=nvfp4",
    )
    assert [check(*gpu, *line).exit_code for gpu in (("--gpu", "B200"), ())] == [0, 1]


def test_more_stages_than_layers_are_refused_at_once(state):
    (reason,) = findings("--model-path", state, "--pp-size", 10**8, memory="1GiB")["reasons"]
    assert "cannot share 4 layers" in reason


def test_too_little_memory_is_a_refusal(state):
    found = findings("--model-path", state, memory="20MiB")
    assert (found["verdict"], found["pools"]) == ("refused", {"unified-cache": None, "stock": None})


def test_drafts_take_memory_and_stages_share_the_layers(state):
    def pools(flags):
        line = "--model-path", state, "--max-mamba-cache-size", 240, *flags.split()
        return findings(*line, memory="8GiB")["pools"]["stock"]

    state_in_tokens = findings("--model-path", state)["bytes"]["state"] / 4096
    drafted = pools(f"{DRAFTS} --speculative-eagle-topk 1")
    draft_states = 4 if KEEPS_A_STATE_FOR_EACH_DRAFT_TOKEN else 0
    scratch = draft_states * drafted["max_running_requests"] * state_in_tokens
    assert drafted["tokens"] < pools("")["tokens"] - scratch
    assert pools("--pp-size 2")["tokens"] > pools("")["tokens"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "Missing argument"),
        ("''", "has no flags"),
        ("vllm serve {model}", "begins with 'vllm'"),
        ('"--model-path \'x"', "No closing quotation"),
        ("--tp 2", "--model-path"),
        ("--model-path ./nowhere", "a folder with a config.json"),
        ("--model-path {model} --no-such-flag", "--no-such-flag"),
        ("--model-path {model} --tp x\x1b[2J", "invalid int value"),
        ("--model-path {model} --help", "start no server"),
        ("--model-path {model} --config /no/such.yaml", "such.yaml"),
        ("--model-path {model} --config=a.yaml", "with a space"),
        ("--model-path {model} --speculative-draft-model-path ./nowhere", "'./nowhere'"),
    ],
)
def test_bad_input(state, line, cause):
    result = check("--", *shlex.split(line.format(model=state)))
    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in result.stderr.splitlines()[-1]
    assert "\x1b" not in result.stderr


@pytest.mark.parametrize("config", ["{", "[]", "{}", '{"model_type": "llama"}'])
def test_a_broken_config_is_bad_input(tmp_path, config):
    (tmp_path / "config.json").write_text(config)
    result = check("--", "--model-path", tmp_path)
    assert (result.exit_code, result.stdout) == (2, "")
    assert "config" in result.stderr.splitlines()[-1]


def test_a_line_keeps_its_meaning_in_a_shell():
    words = ["A=b c", "sglang", "serve", "--model-path", "$(x) 'y'", "--seed", "-1", "--api-key=k"]
    line = Line.parse(words)
    assert line.for_shell(0).startswith("A='b c' sglang serve \\\n")
    assert Line.parse([line.for_shell(0)]) == line
    assert line.without_secrets().flags == (*words[3:-1], "--api-key=HIDDEN")


@pytest.mark.parametrize(
    ("flags", "memory", "reason"),
    [
        ("--radix-cache-backend unified_cache", None, "'unified_cache' is not registered"),
        ("--max-mamba-cache-size 100000", "1GiB", "no memory for KV"),
        ("--max-mamba-cache-size 2", None, "mamba"),
        ("--page-size 48 --chunked-prefill-size 4800", None, "page_size"),
    ],
)
def test_what_a_server_finds_only_late_is_refused(state, flags, memory, reason):
    found = findings("--model-path", state, *flags.split(), memory=memory)
    assert reason in " ".join(found["reasons"])


def test_shared_memory_is_neither_passed_nor_advised_where_the_pools_cannot_be_built(tmp_path):
    full, windows = (ExactModel(pattern).save(tmp_path / pattern) for pattern in ("F", "SF"))
    assert findings("--model-path", full, "--enable-unified-memory")["verdict"] == "refused"
    line = ["--model-path", windows, "--speculative-algorithm", "EAGLE"]
    line += ["--speculative-draft-model-path", ExactModel("SF").save_draft(tmp_path / "draft")]
    line += ["--speculative-draft-kv-cache-dtype", "fp8_e5m2"]
    plain, shared = findings(*line), findings(*line, "--enable-unified-memory")
    assert plain["verdict"] == "works"
    is_advised = any("--enable-unified-memory" in note for note in plain["notes"])
    assert (is_advised, shared["verdict"]) == (
        (True, "works") if SHARES_PAGES_WITH_A_DRAFT_OF_ANOTHER_DTYPE else (False, "refused")
    )


def test_only_a_word_that_begins_with_a_hash_is_a_comment():
    line = Line.parse(["# mine\n--api-key a#b --x ' #c' # it's d\n--y"])
    assert line.flags == ("--api-key", "a#b", "--x", " #c", "--y")


# A feature, a line that has it, and words from its row in the manual.
EVIDENCE = [
    ("recurrent states", "", "sliding windows and mamba layers"),
    ("tensor parallelism", "--tp 2", "`--tp-size`, `--pp-size`"),
    ("pipeline parallelism", "--pp-size 2", "`--tp-size`, `--pp-size`"),
    ("DP attention", "--tp 2 --attn-dp-size 2", "`--attn-dp-size`"),
    ("EAGLE or MTP with top-k 1", "--speculative-algorithm NEXTN", "EAGLE and MTP"),
    ("--enable-mixed-chunk", "--enable-mixed-chunk", "| `--enable-mixed-chunk` |"),
    ("--schedule-policy lpm", "--schedule-policy lpm", "`--schedule-policy`"),
    ("the eviction policy lfu", "--radix-eviction-policy lfu", "`lfu`"),
    (
        "the host tier with write_through",
        "--enable-hierarchical-cache",
        "`--enable-hierarchical-cache`",
    ),
    (
        "the storage back end mooncake",
        "--enable-hierarchical-cache --hicache-storage-backend mooncake",
        "`mooncake`",
    ),
    ("prefill/decode disaggregation", "--disaggregation-mode prefill", "`--disaggregation-mode`"),
]
PAGE = (ROOT / "docs" / "compatibility.md").read_text()
AS_EVIDENCE = {"Yes": "server", "Yes*": "in process"}


def entries(text):
    """What the manual's rows with that text say of the installed release."""
    rows = (line.split(" | ") for line in PAGE.splitlines() if line[:2] == "| " and text in line)
    column = by_release({"0.5.23": 1, "1.0.1": 2})
    return {AS_EVIDENCE.get(row[column]) for row in rows if len(row) > 3}


@pytest.mark.parametrize(("name", "flags", "row"), EVIDENCE)
def test_the_evidence_is_the_manuals(state, name, flags, row):
    features = findings("--model-path", state, *flags.split())["features"]
    assert [{each["evidence"]} for each in features if each["name"] == name] == [entries(row)]


@pytest.mark.parametrize("name", SWITCHES)
def test_a_switch_has_the_best_evidence_that_the_manual_gives_it(name):
    found = entries(f"`--{name.replace('_', '-')}`")
    best = next((each for each in ("server", "in process") if each in found), "untested")
    assert SWITCHES[name] == best


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
