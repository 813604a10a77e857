"""Every launch that cannot be served is stopped, by us or by SGLang, and the message says why."""

import logging
import sys
from importlib import import_module
from types import SimpleNamespace

import pytest
from sglang.srt import runtime_context
from sglang.srt.plugins.hook_registry import HookRegistry
from sglang.srt.runtime_context import get_context
from sglang.srt.server_args import ServerArgs
from sglang.test.ci.ci_register import register_cpu_ci

from support.capabilities import (
    COPIES_HND_PAGES_TO_THE_HOST,
    HAS_HOST_ONLY_CHECKPOINTS,
    HAS_SHARDED_CONTEXT_PARALLEL_LAYOUT,
    HAS_STORAGE_KEY_SCHEMES,
    SERVES_DEEPSEEK_V4_1,
    needs,
)
from support.in_process.scheduler import serving, text
from unified_cache import plugin
from unified_cache.engine import model
from unified_cache.names import BACKEND
from unified_cache.replay.engine import MODEL_CONFIG
from unified_cache.replay.host import host_tier
from unified_cache.settings import StartupError
from unified_cache.startup import refusals
from unified_cache.storage.client import UNUSABLE

register_cpu_ci(est_time=15, suite="unit")

HOST = {"enable_hierarchical_cache": True}
BACKUP = {"disaggregation_decode_retraction_backup": "host_pool"}


def assert_refused(feature, **settings):
    message = f"{feature} is not supported: .+ Remove it, or --radix-cache-backend"
    with pytest.raises(StartupError, match=message), serving(policy=None, **settings):
        pass


@pytest.mark.parametrize(
    ("feature", "server_args"),
    [
        ("--enable-lmcache", {"enable_lmcache": True}),
        ("--enable-flexkv", {"enable_flexkv": True}),
        ("without --enable-hierarchical-cache", {"hicache_storage_backend": "file"}),
        ("buffer_only", HOST | {"hicache_host_memory_mode": "buffer_only"}),
    ],
)
def test_storage_behind_the_host(feature, server_args):
    assert_refused(feature, server_args=server_args)


@pytest.mark.parametrize("name", sorted(UNUSABLE))
def test_a_store_that_cannot_hold_our_objects(name):
    server_args = host_tier() | {"hicache_storage_backend": name}
    assert_refused(f"--hicache-storage-backend {name}", server_args=server_args)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("pp_size", 2),
        ("dcp_size", 2),
        ("enable_kv_cache_sharding", True),
        ("disaggregation_decode_enable_offload_kvcache", True),
        pytest.param("hicache_storage_key_scheme", "unified", marks=needs(HAS_STORAGE_KEY_SCHEMES)),
    ],
)
def test_what_a_store_cannot_be_used_with(name, value):
    with serving(policy=None, server_args=host_tier()) as server:
        get_context().override("test", **{name: value})
        attached, message = server.engine.cache.attach_storage_backend("file")
    assert not attached
    assert f"with --{name.replace('_', '-')}," in message


def test_storage_cannot_be_attached_without_a_host_tier():
    with serving(policy=None) as server:
        attached, message = server.engine.cache.attach_storage_backend(storage_backend="file")
        assert not attached
        assert "needs --enable-hierarchical-cache" in message


def test_a_host_tier_for_a_pure_swa_model():
    assert_refused("--enable-hierarchical-cache", shape="pure-swa", server_args=HOST)


def test_a_retraction_backup_that_sglang_lacks():
    assert_refused("retraction-backup host_pool", shape="pure-swa", server_args=BACKUP)


def test_ray_is_refused_before_any_worker_starts():
    """The launcher publishes its settings first. No worker of Ray's would load the plugin."""
    plugin.register()
    HookRegistry.apply_hooks()
    server_args = ServerArgs(model_path="dummy", use_ray=True, radix_cache_backend=BACKEND)
    before = runtime_context.snapshot_context()
    try:
        with pytest.raises(StartupError, match="--use-ray is not supported"):
            runtime_context.publish(server_args, role="tokenizer")
    finally:
        runtime_context.restore_context(before)


@pytest.mark.skipif(COPIES_HND_PAGES_TO_THE_HOST, reason="SGLang can copy such pages")
def test_hnd_pages_on_the_host():
    environment = {"SGLANG_USE_HND_KVCACHE": "1"}
    feature = "SGLANG_USE_HND_KVCACHE with host pools"
    assert_refused(feature, server_args=host_tier(), environment=environment)


def test_the_canary_sweep():
    sweep = {"kv_canary": "raise", "kv_canary_sweep_interval": 10}
    assert_refused("--kv-canary-sweep-interval", server_args=sweep)


def test_recurrent_states_on_mlx(monkeypatch):
    monkeypatch.setattr(refusals, "use_mlx", lambda: True)
    assert_refused("SGLANG_USE_MLX", shape="mamba")


def test_the_c128_sidecar(monkeypatch):
    monkeypatch.setattr(model, "get_device", lambda: SimpleNamespace(device="npu"))
    monkeypatch.setattr(MODEL_CONFIG, "compress_ratios", [4], raising=False)
    if SERVES_DEEPSEEK_V4_1:
        with serving(policy=None, shape="swa") as server:  # V4.1 has the table, but no such layer
            assert server.serve(text(10)).hit == 0
    monkeypatch.setattr(MODEL_CONFIG, "compress_ratios", [4, 128], raising=False)
    assert_refused("DeepSeek V4 on an NPU", shape="swa")


@needs(HAS_HOST_ONLY_CHECKPOINTS)
def test_host_only_checkpoints():
    switch = "SGLANG_OPT_MAMBA_HOST_ONLY_CHECKPOINT"
    assert_refused(switch, shape="mamba", environment={switch: "1"}, server_args=HOST)


@needs(HAS_SHARDED_CONTEXT_PARALLEL_LAYOUT)
def test_a_sharded_context_parallel_layout(monkeypatch):
    monkeypatch.setattr("unified_cache.releases.v1_0.cache.is_cp_sharded_padded", lambda: True)
    assert_refused("--cp-kv-layout")


@pytest.mark.parametrize(
    ("check", "option", "arguments"),
    [
        ("mamba_hook.handle_int8_mamba_checkpoint", "enable_int8_mamba_checkpoint", ()),
        ("kv_shard_hook.handle_kv_cache_sharding", "enable_kv_cache_sharding", (80_000,)),
        ("hicache_hook.handle_hicache", "enable_unified_cache_external_linker", ()),
    ],
)
def test_what_sglang_keeps_from_every_plugin(check, option, arguments):
    module, name = check.split(".")
    check = getattr(import_module(f"sglang.srt.arg_groups.{module}"), name)
    fields = {option: True, "disaggregation_mode": "prefill", "radix_cache_backend": BACKEND}
    with pytest.raises(ValueError, match=f"--{option.replace('_', '-')}.*(built-in|default)"):
        check(ServerArgs(model_path="dummy", **fields), *arguments)


@pytest.mark.parametrize(
    ("switch", "value"),
    [
        ("SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND", "python"),
        ("SGLANG_HICACHE_SKIP_HOST_DUPLICATE_RECLAIM", "1"),
    ],
)
def test_a_switch_inside_the_stock_tree_draws_a_warning(caplog, switch, value):
    with caplog.at_level(logging.WARNING), serving(policy=None, environment={switch: value}):
        assert f"{switch} has no effect" in caplog.text


def test_so_does_asking_for_lookups_to_be_repeated(caplog):
    with serving(policy=None):
        assert "has no effect" not in caplog.text
    with serving(policy=None, server_args={"hicache_storage_prefetch_retry_poll_interval": 2}):
        assert "retry-poll-interval has no effect" in caplog.text


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
