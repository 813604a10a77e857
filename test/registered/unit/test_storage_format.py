"""What a release has stored must open in every later one. Never change or remove a fixture: a new
format gets new ones beside them.
"""

import base64
import json
import sys
from pathlib import Path

import pytest
from safetensors.torch import save_file
from sglang.test.ci.ci_register import register_cpu_ci
from torch import zeros

from support import storage
from support.release import BEFORE_1_0
from unified_cache.adapter.storage.model_files import ModelFiles

register_cpu_ci(est_time=5, suite="unit")

FIXTURE = Path(storage.__file__).with_name(
    f"storage_v1_sglang_{'0.5' if BEFORE_1_0 else '1.0'}.json"
)
PROMPT = list(range(100, 300))
CASES = {
    "hybrid": ({"shape": "swa+mamba", "page": 16}, 192),
    "small pages": ({"shape": "swa", "page": 1, "window": 100, "eagle": True}, 199),
    "plain": ({"shape": "full", "page": 64}, 192),
}


def serve(folder, case, prompt):
    model = folder / "model"
    model.mkdir()
    (model / "config.json").write_text('{"layers": 3}')
    (model / "model.safetensors").write_bytes(b"weights")
    server_args = {"model_path": str(model)}
    with storage.serving_with_storage(folder / "store", server_args, **CASES[case][0]) as server:
        return server.serve(prompt, [1], cache_salt="salt").hit


@pytest.mark.parametrize("case", CASES)
def test_version_1_is_a_hit(tmp_path, case):
    (tmp_path / "store").mkdir()
    for name, data in json.loads(FIXTURE.read_text())[case].items():
        (tmp_path / "store" / name).write_bytes(base64.b64decode(data))
    assert serve(tmp_path, case, [*PROMPT, *range(40)]) == CASES[case][1]


def test_a_change_to_one_small_tensor_of_a_large_file_shows(tmp_path):
    def digest(value):
        tensors = {f"mlp.experts.{n}.weight": zeros(1 << 20) for n in range(8)}
        tensors |= {"a": zeros(9999), "attention.q": zeros(300) + value, "z": zeros(9999)}
        save_file(tensors, tmp_path / "model.safetensors")
        return ModelFiles(str(tmp_path)).digest()

    assert digest(0) == digest(0) != digest(1)


def test_a_config_may_be_saved_in_any_way(tmp_path):
    def digest(data):
        (tmp_path / "config.json").write_bytes(data)
        return ModelFiles(str(tmp_path)).digest()

    plain = digest(b'{"a": 1, "b": 2}')
    assert digest(b'\xef\xbb\xbf{\r\n"b": 2,\r\n"a": 1}\r\n') == plain != digest(b'{"a": 1}')


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
