"""Launch lines with what docs/compatibility.md lists as refused, for the exact model."""

from typing import NamedTuple

from support.capabilities import HAS_HOST_ONLY_CHECKPOINTS, HAS_STATE_FREE_DECODE_CACHE

HOST = "--enable-hierarchical-cache --hicache-ratio 2"
STORE = f"{HOST} --hicache-storage-backend file"
DECODE = "--disaggregation-mode decode --disaggregation-decode-enable-radix-cache"
TO_HOST = "--disaggregation-decode-retraction-backup host_pool"
BACKUP = f"{DECODE} {TO_HOST}"


class Case(NamedTuple):
    pattern: str
    line: str
    """It may begin with variables."""
    named: tuple[str, ...]
    """What the reasons must name, one each."""


CASES = {
    "own caches": Case(
        "MSF",
        '--enable-flexkv --hicache-storage-backend shm --radix-eviction-policy-config={"a":1}',
        ("--enable-flexkv", "without --enable-hierarchical", "keeps no data", "no option 'a'"),
    ),
    "lmcache": Case("F", "--enable-lmcache", ("--enable-lmcache",)),
    "buffer": Case(
        "F",
        f"{HOST} --hicache-host-memory-mode buffer_only --hicache-storage-backend nixl",
        ("buffer_only", "no room for a checksum"),
    ),
    "layout": Case(
        "SF",
        f"{HOST} --enable-unified-memory --hicache-mem-layout page_head",
        ("--hicache-mem-layout page_head",),
    ),
    "pipeline": Case("FF", f"{STORE} --pp-size 2", ("with --pp-size",)),
    "offload": Case(
        "F",
        f"{STORE} {DECODE} --disaggregation-decode-enable-offload-kvcache",
        ("with --disaggregation-decode-enable-offload-kvcache",),
    ),
    "windows alone": Case("SS", HOST, ("--enable-hierarchical-cache",)),
    "backup of windows": Case("SS", BACKUP, (TO_HOST,)),
    "backup with no cache": Case("MF", f"--disaggregation-mode decode {TO_HOST}", (TO_HOST,)),
    "backup": Case("MF", f"{BACKUP} --enable-linear-replayssm-spec", ("with ReplaySSM",)),
    "canary": Case(
        "F", "--kv-canary raise --kv-canary-sweep-interval 5", ("--kv-canary-sweep-interval",)
    ),
    "int8": Case("MF", "--enable-int8-mamba-checkpoint", ("--enable-int8-mamba-checkpoint",)),
    "sharding": Case(
        "F",
        "--disaggregation-mode prefill --enable-kv-cache-sharding",
        ("--enable-kv-cache-sharding",),
    ),
    "linker": Case(
        "F", "--enable-unified-cache-external-linker", ("--enable-unified-cache-external-linker",)
    ),
}
if HAS_HOST_ONLY_CHECKPOINTS:
    CASES["host only"] = Case(
        "MF",
        f"SGLANG_OPT_MAMBA_HOST_ONLY_CHECKPOINT=1 {STORE} --hicache-storage-key-scheme unified",
        ("SGLANG_OPT_MAMBA_HOST_ONLY_CHECKPOINT", "with --hicache-storage-key-scheme"),
    )
if HAS_STATE_FREE_DECODE_CACHE:
    CASES["no states"] = Case(
        "MF",
        f"SGLANG_DECODE_STATE_FREE_RADIX=1 {DECODE} --enable-pd-role-switch",
        ("--enable-pd-role-switch",),
    )
