"""What the operator asks of the storage tier."""

import json
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import yaml
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController
from sglang.srt.runtime_context import get_context, get_serving, publish_role

from unified_cache.storage.client import TESTED, UNUSABLE
from unified_cache.storage.identity.weights import missing_hooks

POLICIES = "best_effort", "wait_complete", "timeout"
# Stock's 256 would pass over the one turn that another server has added to a conversation.
_DEFAULT_THRESHOLD = 32
_LONGEST_SILENCE_SECONDS = 30
_PARSERS: dict[str, Callable[[str], object]] = {
    ".json": json.loads,
    ".toml": tomllib.loads,
    ".yaml": yaml.safe_load,
    ".yml": yaml.safe_load,
}
# A setting, the only value of it that a store works with, and why.
_CONFLICTS = (
    ("pp_size", 1, "a later stage could not tell the first of a failed read"),
    ("dcp_size", 1, "a rank holds only a part of each page"),
    ("enable_kv_cache_sharding", False, "a rank holds only some of the pages"),
    ("hicache_storage_key_scheme", "rank-suffix", "the back end would split our objects"),
    (
        "disaggregation_decode_enable_offload_kvcache",
        False,
        "it writes stock's objects, which this cache does not read",
    ),
)
# Settings in the extra config that bear only on stock's objects.
_ONLY_STOCKS = {
    "tp_lcm_size": "servers share objects only if they have the same number of ranks",
    "hicache_storage_pass_prefix_keys": "a back end is given one key at a time",
    "enable_group_semantics": "objects are not written in groups",
    "interface_v1": "that interface moves only whole pages, with no room for a checksum",
}


@dataclass(frozen=True, kw_only=True)
class Options:
    backend: str
    extra_config: dict[str, object]
    """The back end's own part of it."""
    policy: str
    threshold: int
    """The fewest tokens that are worth a fetch."""
    timeout_base: float
    timeout_per_ki_token: float

    @classmethod
    def parse(cls, backend: str, extra_config: str | None, policy: str) -> Self:
        """Raises ValueError."""
        if policy not in POLICIES:
            raise ValueError(f"the prefetch policy is {policy!r}. Use one of {', '.join(POLICIES)}")
        try:
            text = (
                _as_json(Path(extra_config[1:]))
                if extra_config and extra_config[0] == "@"
                else extra_config or ""
            )
            config, threshold, base, per_ki_token, _ = (
                HybridCacheController.parse_storage_backend_extra_config(text)
            )
        except Exception as error:  # each parser has its own, and so has SGLang for a list
            raise ValueError(f"the back end's extra config cannot be read: {error}") from error
        given = json.loads(text or "{}")
        for name, reason in _ONLY_STOCKS.items():
            if given.get(name):
                raise ValueError(f"the extra config has {name}, but {reason}")
        if folder := get_serving().file_storage_path:
            config.setdefault("file_storage_path", folder)
        if not (threshold >= 0 and base >= 0 and per_ki_token >= 0):
            raise ValueError("the prefetch threshold and timeouts must not be negative")
        return cls(
            backend=backend,
            extra_config=config,
            policy=policy,
            threshold=max(threshold, 1) if "prefetch_threshold" in given else _DEFAULT_THRESHOLD,
            timeout_base=base,
            timeout_per_ki_token=per_ki_token,
        )

    def timeout(self, tokens: int) -> float:
        return self.timeout_base + self.timeout_per_ki_token * tokens / 1024

    @property
    def longest_silence(self) -> float:
        """Seconds after which a call to the store is given up, whatever the policy."""
        return max(_LONGEST_SILENCE_SECONDS, self.timeout_base)

    @property
    def patience(self) -> float:
        """Seconds without an answer after which new requests no longer wait for the store."""
        return self.longest_silence if self.policy == "wait_complete" else self.timeout_base + 1


def obstacles(backend: str) -> list[str]:
    """Why this server cannot use that back end, whatever its options."""
    settings = get_context().resolved_server_args_dict()
    found = [f"{UNUSABLE[backend]}. Use {' or '.join(TESTED)}"] if backend in UNUSABLE else []
    if publish_role() == "scheduler" and (missing := missing_hooks()):
        found.append(
            f"this SGLang has no {missing[0]}, so an update of the weights could go unseen"
        )
    return found + [
        f"with --{name.replace('_', '-')}, {reason}"
        for name, unset, reason in _CONFLICTS
        if settings.get(name, unset) != unset
    ]


def refusal_of(backend: str, cause: str) -> str:
    return (
        f"--hicache-storage-backend {backend} is not supported: {cause}."
        " Remove it, or --radix-cache-backend."
    )


def _as_json(path: Path) -> str:
    """SGLang's own reading fails at a byte-order mark, and hides which settings were given."""
    if (parse := _PARSERS.get(path.suffix.lower())) is None:
        raise ValueError(f"{path} must end in one of {', '.join(_PARSERS)}")
    return json.dumps(parse(path.read_text(encoding="utf-8-sig")) or {})
