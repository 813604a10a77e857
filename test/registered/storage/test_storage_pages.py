"""Runs of pages are copied at once, and give the bytes that SGLang gives a page at a time."""

import sys
from collections import Counter

import numpy as np
import pytest
import torch
from sglang.test.ci.ci_register import register_cpu_ci
from torch.overrides import TorchFunctionMode

from support.in_process.engine import open_engine
from support.in_process.scheduler import SMALL, text
from support.in_process.storage import serving_with_storage
from unified_cache.replay.host import host_tier
from unified_cache.replay.settings import Settings
from unified_cache.storage.client import Backend
from unified_cache.storage.pages import copier_of

register_cpu_ci(est_time=2, suite="unit")


class CountsCalls(TorchFunctionMode):
    calls = 0

    def __torch_function__(self, function, _, args=(), kwargs=None):
        self.calls += 1
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("page", [1, 16])
@pytest.mark.parametrize("layout", ["page_first_direct", "page_first", "layer_first", "shared"])
def test_each_layout_is_copied_as_sglang_flattens_it_with_no_torch_call(layout, page):
    tier = host_tier() | {"hicache_mem_layout": layout} if layout != "shared" else host_tier()
    if layout == "page_first":
        tier["hicache_io_backend"] = "kernel"
    pools = SMALL | {"shape": "swa", "page": page, "shared": layout == "shared"}
    with open_engine(Settings(server_args=tier, **pools)) as engine:
        pool = engine.cache.host_pool_group.get_entry().host_pool
        assert layout in (pool.layout, "shared")
        copier, slots = copier_of("kv", pool, page), pool.alloc(8 * page)[::page].numpy()

        def by_sglang(slots):
            pages = (pool.get_data_page(int(slot)).view(torch.uint8) for slot in slots)
            return torch.stack(list(pages)).numpy()

        random = np.random.default_rng(0)
        for chosen in slots[1:5], slots[[7, 0, 3, 4]], slots[6:7]:
            rows = random.integers(0, 256, (len(chosen), copier.page_bytes), np.uint8)
            others, read = np.setdiff1d(slots, chosen), np.empty_like(rows)
            before = by_sglang(others)
            with CountsCalls() as counted:
                copier.write(chosen, rows)
                copier.read(chosen, read)
            assert counted.calls == 0
            assert (by_sglang(chosen) == rows).all() and (read == rows).all()
            assert (by_sglang(others) == before).all()


def test_a_back_end_that_takes_batches_is_called_a_few_times_for_a_hundred_pages(
    tmp_path, monkeypatch
):
    calls = Counter()

    def count(name, method):
        monkeypatch.setattr(Backend, name, lambda *args: calls.update([name]) or method(*args))

    monkeypatch.setattr(Backend, "most_at_once", 128)
    for name in "exist", "get", "set":
        count(name, getattr(Backend, name))
    with serving_with_storage(tmp_path, shape="full", chunk=2048) as server:
        prompt = server.serve(text(1601)).prompt
        server.flush()
        assert calls == {"exist": 2, "set": 1}
        assert server.serve(prompt).hit == 1600
        assert calls["get"] == 1 and calls["exist"] < 16


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
