"""Real servers on SGLang's `file` back end. Every reply is compared with the oracle."""

import random
import shutil
import sys

import httpx
import pytest
from safetensors.torch import save_file
from sglang.test.ci.ci_register import register_cpu_ci
from torch import zeros

from support.in_process.storage import files, harm
from support.servers.operations import call, read_metrics
from support.servers.stores import (
    MODEL,
    OUR_CACHE,
    REPLY_TOKENS,
    ask,
    file_server,
    stored_bytes,
    take_turn,
    wait_until_still,
    words,
)
from unified_cache.cpu.exact import CONV_HISTORY, WIDTH, ExactModel
from unified_cache.tools.client import Client

register_cpu_ci(est_time=300, suite="nightly")

ADMIN_KEY = "key"
CONVERSATIONS, TURNS = 4, 6
PAGE = 16
CHECKSUM_BYTES = 16


def write_conversations(folder, *flags, model=MODEL, **options):
    """Return their next prompts, once the server has been killed."""
    rng = random.Random(0)
    histories = [words(rng, 500, 700) for _ in range(CONVERSATIONS)]
    with file_server(folder, *flags, model=model, **options) as server:
        for history in histories * TURNS:
            take_turn(Client(server.url), history, rng, model)
        stored_bytes(folder)
    return [history + words(rng, 20, 30) for history in histories]


def hits(server, prompts, model=MODEL):
    return [ask(Client(server.url, timeout=120), prompt, model).cached_tokens for prompt in prompts]


def are_whole(found, prompts):
    return all(hit >= 0.95 * len(prompt) for hit, prompt in zip(found, prompts, strict=True))


def admin(server, method, path, **body):
    headers = {"Authorization": f"Bearer {ADMIN_KEY}"}
    return httpx.request(
        method, server.url + path, json=body or None, headers=headers, timeout=120, trust_env=False
    )


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("written")
    return folder, write_conversations(folder)


@pytest.fixture
def store(written, tmp_path):
    return shutil.copytree(written[0], tmp_path / "store")


def bytes_by_the_format(model, tokens):
    """What the conversations take if nothing is stored twice, and no point without need.

    That is each page of FULL KV, and a resume point at the end of each reply. The first prompt of a
    conversation has one too, since its client has not yet been seen to send a reply back.
    """
    float32 = 4
    layer_page = PAGE * 2 * WIDTH * float32
    layer_state = (CONV_HISTORY + 1) * WIDTH * float32
    kv_page = CHECKSUM_BYTES + model.pattern.count("F") * layer_page
    window_page = CHECKSUM_BYTES + model.pattern.count("S") * layer_page
    state = CHECKSUM_BYTES + model.pattern.count("M") * layer_state
    point = model.window // PAGE * window_page + state
    replies = CONVERSATIONS * TURNS  # an empty object marks the end of each
    return tokens // PAGE * kv_page + (replies + CONVERSATIONS) * point + replies * CHECKSUM_BYTES


@pytest.mark.parametrize("model", [ExactModel("SMSMSMF"), MODEL], ids=lambda model: model.pattern)
def test_no_more_bytes_than_the_format_needs_for_as_many_hits_as_stock(tmp_path, model):
    """Both caches store the same FULL KV, so the ratio to stock's bytes depends on the layers.

    The format comes to 0.71 of stock's bytes with three layers of each other kind for a full one,
    as is usual. With one of each, FULL KV alone is 0.73 of them, and the format comes to 0.852.
    """

    def measure(folder, cache):
        prompts = write_conversations(folder, model=model, cache=cache)
        size = stored_bytes(folder)
        with file_server(folder, model=model, cache=cache) as server:
            hit = sum(hits(server, prompts, model))
        print(f"{model.pattern}: {hit:,} hits, {size / hit:.1f} bytes per hit with {cache}")
        return size, hit

    size, hit = measure(tmp_path / "ours", OUR_CACHE)
    stock_size, stock_hit = measure(tmp_path / "stock", ())
    assert hit >= stock_hit
    assert size <= bytes_by_the_format(model, hit) < stock_size


def test_another_model_under_the_same_name_hits_nothing(written, store):
    other = ExactModel("MSFMSF")  # its objects have the same sizes
    with file_server(store, model=other) as server:
        assert [ask(Client(server.url), p, other).cached_tokens for p in written[1]] == [0] * 4


def test_another_dtype_hits_nothing(written, store):
    with file_server(store, "--dtype", "float16") as server:
        assert [Client(server.url).generate(p, 1).cached_tokens for p in written[1]] == [0] * 4


def test_an_operators_day(written, store):
    prompts, route = written[1], "/hicache/storage-backend"

    def flush():
        stored_bytes(store)
        admin(server, "POST", "/flush_cache?timeout=60").raise_for_status()

    with file_server(store, "--admin-api-key", ADMIN_KEY, backend=None) as server:
        assert hits(server, prompts[:1]) == [0]
        flush()
        refused = admin(server, "PUT", route, hicache_storage_backend="nixl")
        assert (refused.status_code, "no room for a checksum" in refused.text) == (400, True)
        admin(server, "PUT", route, hicache_storage_backend="file").raise_for_status()

        sampling = {"temperature": 0, "max_new_tokens": REPLY_TOKENS}
        body = {"input_ids": prompts[0], "sampling_params": sampling}
        meta = call(f"{server.url}/generate", body).json()["meta_info"]
        details = {"device": 0, "host": 0, "storage": meta["cached_tokens"]}
        assert meta["cached_tokens_details"] == details | {"storage_backend": "HiCacheFile"}
        assert are_whole([meta["cached_tokens"]], prompts[:1])
        stored_bytes(store)
        metrics = read_metrics(server.url)
        assert metrics["unified_cache_storage_hit_tokens_total"] == meta["cached_tokens"]
        assert metrics["unified_cache_storage_bytes_total"] > meta["cached_tokens"]
        assert metrics["unified_cache_storage_seconds_count"] >= 3
        assert metrics["unified_cache_storage_errors_total"] == 0

        flush()
        harm("flip", files(store), random.Random(0))
        assert hits(server, prompts[:1]) == [0]
        assert read_metrics(server.url)["unified_cache_storage_errors_total"] > 0
        flush()
        assert are_whole(hits(server, prompts[:1]), prompts[:1])

        # Weights that change hit nothing from before, whether or not they are given a version.
        model = str(MODEL.save(store.with_name("model")))
        update = {"model_path": model, "load_format": "auto"}
        steps = (
            ("/update_weights_from_disk", update),
            ("/update_weights_from_disk", update | {"weight_version": "2"}),
            ("/update_weights_from_disk", update | {"weight_version": "2"}),
            ("/end_weight_update", {"selector": "all"}),  # as after a transfer between GPUs
            ("/update_weight_version", {"new_version": "3"}),
        )
        for number, (path, body) in enumerate(steps):
            flush()
            save_file({"unused": zeros(1) + number}, f"{model}/model.safetensors")
            if path == "/end_weight_update":
                admin(server, "POST", "/begin_weight_update", **body).raise_for_status()
            admin(server, "POST", path, **body).raise_for_status()
            assert hits(server, prompts[:1]) == [0]
            flush()
            assert are_whole(hits(server, prompts[:1]), prompts[:1])

        flush()
        admin(server, "DELETE", route).raise_for_status()
        assert hits(server, prompts[:1]) == [0]
        flush()
        admin(server, "PUT", route, hicache_storage_backend="file").raise_for_status()
        admin(server, "POST", f"{route}/clear").raise_for_status()
        assert wait_until_still(lambda: files(store)) == []
        assert hits(server, prompts[:1]) == [0]


def test_a_draft_models_kv_comes_back_from_storage_too(tmp_path):
    model, store = ExactModel("SFSF"), tmp_path / "store"
    flags = "--speculative-algorithm EAGLE --speculative-eagle-topk 1 --speculative-num-steps 3"
    flags += " --speculative-num-draft-tokens 4 --speculative-draft-model-path"
    with file_server(store, *flags.split(), model.save_draft(tmp_path), model=model) as server:
        client, prompt = Client(server.url), list(range(16, 216))
        cold = client.generate(prompt, 40)
        stored_bytes(store)
        client.flush()
        client.isolated().generate(prompt[::-1] * 2, 1)  # into the same slots
        warm = client.generate(prompt, 40)
    # A draft that read wrong KV would guess wrong, and need more steps.
    assert (warm.output_ids, warm.verify_steps) == (cold.output_ids, cold.verify_steps)
    assert (warm.cached_tokens, cold.verify_steps < 20) == (192, True)


def test_two_ranks_restart_though_one_lacks_an_object(tmp_path):
    prompts = write_conversations(tmp_path, "--tp-size", "2")
    with file_server(tmp_path, "--tp-size", "2") as server:
        client, whole = Client(server.url), hits(server, prompts)
        assert are_whole(whole, prompts)
        for kind, part in ("delete", "-end-1"), ("delete", "-kv-1"), ("flip", "-w0-0"):
            stored_bytes(tmp_path)
            client.flush()
            paths = [path for path in files(tmp_path) if part in path.name]
            harm(kind, paths if kind == "flip" or "end" in part else paths[::8], random.Random(0))
            assert sum(hits(server, prompts)) < 0.9 * sum(whole)
            stored_bytes(tmp_path)
            client.flush()
            assert are_whole(hits(server, prompts), prompts)


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
