"""Retraction to the host on pools that stock refuses, and what SGLang's log says of its copies."""

import logging
import sys
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.mem_cache import common, memory_pool
from sglang.srt.mem_cache.allocator import PagedTokenToKVPoolAllocator
from sglang.test.ci.ci_register import register_cpu_ci

from support.capabilities import COPIES_RETRACTED_REQUESTS_WITHOUT_WAITING, needs
from support.in_process.decode_server import HOST_POOL, decode_server
from support.in_process.scheduler import serving, text
from unified_cache.cpu.kernels.memory import host_kernels
from unified_cache.replay import pools
from unified_cache.replay.engine import MODEL_CONFIG
from unified_cache.replay.scheduler import Model
from unified_cache.settings import StartupError

register_cpu_ci(est_time=20, suite="unit")

PAGE, TOKENS, PROMPT = 64, 2048, 150
COMMON = {"size": TOKENS, "dtype": torch.bfloat16, "device": "cpu", "enable_memory_saver": False}
LATENT = {"kv_lora_rank": 8, "qk_rope_head_dim": 4, "layer_num": 2}


def mla(page, _):
    return memory_pool.MLATokenToKVPool(page_size=page, **COMMON, **LATENT)


def dsa(page, _):
    return memory_pool.DSATokenToKVPool(
        page_size=page, index_head_dim=128, kv_cache_dim=12, **COMMON, **LATENT
    )


COMPRESSING_DSA = SimpleNamespace(
    architectures=["DeepseekV32ForCausalLM"],
    index_topk=2048,
    index_kpool=4,
    index_kpool_compress=True,
)
QSA = SimpleNamespace(
    indexer_n_heads=4,
    indexer_kv_heads=1,
    indexer_head_dim=8,
    indexer_compress_ratio=4,
    indexer_budget=2048,
)


@contextmanager
def serving_on(kv_pool, page=PAGE, shape="full"):
    def allocator(_, rows, *__):
        kv = kv_pool(page, rows)
        return PagedTokenToKVPoolAllocator(TOKENS, page, kv.dtype, "cpu", kv, need_sort=False)

    with ExitStack() as stack:
        stack.enter_context(patch.object(pools, "_build_allocator", allocator))
        for target, kernel in host_kernels().items():
            stack.enter_context(patch(target.replace(".mla.", ".dsa."), kernel, create=True))
        settings = {"shape": shape, "page": page, "tokens": TOKENS, "server_args": HOST_POOL}
        yield stack.enter_context(serving(policy="adaptive", model=lambda _: Model(), **settings))


@pytest.mark.parametrize("kv_pool", [mla, dsa])
def test_latent_kv_and_index_keys_come_back_in_other_slots(kv_pool):
    with serving_on(kv_pool) as server:
        engine, kv = server.engine, server.engine.allocator.get_kvcache()
        engine.cache.validate_retraction_host_capacity()
        index = kv.index_k_with_scale_buffer if kv_pool is dsa else []  # a row per page

        def contents(request):
            slots = engine.rows.req_to_token[request.req.kv.req_pool_idx, :PROMPT].long()
            parts = [layer[slots] for layer in kv.kv_buffer]
            return parts + [layer[slots[::PAGE] // PAGE] for layer in index]

        parked, resumed = server.submit(text(PROMPT), 5), server.submit(text(PROMPT), 5)
        while len(server.running) < 2:
            server.prefill()
        for layer in (*kv.kv_buffer, *index):
            layer.random_(1, 100)
        before = contents(parked)
        where = engine.cache, engine.rows, engine.allocator, "host_pool"
        assert common.backup_kv_cache(parked.req, *where)
        for layer in (*kv.kv_buffer, *index):
            layer.zero_()
        resumed.req.kv.retraction_backup = parked.req.kv.retraction_backup
        common.restore_kv_cache(resumed.req, *where)
        assert all(map(torch.equal, contents(resumed), before))


@pytest.mark.parametrize(("config", "shape"), [(COMPRESSING_DSA, "full"), (QSA, "mamba")])
def test_an_indexer_with_keys_outside_the_slots_is_refused(config, shape, monkeypatch):
    monkeypatch.setattr(MODEL_CONFIG, "hf_config", config)
    with (
        pytest.raises(StartupError, match=r"host_pool cannot be used .* indexer's newest keys"),
        serving(policy=None, shape=shape, server_args=HOST_POOL),
    ):
        pass


@needs(COPIES_RETRACTED_REQUESTS_WITHOUT_WAITING)
def test_a_backup_is_waited_for_and_the_log_says_so(caplog):
    with decode_server(server_args=HOST_POOL | {"disable_overlap_schedule": False}) as server:
        # None of SGLang's own allocators says so yet, but a platform's may.
        server.engine.allocator.frees_follow_forward_stream = True
        scheduler = SimpleNamespace(
            tree_cache=server.cache,
            token_to_kv_pool_allocator=server.engine.allocator,
            enable_hierarchical_cache=False,
            tp_worker=SimpleNamespace(model_runner=SimpleNamespace(forward_stream=None)),
        )
        with caplog.at_level(logging.INFO):
            Scheduler.maybe_init_retraction_backup_fence(scheduler)
        assert "backups wait for their copies" in caplog.text
        request = server.receive(text(100), 5)
        assert server.park(request)
        assert not server.engine.link.writes
        server.resume(request)


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
