"""A base for policies that go by how often a snapshot has been restored."""

from unified_cache.core.attempt import Attempt
from unified_cache.core.node import Node
from unified_cache.core.policies.base import Policy
from unified_cache.core.tier import Tier


class CountsRestores(Policy):
    """A subclass that overrides one of these methods calls it too."""

    def __init__(self) -> None:
        self._restores: dict[Node, int] = {}

    def restores(self, node: Node) -> int:
        """Since the snapshot was taken."""
        return self._restores.get(node, 0)

    def admitted(self, attempt: Attempt, node: Node) -> None:
        self._restores[node] = self.restores(node) + 1

    def stored(self, attempt: Attempt, node: Node) -> None:
        self._restores.pop(node, None)

    def copied(self, tier: Tier, copy: Node, original: Node) -> None:
        self._restores[copy] = max(self.restores(copy), self.restores(original))

    def retiring(self, node: Node) -> None:
        self._restores.pop(node, None)
