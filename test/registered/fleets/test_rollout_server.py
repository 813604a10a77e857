"""Follows docs/rollout.md from top to bottom, as far as that needs no Docker or Kubernetes.

An environment beside this one's SGLang stands for the image, and a CPU server for the canary.
"""

import json
import os
import re
import shlex
import shutil
import sys

import httpx
import pytest
import yaml
from sglang.test.ci.ci_register import register_cpu_ci

from support.commands import ROOT, output_of
from support.in_process.hints import action, envelope
from support.inputs.configs import write
from support.inputs.families import FAMILIES
from support.installs import create_environment
from support.servers.chats import save_model, words
from unified_cache.cpu.server import CpuServer, ServerError
from unified_cache.names import CHECKPOINT

register_cpu_ci(est_time=300, suite="nightly")

BLOCKS = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / "rollout.md").read_text(), re.S)
UNTESTED = [block for block in BLOCKS if block.startswith("# Not tested")]
TRY, CANARY, UNINSTALL = (block for block in BLOCKS if block not in UNTESTED)
DOCKERFILE = (ROOT / "deploy" / "Dockerfile").read_text()
MANIFEST = yaml.safe_load((ROOT / "deploy" / "canary.yaml").read_text())
(CONTAINER,) = MANIFEST["spec"]["template"]["spec"]["containers"]
OUR_FLAG = "--radix-cache-backend=unified-cache"
# A CPU server has its own model and address, and needs only one rank.
FLAGS = [
    flag for flag in CONTAINER["args"] if not re.match("--(model-path|tp-size|host|port)=", flag)
]


class Image:
    """Has what the Dockerfile copies and runs."""

    def __init__(self, folder):
        self._folder = folder
        create_environment(folder / "environment")
        steps = DOCKERFILE.replace("/tmp/", f"{folder}/").replace("\\\n", "")
        allowed = (ROOT / ".dockerignore").read_text().split()
        for *sources, target in map(str.split, re.findall(r"^COPY (.*)", steps, re.M)):
            os.makedirs(target, exist_ok=True)
            for source in sources:
                assert f"!{source}" in allowed
                if (ROOT / source).is_dir():
                    shutil.copytree(ROOT / source, target, dirs_exist_ok=True)
                else:
                    shutil.copy(ROOT / source, target)
        (install,) = re.findall(r"^RUN (.*)", steps, re.M)
        assert "unified-cache, version" in self.run(install)

    def run(self, script):
        path = f"{self._folder}/environment/bin:{os.defpath}"
        env = os.environ | {"PATH": path, "no_proxy": "127.0.0.1", "PYTHONPATH": ""}
        return output_of("bash", "-e", "-o", "pipefail", "-c", script, cwd=self._folder, env=env)


def test_only_what_needs_docker_or_kubernetes_is_untested():
    for block in UNTESTED:
        for line in block.splitlines()[1:]:
            assert re.match(r"(docker|kubectl) |IMAGE=", line)
            assert all((ROOT / path).is_file() for path in re.findall(r"-f (\S+)", line))


def test_the_page_can_be_followed(tmp_path):
    image = Image(tmp_path)
    write(tmp_path / "gpt-oss-120b", FAMILIES["gpt-oss"])
    tried = image.run(TRY.replace("/models/", f"{tmp_path}/"))
    assert "This launch line works" in tried and "PASS, 24 of 24" in tried
    line = shlex.join(CONTAINER["command"] + CONTAINER["args"]).replace("/models/", f"{tmp_path}/")
    assert "This launch line works" in image.run(f"unified-cache check -- {line}")

    with CpuServer(save_model(tmp_path / "model"), FLAGS) as canary:
        for probe in "startupProbe", "readinessProbe", "livenessProbe":
            url = canary.url + CONTAINER[probe]["httpGet"]["path"]
            httpx.get(url, trust_env=False, timeout=60).raise_for_status()
        info, *_, verdict = image.run(
            CANARY.replace("http://127.0.0.1:30000", canary.url)
        ).splitlines()
    assert "'policy': 'adaptive'" in info and verdict.startswith("PASS")

    plugins = "from sglang.srt import plugins; print(list(plugins.load_plugins_by_group(%r)))"
    listing = shlex.join(["python3", "-c", plugins % "sglang.srt.plugins"])
    assert "unified_cache" in image.run(listing)
    image.run(UNINSTALL)
    assert "unified_cache" not in image.run(listing)
    assert not list((tmp_path / "environment").rglob("*unified?cache*"))


def test_after_a_rollback_clients_may_send_the_same_fields(tmp_path):
    block = {"type": "text", "text": words(200), "cache_control": {"type": "ephemeral"}}
    body = {
        "model": "default",
        "max_tokens": 4,
        "messages": [{"role": "user", "content": [block]}],
        "kv_hints": envelope(action(CHECKPOINT, positions=[64])),
    }
    flags = [flag for flag in FLAGS if flag != OUR_FLAG]
    with CpuServer(save_model(tmp_path), flags, env={"UNIFIED_CACHE_EXPLAIN": "1"}) as stock:
        for route, more in (
            ("v1/chat/completions", {}),
            ("v1/messages", {}),
            (
                "generate",
                {"text": words(200), "sampling_params": {"max_new_tokens": 4}},
            ),
        ):
            reply = httpx.post(
                f"{stock.url}/{route}", json=body | more, trust_env=False, timeout=60
            )
            assert "unified_cache" not in json.dumps(reply.raise_for_status().json())
    assert "unified-cache:" not in stock.log()


def test_sglang_stops_on_the_flag_without_the_plugin(tmp_path):
    server = CpuServer(save_model(tmp_path), [OUR_FLAG], env={"SGLANG_PLUGINS": "another"})
    with pytest.raises(ServerError, match="is not registered"), server:
        pass
    assert "Load weight end" in server.log()


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
