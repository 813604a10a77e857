"""What a release has stored must open in every later one. Never change or remove a fixture: a new
format gets new ones beside them.
"""

import base64
import json
import logging
import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.capabilities import by_release
from support.commands import FIXTURES
from support.in_process import storage
from support.inputs.checkpoints import model_folder, whole_launch
from unified_cache.storage.identity.migration import VARIABLE

register_cpu_ci(est_time=5, suite="unit")

PROMPT = list(range(100, 300))
CASES = {
    "hybrid": ({"shape": "swa+mamba", "page": 16}, 192),
    "small pages": ({"shape": "swa", "page": 1, "window": 100, "eagle": True}, 199),
    "plain": ({"shape": "full", "page": 64}, 192),
}


def fixture(release=""):
    sglang = by_release({"0.5.23": "0.5", "1.0.1": "1.0"})
    name = f"storage_v1{release and f'_from_{release}'}_sglang_{sglang}.json"
    return json.loads((FIXTURES / name).read_text())


@pytest.fixture
def serve(tmp_path, caplog):
    """Starts a server on these objects alone. Returns its identity, and the prompt's hit."""
    caplog.set_level(logging.INFO)

    def serve(objects, server_args, settings, prompt, vouched="", **fields):
        (store := tmp_path / "store").mkdir(exist_ok=True)
        for path in storage.files(store):
            path.unlink()
        for name, data in objects.items():
            (store / name).write_bytes(base64.b64decode(data))
        settings = settings | {"environment": {VARIABLE: vouched}}
        with storage.serving_with_storage(store, server_args, **settings) as server:
            return storage.identity(server, caplog), server.serve(prompt, [1], **fields).hit

    return serve


@pytest.mark.parametrize("case", CASES)
def test_release_0_1s_objects_hit_once_the_operator_vouches_for_them(tmp_path, serve, case):
    settings, whole = CASES[case]
    server_args = {"model_path": model_folder(tmp_path / "model")}
    launch = fixture()[case], server_args, settings, [*PROMPT, *range(40)]
    identity, hit = serve(*launch, cache_salt="salt")
    assert hit == 0
    assert serve(*launch, vouched=identity, cache_salt="salt") == (identity, whole)


def test_so_do_those_of_sampled_weights_and_not_for_a_fine_tune(tmp_path, serve):
    server_args, adapter = whole_launch(tmp_path)
    launch = fixture("0.1"), server_args, {"shape": "swa"}, PROMPT[:80]
    identity, _ = serve(*launch, lora_id=adapter)
    assert serve(*launch, vouched=f"another, {identity}", lora_id=adapter) == (identity, 64)
    with (tmp_path / "model" / "model.safetensors").open("r+b") as file:
        file.seek(100_000)  # in an expert, between the samples
        file.write(b"tuned")
    tuned, hit = serve(*launch, vouched=identity, lora_id=adapter)
    assert (hit, tuned == identity) == (0, False)
    # Release 0.1 took the two for one model.
    assert serve(*launch, vouched=tuned, lora_id=adapter) == (tuned, 64)


def test_release_0_2s_objects_hit(tmp_path, serve):
    server_args, adapter = whole_launch(tmp_path)
    assert (
        serve(fixture("0.2"), server_args, {"shape": "swa"}, PROMPT[:80], lora_id=adapter)[1] == 64
    )


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
