"""How `demo --shrink` ends, `verify` on SGLang's Triton attention, and a start that fails late."""

import json
import os
import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.commands import UNIFIED_CACHE, output_of, run
from support.inputs.configs import write
from support.inputs.families import FAMILIES
from support.servers.planted import STALE_WINDOW, UNEVEN_WINDOWS, Faults
from support.servers.shrunk import HOST, serving
from unified_cache.cpu.server import CpuServer, ServerError
from unified_cache.shrunk.config import shrink

register_cpu_ci(est_time=150, suite="nightly")

DEMO = *UNIFIED_CACHE, "demo", "--shrink", "--model"


def test_a_wrong_reply_exits_with_1_and_a_stand_in_is_named(tmp_path):
    faults, model = Faults(tmp_path), write(tmp_path / "model", FAMILIES["deepseek-v4"])
    with faults.planted(STALE_WINDOW):
        done = run(*DEMO, model, "--", HOST, env=os.environ | faults.env)
    assert done.returncode == 1, done.stderr
    assert "FAIL" in done.stdout and "a stand-in forward pass" in done.stdout


def test_an_architecture_that_sglang_lacks_exits_with_2(tmp_path):
    done = run(*DEMO, write(tmp_path, FAMILIES["qwen3"] | {"architectures": ["NoSuchModel"]}))
    assert done.returncode == 2
    assert "SGLang has no model class for NoSuchModel" in done.stderr


def test_the_dense_qwen3_5_on_two_ranks(tmp_path):
    whole = FAMILIES["qwen3.5"]
    config = whole | {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        "text_config": whole["text_config"] | {"model_type": "qwen3_5_text"},
    }
    report = output_of(*DEMO, write(tmp_path, config), "--turns", "3", "--", "--tp", "2")
    assert "PASS, 3 of 3" in report and "Hit rate:  0.0%" not in report


def test_mimo_with_dp_attention(tmp_path):
    flags = "--", "--tp", "2", "--attn-dp-size", "2"
    report = output_of(*DEMO, write(tmp_path, FAMILIES["mimo"]), "--turns", "3", *flags)
    assert "PASS, 3 of 3" in report and "none was a hit" not in report


def test_verify_does_not_blame_the_cache_for_a_window_that_decode_cuts_short(tmp_path):
    with serving("gpt-oss", tmp_path) as served, served.planted(UNEVEN_WINDOWS):
        command = "verify", "--url", served.client.url, "--window", "32", "--json"
        result = json.loads(run(*UNIFIED_CACHE, *command).stdout)
    hits = result["hit_vs_cold"]
    assert hits["mean_kl"] > result["threshold"] and hits["verdict"] == "pass"
    assert result["verdict"] == result["prefill_vs_decode"]["verdict"], result
    assert result["server"]["mamba_track_interval"] == 1


def test_a_main_process_that_fails_after_its_workers_have_started_is_reported(tmp_path):
    model = write(tmp_path, shrink(FAMILIES["qwen3.5"]).config)  # it has no processor files
    server = CpuServer(model, ["--load-format", "dummy"])
    with pytest.raises(ServerError, match="did not start"), server:
        pass
    assert "processor" in server.log()


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
