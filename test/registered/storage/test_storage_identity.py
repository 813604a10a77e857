"""Stored KV is served only to the weights and the layout that made it."""

import fcntl
import json
import logging
import os
import shutil
import sys
import threading
from hashlib import sha256
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from huggingface_hub import constants as hub
from huggingface_hub._tree_cache import TreeCacheEntry, write_tree_cache
from sglang.srt.runtime_context import get_context
from sglang.test.ci.ci_register import register_cpu_ci

from support.capabilities import HAS_FP4_INDEXER_FLAGS
from support.in_process.scheduler import follow_up, text
from support.in_process.storage import files, identity, serving_with_storage
from support.inputs.checkpoints import model_folder, safetensors
from unified_cache.engine import hooks
from unified_cache.settings import StartupError
from unified_cache.storage import options
from unified_cache.storage.identity import digests, model_files, weights
from unified_cache.storage.identity.digests import Digests
from unified_cache.storage.identity.fingerprint import NAME_VARIABLE
from unified_cache.storage.identity.model_files import Source

register_cpu_ci(est_time=20, suite="unit")

PROMPT = text(300)
UNKNOWN = "shares nothing in storage with others"


@pytest.fixture(autouse=True)
def notes(tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_CACHE_DIR", str(tmp_path / "sglang"))


@pytest.fixture
def hit(tmp_path):
    """What `PROMPT` hits on a new server, with the same store each time."""

    def hit(server_args=None, name="", then=None, fields=None, **settings):
        settings["environment"] = {NAME_VARIABLE: name} | settings.get("environment", {})
        with serving_with_storage(tmp_path / "store", server_args, **settings) as server:
            if then is not None:
                then(server)
            return server.serve(PROMPT, **fields or {}).hit

    return hit


@pytest.fixture
def reads(monkeypatch):
    """The names of the weight files that are hashed. Files count as written long ago."""
    names, real = [], Path.open

    def watched(path, mode="r", *args, **kwargs):
        names.extend([path.name] * (path.suffix == ".safetensors" and "r" in mode))
        return real(path, mode, *args, **kwargs)

    monkeypatch.setattr(Path, "open", watched)
    monkeypatch.setattr(digests, "_SETTLED_NS", -1e18)
    return names


def digests_of(path, **source):
    found = Source(str(path), **source).files()
    work = Digests(found.values())
    while not work.is_done:
        threading.Event().wait(0.001)
    return {name: work.found.get(file) for name, file in found.items()}


# Files


def test_any_one_byte_of_a_weight_file_changes_its_digest(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "_PIECE_BYTES", 64)
    data = safetensors({"mlp.experts.0.up": 100, "mlp.experts.1.up": 100})
    seen = {digests_of(model_folder(tmp_path / "m", data))["model.safetensors"]}
    assert seen == {sha256(data).hexdigest()}
    for at in range(len(data)):  # in place, and faster than the file system's clock
        changed = data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]
        seen.add(digests_of(model_folder(tmp_path / "m", changed))["model.safetensors"])
    assert len(seen) == len(data) + 1


def test_a_fine_tune_of_one_expert_hits_nothing_and_a_copy_does(tmp_path, hit):
    data = safetensors({f"mlp.experts.{n}.up": 3 << 20 for n in range(6)})
    tuned = data[:100_000] + b"tuned" + data[100_005:]
    hits = [
        hit({"model_path": model_folder(tmp_path / name, each, _name_or_path=name)})
        for name, each in (("base", data), ("copy", data), ("tuned", tuned))
    ]
    assert hits == [0, 256, 0]


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("config.json", True),
        ("hf_quant_config.json", True),
        ("modeling_mine.py", True),
        ("model.safetensors.index.json", True),
        ("params.json", True),
        ("mtp/model.safetensors", True),
        ("README.md", False),
        ("tokenizer.json", False),
        ("pytorch_model.bin", False),
        ("extra.pt", True),
        ("generation_config.json", False),
        ("checkpoint-500/model.safetensors", False),
        (".cache/huggingface/state.json", False),
    ],
)
def test_each_file_that_a_loader_may_read_counts(tmp_path, hit, name, counts):
    server_args, path = {"model_path": model_folder(tmp_path / "m")}, tmp_path / "m" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    hits = []
    for content in '{"a": 1}', '{"a": 2}':
        path.write_text(content)
        hits.append(hit(server_args))
    assert hits == [0, 0 if counts else 256]


@pytest.mark.parametrize(
    "flag",
    [
        "speculative_draft_model_path",
        "kt_weight_path",
        "modelopt_checkpoint_restore_path",
        "decrypted_config_file",
        "quantization_param_path",
    ],
)
def test_other_paths_count_by_their_bytes(tmp_path, hit, flag):
    hits = []
    for name, data in ("a", b"one"), ("b", b"one"), ("b", b"two"):
        path = model_folder(tmp_path / name, data)
        path += "" if flag.endswith(("model_path", "weight_path")) else "/model.safetensors"
        hits.append(hit({"model_path": model_folder(tmp_path / "m"), flag: path}))
    assert hits == [0, 256, 0]


def test_an_adapter_that_has_changed_on_disk_hits_nothing(tmp_path, hit):
    from sglang.srt.lora.lora_registry import LoRARef

    ref, hits = LoRARef(lora_name="a", lora_path=str(tmp_path / "adapter")), []
    for data in b"one", b"one", b"two":
        model_folder(tmp_path / "adapter", data)
        hits.append(hit({"lora_paths": [ref]}, fields={"lora_id": ref.lora_id}))
    assert hits == [0, 256, 0]


def test_a_config_may_be_saved_in_any_way(tmp_path):
    def digest(data):
        (tmp_path / "config.json").write_bytes(data)
        return digests_of(tmp_path)["config.json"]

    plain = digest(b'{"a": 1, "b": 2}')
    assert digest(b'\xef\xbb\xbf{\r\n"b": 2,\r\n"a": 1}\r\n') == plain != digest(b'{"a": 1}')


# The work of hashing


def test_a_restart_reads_no_weights_unless_they_have_been_written_to(tmp_path, hit, reads):
    server_args, path = (
        {"model_path": model_folder(tmp_path / "m")},
        tmp_path / "m/model.safetensors",
    )
    assert (hit(server_args), reads) == (0, ["model.safetensors"])
    assert (hit(server_args), reads) == (256, ["model.safetensors"])
    before = path.stat()
    path.write_bytes(b"Weights")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # as `cp -p` does
    assert (hit(server_args), len(reads)) == (0, 2)


def test_a_hubs_blob_is_not_read_unless_it_has_been_written_to(tmp_path, hit, reads, monkeypatch):
    monkeypatch.setattr(hub, "HF_HUB_CACHE", str(tmp_path / "hub"))
    repo, commit = tmp_path / "hub" / "models--org--name", "c" * 40
    snapshot, blob = repo / "snapshots" / commit, repo / "blobs" / sha256(b"weights").hexdigest()
    for folder in snapshot, blob.parent, repo / "refs":
        folder.mkdir(parents=True)
    (repo / "refs" / "main").write_text(commit)
    model_folder(snapshot)
    (snapshot / "model.safetensors").rename(blob)
    (snapshot / "model.safetensors").symlink_to(f"../../blobs/{blob.name}")
    # As after SGLang's own download: the hub knows of a file that is not there.
    write_tree_cache(str(repo), commit, {"README.md": TreeCacheEntry(size=1, blob_id="0")})
    assert (hit({"model_path": "org/name"}), reads) == (0, [])
    assert hit({"model_path": model_folder(tmp_path / "copy")}) == 256
    (snapshot / "model.safetensors").write_bytes(b"saved over the download")
    assert hit({"model_path": "org/name"}) == 0


def test_requests_are_served_while_the_weights_are_hashed(tmp_path, hit, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    server_args, may_end, real = (
        {"model_path": model_folder(tmp_path / "m")},
        threading.Event(),
        Digests._hash,
    )
    assert hit(server_args) == 0
    before = files(tmp_path / "store")
    caplog.clear()
    monkeypatch.setattr(digests, "_QUICK_BYTES", 0)
    monkeypatch.setattr(Digests, "_hash", lambda *args: may_end.wait() and real(*args))
    with serving_with_storage(tmp_path / "store", server_args) as server:
        assert server.serve(PROMPT).hit == server.serve(other := text(300)).hit == 0
        server.flush()
        assert files(tmp_path / "store") == before
        may_end.set()
        identity(server, caplog)
        assert (server.serve(PROMPT).hit, server.serve(other).hit) == (256, 0)


def test_a_rank_leaves_a_file_to_the_rank_that_is_hashing_it(tmp_path, reads, monkeypatch):
    monkeypatch.setattr(digests, "_QUICK_BYTES", 0)
    monkeypatch.setattr(digests, "_THREADS", 1)
    for name in "ab":
        (tmp_path / f"{name}.safetensors").write_text(name)
    first, second = sorted(Source(str(tmp_path)).files().values())
    other_rank = Digests([])
    with open(other_rank._open_note(first), "w") as note:
        fcntl.flock(note, fcntl.LOCK_EX)
        work = Digests([first, second])
        while second not in work.found:
            threading.Event().wait(0.001)
        note.write("f" * 64)
    while not work.is_done:
        threading.Event().wait(0.001)
    assert (work.found[first], reads) == ("f" * 64, ["b.safetensors"])


def test_digests_that_cannot_be_kept_are_still_found(tmp_path, hit, caplog):
    (tmp_path / "sglang").write_text("not a folder")
    server_args = {"model_path": model_folder(tmp_path / "m")}
    assert [hit(server_args), hit(server_args)] == [0, 256]
    assert "Set SGLANG_CACHE_DIR" in caplog.text


# Settings


@pytest.mark.parametrize(
    "other",
    [
        {"server_args": {"weight_version": "2"}},
        {"server_args": {"dtype": "bfloat16"}},
        {"server_args": {"kv_cache_dtype": "fp8_e4m3"}},
        {"server_args": {"quantization": "fp8"}},
        {"server_args": {"modelopt_quant": "fp8"}},
        {"server_args": {"model_config_parser": "mistral"}},
        {"server_args": {"enable_decoder_swa_bounded_replay": True}},
        {"server_args": {"kt_num_gpu_experts": 4}},
        {"server_args": {"json_model_override_args": '{"rope_theta": 5}'}},
        {"environment": {"SGLANG_AITER_KV_CACHE_LAYOUT": "vectorized_5d"}},
        {"environment": {"SGLANG_DSV4_KV_LAYOUT": "v41"}},
        {"page": 32},
        {"window": 64},
        {"shape": "mamba"},
    ],
    ids=str,
)
def test_other_settings_hit_nothing(hit, other):
    assert [hit(), hit(**other)] == [0, 0]


def test_settings_that_change_only_the_speed_of_loading_hit(tmp_path, hit):
    plain = {"model_path": model_folder(tmp_path / "m")}
    quick = {
        "load_format": "fastsafetensors",
        "model_loader_extra_config": '{"num_threads": 8}',
        "weight_loader_disable_mmap": True,
        "served_model_name": "other",
    }
    assert [hit(plain), hit(plain | quick), hit(plain | {"load_format": "pt"})] == [0, 256, 0]


def test_every_flag_that_is_listed_is_one_of_sglangs():
    """A flag that is misspelt, or that SGLang has renamed, would be left out of the identity."""
    indexer_flags = {"enable_fp4_indexer", "enable_dsa_fp4_indexer", "enable_flashindexer"}
    with get_context().override_server_args():
        known = get_context().resolved_server_args_dict()
    assert {*model_files._OTHER_KV, *model_files._PATHS} - known.keys() <= (
        set() if HAS_FP4_INDEXER_FLAGS else indexer_flags
    )


def test_another_layout_hits_nothing(hit):
    assert [hit(shape="swa"), hit({"hicache_mem_layout": "layer_first"}, shape="swa")] == [0, 0]


@pytest.mark.parametrize("pool", [0, 1])
def test_another_byte_order_of_any_pool_hits_nothing(hit, pool):
    """The tag is set after the back end has been built, so only our names can have it."""

    def tag(server):
        server.engine.cache.host_pool_group.entries[pool].host_pool.storage_format_tag = "hnd"

    assert [hit(shape="swa", then=then) for then in (None, tag, tag)] == [0, 0, 288]


def test_another_back_end_tag_hits_nothing(hit):
    configs = (json.dumps({"extra_backend_tag": tag}) for tag in (None, "a", "b", "a"))
    assert [hit({"hicache_storage_backend_extra_config": c}) for c in configs] == [0, 0, 0, 256]


@pytest.mark.parametrize("field", ["cache_salt", "extra_key", "lora_id"])
def test_namespaces_share_nothing(hit, field):
    each = {field: "a"}, {field: "a"}, {field: "b"}, {}
    assert [hit(fields=fields) for fields in each] == [0, 256, 0, 0]


# Weights that files do not identify


@pytest.mark.parametrize(
    ("server_args", "cause"),
    [
        ({"model_path": "s3://bucket/model"}, "has no weight files on this machine"),
        ({"load_format": "remote_instance"}, "--load-format remote_instance"),
        ({"weight_cache_mode": "client"}, "--weight-cache-mode"),
        ({"model_loader_extra_config": '{"pattern": "x"}'}, "has pattern"),
        ({"load_format": "sharded_state", "nnodes": 2}, "only its own files"),
        ({"speculative_draft_model_path": "s3://bucket/draft"}, "s3://bucket/draft has no"),
        ({"trust_remote_code": True}, "code in another repository"),
    ],
    ids=str,
)
def test_they_are_shared_only_under_the_operators_name(tmp_path, hit, caplog, server_args, cause):
    model = model_folder(tmp_path / "m", auto_map={"AutoModel": "org/code--modeling.Model"})
    server_args = {"model_path": model} | server_args
    assert [hit(server_args), hit(server_args)] == [0, 0]
    assert UNKNOWN in caplog.text and cause in caplog.text and NAME_VARIABLE in caplog.text
    assert [hit(server_args, name) for name in "aab"] == [0, 256, 0]


def test_a_server_still_hits_its_own_objects(tmp_path):
    with serving_with_storage(tmp_path / "store", {"model_path": "s3://bucket/model"}) as server:
        server.serve(PROMPT)
        server.flush()
        assert server.serve(PROMPT).hit == 256


def test_a_name_does_not_join_weights_that_differ_on_disk(tmp_path, hit):
    paths = (model_folder(tmp_path / name, name.encode()) for name in "ab")
    assert [hit({"model_path": path}, "same") for path in paths] == [0, 0]


def test_nor_weights_in_different_places(tmp_path, hit):
    assert [hit({"model_path": f"s3://bucket/{name}"}, "same") for name in "aba"] == [0, 0, 256]

    def load(name):
        return lambda server: Updater(server).from_disk(
            model_folder(tmp_path / name, name.encode()), "2"
        )

    assert [hit({"model_path": "s3://bucket/a"}, "same", load(name)) for name in "aba"] == [
        0,
        0,
        256,
    ]


def test_files_that_are_replaced_after_loading_do_not_stand_for_the_model(tmp_path, hit, caplog):
    server_args = {"model_path": model_folder(tmp_path / "m", b"newer weights")}
    assert hit(server_args) == 0

    def replace_and_attach(server):
        model_folder(tmp_path / "m", b"newer weights")
        assert server.engine.cache.attach_storage_backend("file")[0]

    model_folder(tmp_path / "m")
    assert hit(server_args | {"hicache_storage_backend": None}, then=replace_and_attach) == 0
    assert "has changed since the server loaded it" in caplog.text


def test_nor_do_files_that_are_replaced_during_loading(tmp_path, hit, caplog):
    server_args = {"model_path": model_folder(tmp_path / "m")}
    with get_context().override_server_args(**server_args):
        model_files.note_files_before_loading()
    model_folder(tmp_path / "m", b"newer weights")
    assert [hit(server_args), hit(server_args)] == [0, 0]
    assert "changed while they were loaded" in caplog.text


# Updates


class Updater:
    """SGLang's own updater with our hooks on it, and no model under it."""

    def __init__(self, server):
        weights.hook_updates()
        self.succeeds = True
        loads = SimpleNamespace(
            **dict.fromkeys(("update_weights_from_disk", "update_weights_from_ipc"), self._load),
            **dict.fromkeys(
                ("begin_weight_update", "end_weight_update", "load_rejection"), nothing
            ),
        )
        runners = [("target", SimpleNamespace(weight_updater=loads, check_weights=nothing))]
        self._real = real = object.__new__(resolve_name(f"sglang.srt.{hooks.UPDATER}"))
        real.tp_worker = SimpleNamespace(weight_update_runners=lambda: runners)
        real.draft_worker = real.metrics_collector = real._session = real.tp_cpu_group = None
        real.flush_cache = lambda **_: server.flush()
        real.scheduler = SimpleNamespace(
            record_weight_version_change=set_version, wait_for_launched_forward=nothing
        )

    def _load(self, *_, **__):
        return self.succeeds, ""

    def call(self, method, **fields):
        usual = {"flush_cache": True, "torch_empty_cache": False, "recapture_cuda_graph": False}
        request = SimpleNamespace(**usual | {"weight_version": None, "selector": "all"} | fields)
        alone = {
            "control_request_barrier": nothing,
            "control_request_all_gather_object": lambda x: [x],
        }
        with (
            patch("torch.distributed.barrier"),
            patch.multiple(type(self._real).__module__, create=True, **alone),
        ):
            return getattr(self._real, method)(request)

    def from_disk(self, path, version=None):
        fields = {"model_path": path, "load_format": "auto", "weight_version": version}
        assert self.call("update_weights_from_disk", **fields).success == self.succeeds

    def from_ipc(self, version=None):
        assert self.call("update_weights_from_ipc", weight_version=version).success

    def in_session(self, version=None):
        assert self.call("begin_weight_update").success
        set_version(version)
        assert self.call("end_weight_update").success

    def unseen(self, version):
        set_version(version)


def nothing(*_, **__):
    pass


def set_version(new_version):
    if new_version is not None:
        get_context().override("test", weight_version=new_version)


def updates(method, *arguments):
    def then(server):
        updater = Updater(server)
        for argument in arguments:
            getattr(updater, method)(argument)
            server.link.poll()

    return then


@pytest.mark.parametrize("method", ["from_ipc", "in_session", "unseen"])
def test_a_restarted_training_run_reads_nothing_of_the_last(hit, caplog, method):
    assert [hit(), hit(then=updates(method, "1")), hit(then=updates(method, "1"))] == [0, 0, 0]
    assert UNKNOWN in caplog.text
    runs = ("a", ["1", "2"]), ("a", ["2"]), ("a", ["1"]), ("b", ["1"])
    assert [hit(name=name, then=updates(method, *steps)) for name, steps in runs] == [0, 256, 0, 0]


@pytest.mark.parametrize("method", ["from_ipc", "in_session"])
@pytest.mark.parametrize("versions", [["1", "1"], ["1", None], ["1", "2", "1"]], ids=str)
def test_under_a_name_only_a_new_version_is_shared(hit, caplog, method, versions):
    assert hit(name="run", then=updates(method, "1")) == 0
    assert hit(name="run", then=updates(method, *versions)) == 0
    assert "Give each update a weight_version that is new" in caplog.text


def test_an_update_from_disk_goes_by_its_bytes(tmp_path, hit):
    def checkpoint(name, seed, tensors="qk"):
        return model_folder(tmp_path / name, safetensors(dict.fromkeys(tensors, 8), seed))

    def after(*paths):
        return hit(then=updates("from_disk", *paths))

    one, copy, two = checkpoint("one", 1), checkpoint("copy", 1), checkpoint("two", 2)
    assert [hit(), after(one), after(copy), after(two)] == [0, 0, 256, 0]
    assert after(two, one) == 256
    part = checkpoint("part", 3, "q")  # the rest stays as it was
    assert [after(one, part), after(two, part), after(copy, part)] == [0, 0, 256]


def test_an_update_may_be_saved_over_the_launchs_files(tmp_path, hit):
    def save_and_update(server):
        server.link.poll()
        Updater(server).from_disk(model_folder(tmp_path / "m", b"newer weights"))

    hits = [
        hit({"model_path": model_folder(tmp_path / "m")}, then=save_and_update) for _ in range(2)
    ]
    assert hits == [0, 256]


def test_a_session_that_fails_to_end_leaves_the_store_to_this_server(hit, caplog):
    def fail(server):
        Updater(server).call("begin_weight_update")
        set_version("1")
        weights.end_update(lambda *_: SimpleNamespace(success=False), None, None)

    assert [hit(name="run", then=then) for then in (updates("in_session", "1"), fail)] == [0, 0]
    assert UNKNOWN in caplog.text


def test_a_checkpoint_that_a_later_one_replaces_may_be_deleted(tmp_path, hit):
    one, two = (model_folder(tmp_path / n, safetensors({"q": 8}, ord(n))) for n in "ab")

    def update_twice(server):
        (updater := Updater(server)).from_disk(one)
        shutil.rmtree(one)
        updater.from_disk(two)

    assert [hit(then=updates("from_disk", two)), hit(then=update_twice)] == [0, 256]


def test_weights_that_are_spoilt_share_nothing(tmp_path, hit):
    def fail(server):
        updater = Updater(server)
        updater.succeeds = False
        updater.from_disk(model_folder(tmp_path / "m"))

    def reset(server):
        fields = {"allow_quant_error": False, "skip_tensor_list": None, "names": None}
        Updater(server).call("check_weights", action="reset_tensors", **fields)

    def release(server):
        get_context().override("test", enable_memory_saver=True)
        weights.release_memory(nothing, None, SimpleNamespace(tags=None))

    assert [hit(then=then) for then in (None, fail, reset, release, None)] == [0, 0, 0, 0, 256]


def test_the_store_is_left_alone_during_a_session(tmp_path):
    with serving_with_storage(tmp_path) as server:
        server.serve(PROMPT)
        server.flush()
        before = files(tmp_path)
        Updater(server).call("begin_weight_update")
        for _ in range(2):
            assert server.serve(PROMPT).hit == 0
            server.flush()
        assert files(tmp_path) == before


@pytest.mark.parametrize(
    "hook", [t.rpartition(".")[2] for t in hooks.TABLE[weights.HOOKS].wrappers]
)
def test_a_store_is_refused_if_an_update_could_go_unseen(tmp_path, monkeypatch, hook):
    monkeypatch.setattr(options, "publish_role", lambda: "scheduler")
    with serving_with_storage(tmp_path, {"hicache_storage_backend": None}) as server:
        monkeypatch.delattr(resolve_name(f"sglang.srt.{hooks.UPDATER}"), hook)
        assert (
            f"has no sglang.srt.{hooks.UPDATER}.{hook}"
            in server.engine.cache.attach_storage_backend("file")[1]
        )
    with (
        pytest.raises(StartupError, match=f"has no sglang.srt.{hooks.UPDATER}.{hook}"),
        serving_with_storage(tmp_path),
    ):
        pass


def test_kv_of_old_weights_is_not_stored_under_a_new_version(tmp_path, caplog):
    with serving_with_storage(tmp_path) as server:
        first = server.serve(text(300))
        server.link.finish()
        before = files(tmp_path)
        set_version("2")
        prompt = follow_up(first, 200)
        server.serve(prompt)
        server.flush()
        assert files(tmp_path) == before
        assert "Nothing is written to storage until /flush_cache" in caplog.text
        assert server.serve(prompt).hit == 0
        server.flush()
        assert server.serve(prompt).hit == 448


def test_a_store_that_is_attached_later_gets_no_kv_of_old_weights(tmp_path):
    with serving_with_storage(tmp_path, {"hicache_storage_backend": None}) as server:
        first = server.serve(text(300))
        set_version("2")
        assert server.engine.cache.attach_storage_backend("file")[0]
        server.serve(follow_up(first, 200))
        server.link.finish()
        assert not files(tmp_path)


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
