"""A built cache has all that the installed SGLang's source asks of a tree cache."""

import ast
import inspect
import sys

import pytest
from sglang.srt.mem_cache.base_prefix_cache import BasePrefixCache
from sglang.test.ci.ci_register import register_cpu_ci

from support import cache_callers
from support.in_process.scheduler import serving
from unified_cache.engine.contract import binds, unmet_overrides
from unified_cache.replay.host import host_tier
from unified_cache.replay.settings import PURE_SWA, SHAPES

register_cpu_ci(est_time=30, suite="unit")

# What a launch with this cache never reaches: files of SGLang's, and members.
OUT_OF_REACH = {
    "stock's own way to attach a store": "mem_cache/unified_cache/storage_attachment.py",
    "a store is refused with --pp-size": "bind_prefetch_ticket",
    "we set hicache_storage_pass_prefix_keys to False": "get_prefix_hash_values",
    "can_poll_prefetch_progress is False": "poll_prefetch_progress",
    "a decode server is promised no storage hit": "has_ongoing_prefetch pop_prefetch_loaded_tokens",
    "--hicache-host-memory-mode buffer_only is refused": "mem_cache/buffer_mode/pipeline.py",
    "--enable-lmcache is refused": "has_pending_cache_operations",
    "SGLang refuses the external linker for every plugin": """
        mem_cache/unified_cache/linker_attachment.py mem_cache/unified_cache/unified_cache_linker.py
        finish_external_linker_loads mark_failed_linker_loads
    """,
    "SGLang disables every prefix cache for Unlimited-OCR": "enable_uocr_doc_reuse uocr_doc_reuse",
    "read only from a cache whose very type is stock's": """
        mem_cache/unified_radix_cache.py is_mamba_enabled is_swa_enabled
    """,
}
EXCUSED = set(" ".join(OUT_OF_REACH.values()).split())
BUILDS_THE_HOST_TIER = "mem_cache/hybrid_cache/hybrid_pool_assembler.py"


@pytest.fixture(scope="module")
def uses():
    return [use for use in cache_callers.uses() if not {use.file, use.member} & EXCUSED]


def gaps(cache, uses):
    found = []
    for member, file, line, call in uses:
        if not hasattr(cache, member):
            found.append(f"{file}:{line} reads {member}")
        elif call and not accepts(getattr(cache, member), call):
            found.append(f"{file}:{line} calls {ast.unparse(call)}")
    return found


def accepts(method, call):
    keywords = [keyword.arg for keyword in call.keywords]
    if None in keywords or any(isinstance(argument, ast.Starred) for argument in call.args):
        return callable(method)  # the source does not show these arguments
    return callable(method) and binds(inspect.signature(method), len(call.args), keywords)


@pytest.mark.parametrize("shape", [*SHAPES, PURE_SWA])
def test_every_caller_is_served(uses, shape):
    with serving(policy=None, shape=shape) as server:
        reached = [use for use in uses if use.file != BUILDS_THE_HOST_TIER]
        assert gaps(server.engine.cache, reached) == []


@pytest.mark.parametrize("shape", SHAPES)
def test_every_caller_is_served_with_a_host_tier(uses, shape):
    with serving(policy=None, shape=shape, page=16, server_args=host_tier()) as server:
        assert gaps(server.engine.cache, uses) == []


def test_every_method_of_the_base_class_keeps_its_arguments():
    with serving(policy=None) as server:
        assert list(unmet_overrides(type(server.engine.cache), BasePrefixCache)) == []


def test_the_scan_finds_callers_under_each_of_their_names(uses):
    found = {(use.file.rpartition("/")[2], use.member) for use in uses}
    assert found >= {
        ("scheduler.py", "reset"),  # self.tree_cache
        ("streaming_session.py", "checkpoint_into_tree"),  # annotated, and kept as self.cache
        ("base_prefix_cache.py", "req_to_token_pool"),  # inherited methods
        ("hybrid_pool_assembler.py", "evict_host"),
    }


def test_a_missing_member_and_a_narrow_signature_would_show(uses):
    class Faulty:
        def __getattr__(self, name):
            if name == "take_events":
                raise AttributeError(name)
            return (lambda req: None) if name == "checkpoint" else getattr(cache, name)

    with serving(policy=None, page=16, server_args=host_tier()) as server:
        cache = server.engine.cache
        found = "\n".join(gaps(Faulty(), uses))
    assert "reads take_events" in found
    assert ".checkpoint(req, up_to=" in found


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
