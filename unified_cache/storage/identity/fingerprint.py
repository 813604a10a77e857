"""All that must be equal for one server's objects to be right on another. It is part of the stored
format: with anything added or renamed, what users have stored would no longer be found.
"""

import json
import logging

from sglang import __version__ as sglang_version
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig

from unified_cache.core.tree.key import Namespace
from unified_cache.engine.pools import Pools
from unified_cache.settings import read_variables
from unified_cache.storage.format import Layout
from unified_cache.storage.identity import migration, weights
from unified_cache.storage.identity.digests import Digests, digest_of
from unified_cache.storage.identity.model_files import Launch, Load
from unified_cache.storage.identity.weights import Weights
from unified_cache.storage.pages import Pages

logger = logging.getLogger(__name__)

NAME_VARIABLE = "UNIFIED_CACHE_WEIGHTS_NAME"
_LORA_ID_LENGTH = 32


class Fingerprints:
    """Of one attached store. `run` is a number that only this server's ranks have.

    A rank that is still hashing has no fingerprint, and its jobs end at once, as with a store that
    is down. So the ranks need no vote on when the store comes into use.
    """

    def __init__(
        self, launch: Launch, run: int, pools: Pools, config: HiCacheStorageConfig
    ) -> None:
        self.has_draft = launch.settings["speculative_algorithm"] is not None
        self._launch = launch
        self._run = run
        self._leads = not (config.tp_rank or config.attn_cp_rank)
        self._tag = (config.extra_config or {}).get("extra_backend_tag")
        self._common = {
            "kv_dtype": str(getattr(pools.allocator.get_kvcache(), "dtype", None)),
            "bigram": pools.bigram,
            "ranks": [config.tp_size, config.attn_cp_size],
            "sglang": sglang_version.split(".")[:2],
        }
        self._names: dict[str | None, str] | None = None
        """The fingerprint of each adapter in the launch line, and under None that of all else."""
        self._weights = weights.current()
        self._digests = self._start_hashing()

    def follow(self, layout: Layout, pages: Pages) -> None:
        """Catch up with the weights, and with the hashing."""
        if (now := weights.current()) != self._weights:
            self._names, self._weights = None, now
            if not now.are_changing:
                self.close()
                self._digests = self._start_hashing()
        if self._names is None and self._digests.is_done and not now.are_changing:
            shape = [layout.page, layout.windows, layout.has_state, layout.shares_blocks]
            common = self._common | {"shape": shape, "pools": pages.describe()}
            self._names = self._settle(common, pages.formats())

    def of(self, computed_with: Weights, namespace: Namespace) -> str | None:
        """SGLang puts an adapter's id at the end of the extra key."""
        if self._names is None or computed_with != self._weights:
            return None
        return self._names.get(str(namespace[0])[-_LORA_ID_LENGTH:], self._names[None])

    def close(self) -> None:
        self._digests.cancel()

    def _start_hashing(self) -> Digests:
        reloads = [reload.load for reload in weights.history().reloads]
        loads = [*self._launch.loads.values(), *self._launch.adapters.values(), *reloads]
        files = [file for load in loads for file in load.files.values()]
        digests = Digests(files, self._launch.digests)
        self._launch.digests = digests.found
        if not digests.is_done:
            size = f"{digests.bytes_to_read >> 20:,} MiB"
            self._say(logging.INFO, f"hashing {size} of weights. Until then the store is not used.")
        return digests

    def _settle(self, common: dict[str, object], formats: object) -> dict[str | None, str]:
        identity = digest_of(common | {"formats": formats} | self._describe())
        seconds, read = self._digests.seconds, self._digests.bytes_to_read >> 20
        self._say(
            logging.INFO,
            f"the store is in use, with the identity {identity}. Finding that took"
            f" {seconds:.1f} s, for {read:,} MiB of files with no known digest.",
        )
        if former := self._migrate(identity, common):
            return former
        parts: dict[str | None, object] = {None: None}
        for lora_id, load in self._launch.adapters.items():
            parts[lora_id] = self._contents(load), self._name_in(self._doubt(load))
        return {key: json.dumps([identity, part]) for key, part in parts.items()}

    def _describe(self) -> dict[str, object]:
        launch, past = self._launch, weights.history()
        reloads = [reload.load for reload in past.reloads]
        doubts = past.doubt, launch.doubt, *map(self._doubt, (*launch.loads.values(), *reloads))
        doubt = next(filter(None, doubts), None)
        return {
            "tag": None if self._tag is None else str(self._tag),
            "flags": launch.flags,
            "files": {role: self._contents(load) for role, load in launch.loads.items()},
            "reloads": [self._contents(load) for load in reloads],
            "version": self._weights.version,
            "name": self._name_in(doubt),
        }

    def _migrate(self, identity: str, common: dict[str, object]) -> dict[str | None, str] | None:
        if not (vouched := migration.vouched_identities()):
            return None
        problem = f"{migration.VARIABLE} does not have this identity"
        if identity in vouched:
            try:
                former = migration.former_fingerprints(self._launch, common, self._weights.version)
            except (OSError, ValueError) as error:
                problem = str(error)
            else:
                self._say(logging.INFO, "objects keep the names that release 0.1 gave them.")
                return former
        self._say(logging.WARNING, f"the objects of release 0.1 are not used: {problem}.")
        return None

    def _contents(self, load: Load) -> object:
        digests = {name: self._digests.found.get(file) for name, file in load.files.items()}
        place = load.source[:2] if self._doubt(load) else ()  # which is then all that is known
        return load.format, digests, *place

    def _doubt(self, load: Load) -> str | None:
        faults = map(self._digests.faults.get, load.files.values())
        return load.doubt or next(filter(None, faults), None)

    def _name_in(self, doubt: str | None) -> object:
        """The operator's name, as long as a version tells these weights from this run's others."""
        if doubt is None:
            return None
        name, (version, update, _) = read_variables().weights_name, self._weights
        if name and weights.history().versions[version] == update:
            return name
        remedy = (
            "Give each update a weight_version that is new"
            if name
            else f"To share, give these weights a name that no others have in {NAME_VARIABLE}"
        )
        self._say(
            logging.WARNING,
            "this server shares nothing in storage with others, or with its next start. Its weights"
            f" cannot be identified: {doubt}. {remedy}.",
        )
        return [self._run, update]

    def _say(self, level: int, message: str) -> None:
        if self._leads or level > logging.INFO:
            logger.log(level, "unified-cache: %s", message)
