"""The storage tier on SGLang's `file` back end. The oracle checks every slot that is read."""

import json
import os
import random
import sys
import threading
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from sglang.srt.runtime_context import get_context
from sglang.test.ci.ci_register import register_cpu_ci

from support.capabilities import ASKS_FOR_STORAGE_HINT_SOURCES
from support.in_process.scheduler import follow_up, text
from support.in_process.storage import (
    FOLDER_VARIABLE,
    HARMS,
    files,
    harm,
    serving_with_storage,
    storage_tier,
)
from unified_cache.replay.settings import SHAPES
from unified_cache.storage import client as backend
from unified_cache.storage import store
from unified_cache.storage.options import Options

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
@pytest.mark.parametrize(
    ("shape", "page", "batch"), [("full", 16, 5), ("swa", 1, 128), ("swa+mamba", 16, 1)]
)
def test_damage_is_a_miss_that_one_computation_repairs(
    tmp_path, monkeypatch, shape, page, batch, kind
):
    monkeypatch.setattr(backend.Backend, "most_at_once", batch)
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


@pytest.mark.parametrize("batch", [1, 128])
def test_plain_kv_is_used_up_to_the_damage(tmp_path, monkeypatch, batch):
    monkeypatch.setattr(backend.Backend, "most_at_once", batch)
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
        real = store.Fingerprints
        config = {"tp_rank": rank, "tp_size": 2, "is_mla_model": True}

        def model(*arguments):
            vars(arguments[-1]).update(config, rank_replicated=True)
            return real(*arguments)

        return patch.object(store, "Fingerprints", model)

    prompt, written = text(1000), []
    for rank in (1, 0):
        with as_rank(rank), serving_with_storage(tmp_path, shape="mamba") as server:
            assert server.serve(prompt).hit == 0
            server.link.finish()
            written.append({path.name.split("_")[0][68:] for path in files(tmp_path)})
    assert written == [{"-end-1"}, {"-end-1", "-end-0", "-kv-all"}]
    with as_rank(1), serving_with_storage(tmp_path, shape="mamba") as server:
        assert server.serve(prompt).hit == 960


def test_sglang_is_not_handed_the_back_end(tmp_path):
    """It would ask Mooncake about stock's objects, which fails for an MLA model."""
    with serving_with_storage(tmp_path) as server:
        named = server.engine.cache.cache_controller.storage_backend
        assert (type(named).__name__, type(named).__bases__) == ("HiCacheFile", (object,))
        if ASKS_FOR_STORAGE_HINT_SOURCES:
            assert server.engine.cache.storage_kv_hint_sources() == []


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
        (["file", '{"tp_lcm_size": 8}'], "has tp_lcm_size, but"),
        (["file", '{"hicache_storage_pass_prefix_keys": true}'], "pass_prefix_keys, but"),
        (["mooncake", '{"enable_group_semantics": true}'], "has enable_group_semantics, but"),
        (["dynamic", '{"interface_v1": 1}'], "has interface_v1, but"),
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
    with get_context().override_server_args():
        options = Options.parse("file", f"@{path}", "timeout")
    assert (options.threshold, options.extra_config) == (256, {"folder": "é"})


def test_a_clear_removes_only_our_files(tmp_path):
    theirs = [tmp_path / name for name in ("0123_stock_0_1.bin", "notes.txt", "uc1-notes.txt")]
    for path in theirs:
        path.write_text("not ours")
    config = {"hicache_storage_backend_extra_config": '{"enable_metadata_cache": true}'}
    with serving_with_storage(tmp_path, config) as server:
        prompt = server.serve(text(300)).prompt
        server.flush()
        assert len(files(tmp_path)) > len(theirs)
        server.engine.cache.clear_storage_backend()
        while server.engine.cache.attachment.store.is_clearing:
            server.link.wait_for_store()
        assert files(tmp_path) == theirs
        for hit in 0, 256:
            assert server.serve(prompt).hit == hit
            server.flush()


# The folder


@pytest.mark.parametrize("attached_later", [False, True])
def test_the_flag_names_the_folder_and_only_its_owner_can_read_it(tmp_path, attached_later):
    folder = tmp_path / "new" / "kv"
    server_args = {"file_storage_path": str(folder)}
    server_args |= {"hicache_storage_backend": None} if attached_later else {}
    with serving_with_storage("", server_args) as server:
        if attached_later:
            assert server.engine.cache.attach_storage_backend("file")[0]
        server.serve(text(300))
    assert files(folder)
    assert folder.stat().st_mode & 0o777 == 0o700


def test_the_variable_then_the_extra_config_go_before_the_flag_as_in_stock(tmp_path):
    config = json.dumps({"file_storage_path": str(tmp_path / "config")})
    server_args = {
        "file_storage_path": str(tmp_path / "flag"),
        "hicache_storage_backend_extra_config": config,
    }
    for variable, made in ("", ["config"]), (tmp_path / "variable", ["config", "variable"]):
        with serving_with_storage(variable, server_args):
            assert sorted(path.name for path in tmp_path.iterdir()) == made


def test_a_folder_that_the_operator_has_made_keeps_its_permissions(tmp_path):
    tmp_path.chmod(0o770)
    with serving_with_storage(tmp_path):
        assert tmp_path.stat().st_mode & 0o777 == 0o770


def test_the_default_folder_is_made_private_or_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(backend, "_DEFAULT_FOLDER", tmp_path)
    monkeypatch.setattr(backend.StorageBackendFactory, "create_backend", lambda *_: None)
    monkeypatch.delenv(FOLDER_VARIABLE, raising=False)
    address = backend.Address("file", SimpleNamespace(extra_config={}), None)
    tmp_path.chmod(0o755)
    backend.create_client(address)
    assert tmp_path.stat().st_mode & 0o777 == 0o700
    if os.geteuid() == 0:
        os.chown(tmp_path, 1, 1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 0)
    with pytest.raises(ValueError, match=r"another user owns .* --file-storage-path"):
        backend.create_client(address)


def test_the_back_end_is_built_and_called_on_the_ranks_own_device(tmp_path, monkeypatch):
    """A thread starts on the first GPU. Here the CPU's module keeps a device for each thread."""
    here, create, devices = threading.local(), backend.create_client, set()

    def create_and_watch(address):
        devices.add(torch.cpu.current_device())
        client = create(address)
        exists = client.exists
        client.exists = lambda key: devices.add(torch.cpu.current_device()) or exists(key)
        return client

    monkeypatch.setattr(torch.cpu, "set_device", lambda device: setattr(here, "device", device))
    monkeypatch.setattr(torch.cpu, "current_device", lambda: getattr(here, "device", 0))
    monkeypatch.setattr(backend, "create_client", create_and_watch)
    torch.cpu.set_device(3)
    with serving_with_storage(tmp_path) as server:
        server.serve(text(300))
    assert devices == {3}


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
        prompt = text(300)
        for hit in 0, 256:
            with serving_with_storage(tmp_path, server_args) as server:
                assert server.serve(prompt).hit == hit
    assert "the dynamic storage back end is untested" in caplog.text


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
