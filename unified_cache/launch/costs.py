"""What a model's cache costs. Importing this does not import SGLang."""

from dataclasses import dataclass

from unified_cache.replay.settings import PURE_SWA, STATES_PER_REQUEST
from unified_cache.sizing.rule import Sizes


@dataclass(frozen=True, kw_only=True)
class Costs:
    """Bytes on one GPU, over all layers, and what else the model's config settles."""

    full_token: int
    swa_token: int = 0
    state: int = 0
    window: int = 0
    context: int
    states_per_request: int = STATES_PER_REQUEST

    @property
    def slot_bytes(self) -> Sizes:
        return Sizes(self.full_token, self.swa_token, self.state)

    @property
    def shape(self) -> str:
        if not self.full_token:
            return PURE_SWA
        kinds = ["swa"] * bool(self.swa_token) + ["mamba"] * bool(self.state)
        return "+".join(kinds) or "full"

    @property
    def has_one_pool(self) -> bool:
        return self.shape in ("full", PURE_SWA)
