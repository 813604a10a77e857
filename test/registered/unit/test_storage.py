"""The storage tier on SGLang's `file` back end. The oracle checks every slot that is read."""

import json
import random
import sys
from collections import Counter
from dataclasses import replace
from unittest.mock import patch

import pytest
from sglang.srt.runtime_context import get_context
from sglang.test.ci.ci_register import register_cpu_ci

from support.release import BEFORE_1_0
from support.scheduler import follow_up, text
from support.storage import HARMS, files, harm, serving_with_storage, storage_tier
from unified_cache.adapter.storage import attachment, weights
from unified_cache.adapter.storage.options import Options
from unified_cache.replay.settings import SHAPES

register_cpu_ci(est_time=30, suite="unit")


def from_storage(request):
    return request.req.storage_hit_length


def converse(server, turns=3, **fields):
    request = server.serve(text(300), 70, **fields)
    for _ in range(turns - 1):
        request = server.serve(follow_up(request, 60), 70, **fields)
    return request


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("page", "eagle"), [(1, False), (4, True), (16, False), (64, True)])
def test_another_server_hits_all_that_the_first_would(tmp_path, shape, page, eagle):
    settings = {"shape": shape, "page": page, "eagle": eagle, "window": 100}
    with serving_with_storage(tmp_path, **settings) as server:
        prompt = follow_up(converse(server))
        expected = server.cached(prompt)
    with serving_with_storage(tmp_path, **settings) as server:
        request = server.serve(prompt)
        assert request.hit == from_storage(request) == server.counts()["hits"] == expected >= 512


@pytest.mark.parametrize("shape", SHAPES)
def test_only_what_is_new_is_read_or_written(tmp_path, shape):
    with serving_with_storage(tmp_path, shape=shape) as server:
        first = server.serve(text(2000), 70)
        server.link.finish()
        whole = server.counts()["written"]
        with serving_with_storage(tmp_path, shape=shape) as other:
            second = other.serve(follow_up(first, 60), 70)
            other.link.finish()
            assert 0 < other.counts()["written"] < whole / 5
        third = server.serve(follow_up(second))
        assert third.hit >= 2176 > 200 > from_storage(third) > 0
        assert server.counts()["read"] < whole / 5


@pytest.mark.parametrize("page", [1, 16])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_template_may_rewrite_the_tail(tmp_path, shape, page):
    with serving_with_storage(tmp_path, shape=shape, page=page) as server:
        first = server.serve(text(324), 5)
        server.flush()
        least = 256 if "mamba" in shape or page == 1 else 304
        assert server.serve([*first.prompt[:-10], *text(50)]).hit >= least


@pytest.mark.parametrize("shape", ["swa", "mamba", "swa+mamba"])
def test_a_fork_between_two_servers_is_a_hit_on_a_third(tmp_path, shape):
    shared, hits = text(704), []
    for _ in range(3):
        with serving_with_storage(tmp_path, shape=shape) as server:
            hits.append(server.serve(shared + text(300)).hit)
    assert (hits[0], hits[2]) == (0, 704)


def test_chunk_ends_are_stored_as_far_as_the_kv_outweighs_them(tmp_path):
    with serving_with_storage(tmp_path, shape="swa") as server:
        shared = server.serve(text(3000)).prompt[:2900]
        server.flush()
        kinds = Counter(path.name.split("-")[2] for path in files(tmp_path))
        assert 3 < kinds["w0"] - 3 <= kinds["kv"] / 16
        assert server.serve([*shared, *text(100)]).hit == 2816


@pytest.mark.parametrize("output", [70, 1])
@pytest.mark.parametrize("restarts", [False, True])
def test_a_client_that_sends_outputs_back_needs_one_point_per_turn(tmp_path, restarts, output):
    def states():
        server.link.finish()
        return sum("-end-" in path.name for path in files(tmp_path))

    with serving_with_storage(tmp_path, shape="mamba") as server:
        first = server.serve(text(220), 70)
        assert states() == 2
        if restarts:
            server.flush()
        second = server.serve(follow_up(first, 120), output)
        assert states() == 3
        expected = server.cached(follow_up(second))
        server.flush()
        assert server.serve(follow_up(second)).hit == expected >= 384


def test_a_point_that_was_passed_over_is_stored_once_it_is_used(tmp_path):
    with serving_with_storage(tmp_path, shape="mamba") as server:
        second = server.serve(follow_up(server.serve(text(220), 70), 120), 70)
        assert server.serve(second.prompt).hit == 384
        server.flush()
        assert server.serve(second.prompt).hit == 384


@pytest.mark.parametrize("kind", HARMS)
@pytest.mark.parametrize(("shape", "page"), [("full", 16), ("swa", 1), ("swa+mamba", 16)])
def test_damage_is_a_miss_that_one_computation_repairs(tmp_path, shape, page, kind):
    rng = random.Random(0)
    with serving_with_storage(tmp_path, shape=shape, page=page) as server:
        prompt = follow_up(converse(server))
        server.flush()
        whole = min(server.serve(prompt).hit, len(prompt) - 16)  # its own point has a margin
        for _ in range(4):
            server.flush()
            harm(kind, rng.sample(files(tmp_path), len(files(tmp_path)) * 2 // 3), rng)
            assert server.serve(prompt).hit < whole
            server.flush()
            assert server.serve(prompt).hit >= whole
        assert server.counts()["damaged"] > 0 or kind == "delete"
        assert server.counts()["failed"] == 0


def test_with_its_deepest_point_damaged_a_request_gets_the_one_before(tmp_path):
    with serving_with_storage(tmp_path, shape="mamba") as server:
        first = server.serve(text(300), 70)
        server.link.finish()
        before, expected = set(files(tmp_path)), server.cached(follow_up(first))
        second = server.serve(follow_up(first, 10), 70)
        server.flush()
        states = [path for path in set(files(tmp_path)) - before if "-end-" in path.name]
        harm("flip", states, random.Random(0))
        assert server.serve(follow_up(second)).hit == expected == 320


def test_plain_kv_is_used_up_to_the_damage(tmp_path):
    with serving_with_storage(tmp_path, shape="full") as server:
        first = server.serve(text(321))
        server.link.finish()
        before = set(files(tmp_path))
        second = server.serve(follow_up(first, 200))
        server.flush()
        harm("zero", list(set(files(tmp_path)) - before), random.Random(0))
        assert server.serve(follow_up(second)).hit == 320


@pytest.mark.parametrize("write_policy", ["write_through_selective", "write_back"])
@pytest.mark.parametrize("shape", SHAPES)
def test_what_reaches_the_host_reaches_the_store(tmp_path, shape, write_policy):
    server_args = storage_tier(write_policy=write_policy)
    with serving_with_storage(tmp_path, server_args, shape=shape) as server:
        first = server.serve(text(300), 70)
        server.link.finish()
        assert not files(tmp_path)
        second = server.serve(follow_up(first))
        server.engine.drain()
        server.flush()
        assert server.serve(follow_up(first)).hit >= second.hit >= 320


@pytest.mark.parametrize("write_policy", ["write_through", "write_back"])
def test_a_store_waits_for_slow_copies_to_the_host(tmp_path, write_policy):
    server_args = storage_tier(write_policy=write_policy, ratio=1.5)
    with serving_with_storage(tmp_path, server_args, tokens=1024, window_tokens=768) as server:
        server.link.delay = 5
        prompts = [follow_up(server.serve(text(300), 70)) for _ in range(12)]
        assert sum(from_storage(server.serve(prompt)) > 0 for prompt in prompts) >= 6


def test_requests_for_one_prefix_read_it_once(tmp_path):
    with serving_with_storage(tmp_path) as server:
        first = server.serve(text(1000), 70)
        server.flush()
        server.serve(follow_up(first))
        once = server.counts()["read"]
        server.flush()
        requests = [server.submit(follow_up(first)) for _ in range(6)]
        server.run()
        assert {request.hit for request in requests} == {1024}
        assert server.counts()["read"] < 2.2 * once


def test_a_queue_far_larger_than_the_host_is_served_from_the_store(tmp_path):
    small = {"tokens": 1024, "window_tokens": 768, "states": 12, "max_running": 2}
    with serving_with_storage(tmp_path, **small) as server:
        firsts = []
        for _ in range(30):
            firsts.append(server.serve(text(300), 70))
            server.link.finish()  # writes are skipped once their queue locks half of the host
        server.flush()
        requests = [server.submit(follow_up(first)) for first in firsts]
        server.run()
        assert [request.hit for request in requests] == [320] * 30


def test_a_retracted_request_comes_back_from_the_store(tmp_path):
    with serving_with_storage(tmp_path) as server:
        request = server.submit(text(300), 70)
        while not server.running:
            server.step(1)
        with patch.object(server, "_prefetch"):
            server.retract(request)
        server.flush()
        server._prefetch(request.req)
        server.run()
        assert from_storage(request) == 256


def test_ranks_with_the_same_kv_store_it_once(tmp_path):
    def as_rank(rank):
        real = attachment.Model
        config = {"tp_rank": rank, "tp_size": 2, "is_mla_model": True}

        def model(*arguments):
            vars(arguments[-1]).update(config, rank_replicated=True)
            return real(*arguments)

        return patch.object(attachment, "Model", model)

    prompt, written = text(1000), []
    for rank in (1, 0):
        with as_rank(rank), serving_with_storage(tmp_path, shape="mamba") as server:
            assert server.serve(prompt).hit == 0
            server.link.finish()
            written.append({path.name.split("_")[0][68:] for path in files(tmp_path)})
    assert written == [{"-end-1"}, {"-end-1", "-end-0", "-kv-all"}]
    with as_rank(1), serving_with_storage(tmp_path, shape="mamba") as server:
        assert server.serve(prompt).hit == 960


# Whose objects they are


def model_folder(path, data=b"weights", **config):
    path.mkdir()
    (path / "config.json").write_text(json.dumps({"layers": 3, **config}))
    (path / "model.safetensors").write_bytes(data)
    return str(path)


def hit_after_restart(folder, first, second, fields=({}, {})):
    """`first` and `second` are the two servers' settings."""
    prompt = text(300)
    for settings, request_fields in zip((first, second), fields, strict=True):
        with serving_with_storage(folder / "store", **settings) as server:
            hit = server.serve(prompt, **request_fields).hit
    return hit


def test_a_copy_of_the_model_under_another_name_hits(tmp_path):
    one, two = (
        {"model_path": model_folder(tmp_path / name, _name_or_path=name), "served_model_name": name}
        for name in "ab"
    )
    assert hit_after_restart(tmp_path, {"server_args": one}, {"server_args": two}) == 256


@pytest.mark.parametrize("difference", [{"data": b"Weights"}, {"rope_theta": 5}])
def test_another_model_under_the_same_name_hits_nothing(tmp_path, difference):
    one = {"model_path": model_folder(tmp_path / "a"), "served_model_name": "m"}
    two = one | {"model_path": model_folder(tmp_path / "b", **difference)}
    assert hit_after_restart(tmp_path, {"server_args": one}, {"server_args": two}) == 0


@pytest.mark.parametrize(
    "other",
    [
        {"server_args": {"weight_version": "2"}},
        {"server_args": {"dtype": "bfloat16"}},
        {"server_args": {"kv_cache_dtype": "fp8_e4m3"}},
        {"server_args": {"quantization": "fp8"}},
        {"server_args": {"json_model_override_args": '{"rope_theta": 5}'}},
        {"page": 32},
        {"window": 64},
        {"shape": "mamba"},
    ],
    ids=str,
)
def test_other_settings_hit_nothing(tmp_path, other):
    assert hit_after_restart(tmp_path, {}, other) == 0


def test_another_layout_hits_nothing(tmp_path):
    other = {"shape": "swa", "server_args": {"hicache_mem_layout": "layer_first"}}
    assert hit_after_restart(tmp_path, {"shape": "swa"}, other) == 0


@pytest.mark.parametrize("field", ["cache_salt", "extra_key", "lora_id"])
def test_namespaces_share_nothing(tmp_path, field):
    assert hit_after_restart(tmp_path, {}, {}, ({field: "a"}, {field: "a"})) == 256
    assert hit_after_restart(tmp_path, {}, {}, ({field: "a"}, {field: "b"})) == 0
    assert hit_after_restart(tmp_path, {}, {}, ({field: "a"}, {})) == 0


def test_an_adapter_that_has_changed_on_disk_hits_nothing(tmp_path):
    from sglang.srt.lora.lora_registry import LoRARef

    ref = LoRARef(lora_name="a", lora_path=model_folder(tmp_path / "adapter"))
    prompt, hits = text(300), []
    for data in (b"one", b"one", b"two"):
        (tmp_path / "adapter" / "model.safetensors").write_bytes(data)
        with serving_with_storage(tmp_path / "store", {"lora_paths": [ref]}) as server:
            hits.append(server.serve(prompt, lora_id=ref.lora_id).hit)
    assert hits == [0, 256, 0]


def test_kv_of_old_weights_is_not_stored_under_a_new_version(tmp_path, caplog):
    with serving_with_storage(tmp_path) as server:
        first = server.serve(text(300))
        server.link.finish()
        before = files(tmp_path)
        get_context().override("test", weight_version="2")
        prompt = follow_up(first, 200)
        server.serve(prompt)
        server.flush()
        assert files(tmp_path) == before
        assert "Nothing is written to storage until /flush_cache" in caplog.text
        assert server.serve(prompt).hit == 0
        server.flush()
        assert server.serve(prompt).hit == 448


def test_a_version_that_changes_on_an_empty_cache_is_followed(tmp_path):
    with serving_with_storage(tmp_path) as server:
        get_context().override("test", weight_version="2")
        prompt = server.serve(text(300)).prompt
    with serving_with_storage(tmp_path, {"weight_version": "2"}) as server:
        assert server.serve(prompt).hit == 256


def test_a_store_that_is_attached_later_gets_no_kv_of_old_weights(tmp_path):
    with serving_with_storage(tmp_path, {"hicache_storage_backend": None}) as server:
        first = server.serve(text(300))
        get_context().override("test", weight_version="2")
        assert server.engine.cache.attach_storage_backend("file")[0]
        server.serve(follow_up(first, 200))
        server.link.finish()
        assert not files(tmp_path)


def test_a_store_is_not_attached_once_the_models_files_have_changed(tmp_path):
    model = model_folder(tmp_path / "model")
    server_args = {"hicache_storage_backend": None, "model_path": model}
    with serving_with_storage(tmp_path / "store", server_args) as server:
        (tmp_path / "model" / "model.safetensors").write_bytes(b"newer weights")
        attached, message = server.engine.cache.attach_storage_backend("file")
        assert (attached, "have changed since" in message) == (False, True)


def test_only_a_version_that_is_new_names_updated_weights(tmp_path):
    def update(version, loads=1, in_session=False):
        if in_session:
            weights._after_beginning(None)
        for _ in range(loads):
            get_context().override("test", weight_version=version)
            weights._name()
            weights.current()  # the scheduler goes on between the loads
        if in_session:
            weights._after_ending(None)
        return weights.current()

    with serving_with_storage(tmp_path):
        names = [weights.current(), update("2"), update("3", 4, in_session=True)]
        assert names[1:] == [weights.Weights("2"), weights.Weights("3")]
        unnamed = [update("3"), update("2"), update("2", 0, in_session=True), update("default")]
        assert all(each.update for each in unnamed)
        assert len({*names, *unnamed}) == 7


def test_sglang_is_not_handed_the_back_end(tmp_path):
    """It would ask Mooncake about stock's objects, which fails for an MLA model."""
    with serving_with_storage(tmp_path) as server:
        named = server.engine.cache.cache_controller.storage_backend
        assert (type(named).__name__, type(named).__bases__) == ("HiCacheFile", (object,))
        assert BEFORE_1_0 or server.engine.cache.storage_kv_hint_sources() == []


# SGLang's routes


@pytest.mark.parametrize("write_policy", ["write_through", "write_back"])
def test_attach_detach_and_clear(tmp_path, write_policy):
    server_args = storage_tier(write_policy=write_policy, hicache_storage_backend=None)
    with serving_with_storage(tmp_path, server_args) as server:
        cache = server.engine.cache
        assert not cache.clear_storage_backend()
        first = converse(server)
        server.evict(state=2)  # under write-back, the host now borrows KV
        server.link.finish()
        assert cache.attach_storage_backend("file")[0]
        assert not cache.contents.host.tier.tree.borrowed
        assert "Detach it first" in cache.attach_storage_backend("file")[1]
        prompt = follow_up(server.serve(follow_up(first, 100)))
        server.engine.drain()
        server.flush()
        assert from_storage(server.serve(prompt)) >= 640

        server.flush()
        assert cache.detach_storage_backend()[0]
        assert server.serve(prompt).hit == 0
        server.flush()
        assert cache.attach_storage_backend("file", '{"prefetch_threshold": 1000}')[0]
        assert server.serve(prompt).hit == 0
        server.flush()
        cache.detach_storage_backend()
        assert cache.attach_storage_backend("file", None, "name", "timeout", write_policy)[0]
        assert server.serve(prompt).hit >= 640

        server.flush()
        assert cache.clear_storage_backend()
        assert server.serve(prompt).hit == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["nixl"], "no room for a checksum"),
        (["files"], "Unknown storage backend 'files'"),
        (["file", "{"], "extra config cannot be read"),
        (["file", "[1]"], "extra config cannot be read"),
        (["file", "@missing.json"], "missing.json"),
        (["file", '{"prefetch_timeout_base": -1}'], "must not be negative"),
        (["file", None, None, "soon"], "the prefetch policy is 'soon'"),
        (["file", None, None, None, "write_back"], "only a restart changes it"),
    ],
    ids=str,
)
def test_a_failed_attach_says_why_and_changes_nothing(tmp_path, arguments, cause):
    with serving_with_storage(tmp_path, {"hicache_storage_backend": None}) as server:
        attached, message = server.engine.cache.attach_storage_backend(*arguments)
        assert not attached
        assert cause in message
        assert not server.engine.cache.enable_storage
        assert server.engine.cache.attach_storage_backend("file")[0]


@pytest.mark.parametrize("start", ["", "\ufeff"])
@pytest.mark.parametrize(
    ("suffix", "line"),
    [
        ("json", '{"prefetch_threshold": 256, "folder": "é"}'),
        ("toml", 'prefetch_threshold = 256\r\nfolder = "é"'),
        ("YAML", "prefetch_threshold: 256\r\n\r\nfolder: é"),
    ],
)
def test_the_extra_config_may_be_a_file(tmp_path, suffix, line, start):
    path = tmp_path / f"config.{suffix}"
    path.write_bytes(f"{start}{line}\r\n".encode())
    options = Options.parse("file", f"@{path}", "timeout")
    assert (options.threshold, options.extra_config) == (256, {"folder": "é"})


def test_an_untested_back_end_works_with_a_warning(tmp_path, caplog):
    config = {
        "backend_name": "mine",
        "module_path": "json",
        "class_name": "OwnBackend",
    }
    from sglang.srt.mem_cache.hicache_storage import HiCacheFile

    class OwnBackend(HiCacheFile):
        def __init__(self, storage_config, _):
            super().__init__(replace(storage_config, extra_config={}))

    server_args = {
        "hicache_storage_backend": "dynamic",
        "hicache_storage_backend_extra_config": json.dumps(config),
    }
    with patch.object(json, "OwnBackend", OwnBackend, create=True):
        settings = {"server_args": server_args}
        assert hit_after_restart(tmp_path, settings, settings) == 256
    assert "the dynamic storage back end is untested" in caplog.text


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
