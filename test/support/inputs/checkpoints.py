"""Model folders for tests. Nothing loads them."""

import json
import random


def safetensors(sizes, seed=0):
    """A file's bytes, with a tensor of each name and size. No library's version changes them."""
    header, end = {}, 0
    for name, size in sizes.items():
        header[name] = {"dtype": "U8", "shape": [size], "data_offsets": [end, end := end + size]}
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + random.Random(seed).randbytes(end)


def model_folder(path, data=b"weights", **config):
    path.mkdir(exist_ok=True)
    (path / "config.json").write_text(json.dumps({"layers": 3, **config}))
    (path / "model.safetensors").write_bytes(data)
    return str(path)


def whole_launch(folder):
    """The `server_args` of a launch with every kind of file, and its adapter's id."""
    from sglang.srt.lora.lora_registry import LoRARef

    sizes = {"attention.q": 3000, "mlp.experts.0.up": 17 << 20, "norm": 5000}
    adapter = LoRARef(
        lora_id="a" * 32, lora_name="a", lora_path=model_folder(folder / "adapter", b"adapter")
    )
    (folder / "scales.json").write_text('{"kv_cache": 1}')
    server_args = {
        "model_path": model_folder(folder / "model", safetensors(sizes)),
        "speculative_draft_model_path": model_folder(folder / "draft", b"draft"),
        "quantization_param_path": str(folder / "scales.json"),
        "lora_paths": [adapter],
        "weight_version": "7",
        "model_impl": "sglang",
        "hicache_storage_backend_extra_config": '{"extra_backend_tag": "team"}',
    }
    return server_args, adapter.lora_id
