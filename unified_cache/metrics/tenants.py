"""Counts for each tenant, under a label that does not give its salt away."""

import hmac
import os
from collections import Counter
from collections.abc import Sequence
from operator import add

from unified_cache.core.eviction.tenants import TenantOf, TenantSizes
from unified_cache.core.tree.tier import Tier
from unified_cache.settings import NO_TENANT, OTHER_TENANTS, read_tenant_names, share_tenant_key

# A series cannot be taken back, so half of the labels are kept for tenants that return.
FIRST_COMERS, MOST_UNNAMED = 32, 64
REQUESTS_OF_A_REGULAR = 16
_MOST_CANDIDATES = 4096
_LABEL_DIGITS = 12


class Tenants:
    """The scheduler counts, and another thread may read."""

    def __init__(self, tenant_of: TenantOf) -> None:
        self.tokens: dict[str, list[int]] = {}
        """By label: the hits, and then the misses for each reason."""
        self._key = os.fsencode(share_tenant_key())
        self._tenant_of = tenant_of
        self._labels = {**read_tenant_names(), "": NO_TENANT}
        self._unnamed = 0
        self._candidates: Counter[str] = Counter()
        self._tiers: Sequence[Tier] = ()

    def watch(self, tiers: Sequence[Tier]) -> None:
        self._tiers = tiers

    def admitted(self, tenant: str, tokens: Sequence[int]) -> None:
        if tenant:
            for tier in self._tiers:
                if tier.tenants is None:  # a server without tenants never pays for them
                    tier.track_tenants(TenantSizes(self._tenant_of, tier.shape.pools))
        label = self._labels.get(tenant) or self._new_label(tenant)
        before = self.tokens.get(label)
        self.tokens[label] = list(tokens if before is None else map(add, before, tokens))

    def slots(self) -> list[dict[str, list[int]]]:
        """For each tier, what each label that has had a request holds of each pool."""
        return [self._slots_in(tier) for tier in self._tiers]

    def _slots_in(self, tier: Tier) -> dict[str, list[int]]:
        rest = [tier.slots_held(pool) for pool in range(tier.shape.pools)]
        by_label = {label: [0] * len(rest) for label in list(self.tokens)}
        if tier.tenants is None:
            return by_label | {NO_TENANT: rest}
        for tenant, label in list(self._labels.items()):
            if label in by_label and (held := tier.tenants.slots.get(tenant)) is not None:
                by_label[label] = list(map(add, by_label[label], held))
        if OTHER_TENANTS in by_label:
            labelled = map(sum, zip(*by_label.values(), strict=True))
            by_label[OTHER_TENANTS] = [max(a - b, 0) for a, b in zip(rest, labelled, strict=True)]
        return by_label

    def _new_label(self, tenant: str) -> str:
        if self._unnamed == MOST_UNNAMED:
            return OTHER_TENANTS
        salt = tenant.encode(errors="surrogatepass")
        label = hmac.digest(self._key, salt, "sha256").hex()[:_LABEL_DIGITS]
        if self._unnamed >= FIRST_COMERS:
            if len(self._candidates) == _MOST_CANDIDATES:
                self._candidates.clear()
            self._candidates[label] += 1
            if self._candidates[label] < REQUESTS_OF_A_REGULAR:
                return OTHER_TENANTS
        self._unnamed += 1
        self._labels[tenant] = label
        return label
