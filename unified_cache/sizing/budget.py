"""Asks SGLang's own code what a memory budget buys, and builds nothing."""

from bisect import bisect_left
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager, nullcontext

from sglang.srt.configs.model_config import AttentionArch, ModelConfig
from sglang.srt.environ import envs
from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
from sglang.srt.model_executor.pool_configurator import (
    DefaultPoolConfigurator,
    DSV4PoolConfigurator,
    HybridSWAPoolConfigurator,
    compute_swa_request_cap,
    create_memory_pool_configurator,
)
from sglang.srt.runtime_context import (
    get_parallel,
    get_schedule,
    get_spec,
    max_prefill_buffer_tokens,
)

from unified_cache.engine.patching import environment, quietly
from unified_cache.sizing.rule import Needs, Sizes

WINDOW_RATIO, STATE_RATIO = "swa_full_tokens_ratio", "mamba_full_memory_ratio"
GIB = 1 << 30
_STEPS = 100_000  # so that a ratio is a short decimal, which an operator can type
_EARLY_UNLOCK = envs.SGLANG_OPT_MAMBA_SKIP_DECODE_LOCK
_LARGEST = {WINDOW_RATIO: 1, STATE_RATIO: 100}
# The scheduler plans one chunk while the one before it runs.
CHUNKS_IN_FLIGHT = 2

Ratios = Mapping[str, float]
"""Fields of SGLang's `ServerArgs`."""


class Budget:
    """Only SGLang's two ratios are ever changed, so it still charges drafts and scratch space.

    If the policy `unlocks_states` early, a state pool that we size is counted as SGLang counts it
    for its own early unlocking: one state fewer for each running request.
    """

    def __init__(
        self, configurator: KVCacheConfigurator, memory: float, unlocks_states: bool
    ) -> None:
        self._unlocks_states = unlocks_states and not _EARLY_UNLOCK.is_set()
        self._configurator = configurator
        self._memory = memory
        self._has_state = configurator.mambaish_config is not None

    def variables(self, ratios: Container[str]) -> dict[str, str]:
        """Those of SGLang's that go with these ratios."""
        return {_EARLY_UNLOCK.name: "1"} if self._unlocks_states and STATE_RATIO in ratios else {}

    def sizes(self, ratios: Ratios) -> Sizes:
        with self._on_trial(ratios) as rest:
            pools = create_memory_pool_configurator(self._configurator)
            config = pools.calculate_pool_sizes(rest, get_schedule().page_size)
            window_tokens = config.swa_max_total_num_tokens or 0
            return Sizes(config.max_total_num_tokens, window_tokens, self._states())

    def rows(self, ratios: Ratios) -> int:
        """The most requests that SGLang would run at once."""
        tokens = self.sizes(ratios).tokens
        with self._on_trial(ratios):
            return self._configurator.resolve_max_num_reqs(tokens)

    def ratio_for(self, field: str, size: int, others: Ratios) -> float:
        """The least value of a ratio that gives its pool `size`."""

        def is_enough(steps: int) -> bool:
            ratios = {**others, field: steps / _STEPS}
            try:
                if field == WINDOW_RATIO:
                    return self.sizes(ratios).window_tokens >= size
                with self._on_trial(ratios):
                    return self._states() >= size
            except (RuntimeError, ValueError):  # SGLang refuses a pool that can serve nothing
                return False

        return bisect_left(range(_LARGEST[field] * _STEPS), True, 1, key=is_enough) / _STEPS

    def _states(self) -> int:
        return get_schedule().max_mamba_cache_size if self._has_state else 0

    @contextmanager
    def _on_trial(self, ratios: Ratios) -> Iterator[int]:
        """Yield the bytes that the states leave. SGLang notes their number in its settings."""
        schedule = get_schedule()
        states = schedule.max_mamba_cache_size
        with (
            quietly(),
            environment(variables) if (variables := self.variables(ratios)) else nullcontext(),
            schedule.override(max_mamba_cache_size=states, **ratios),
        ):
            rest = self._memory / GIB
            if self._has_state:
                rest = self._configurator._handle_max_mamba_cache(rest)
            yield int(rest * GIB)


def has_plain_pools(configurator: KVCacheConfigurator) -> bool:
    """False for compressed KV, as in DeepSeek V4, which has rules of its own."""
    pools = create_memory_pool_configurator(configurator)
    return isinstance(pools, DefaultPoolConfigurator | HybridSWAPoolConfigurator)


def undercharges_draft(configurator: KVCacheConfigurator) -> bool:
    """A draft model has a slot for each FULL token, and SGLang may price it as the target's."""
    draft, speculation = (
        configurator.spec_aux_config.draft_model_config,
        configurator.spec_algorithm,
    )
    if draft is None or speculation.is_dflash_family():
        return False
    own_dtype = get_spec().speculative_draft_kv_cache_dtype is not None
    if own_dtype and configurator.kv_cache_dtype.itemsize < draft.dtype.itemsize:
        return True
    return _kv_width(draft) > _kv_width(configurator.model_config)


def _kv_width(model: ModelConfig) -> int:
    """Numbers per token and layer, on one GPU."""
    if model.attention_arch == AttentionArch.MLA:
        return model.kv_lora_rank + model.qk_rope_head_dim
    return model.get_num_kv_heads(get_parallel().attn_tp_size) * (model.head_dim + model.v_head_dim)


def slot_bytes_of(configurator: KVCacheConfigurator) -> Sizes:
    pools, recurrent = create_memory_pool_configurator(configurator), configurator.mambaish_config
    state = recurrent.mamba2_cache_params.mamba_cache_per_req if recurrent else 0
    if recurrent and configurator.pp_size > 1:
        layers, stage = recurrent.mamba2_cache_params.layers, configurator.layer_info
        here = sum(stage.start_layer <= layer < stage.end_layer for layer in layers)
        state = state * max(here, 1) // len(layers)
    if isinstance(pools, HybridSWAPoolConfigurator):
        return Sizes(int(pools._full_cell_bytes()), int(pools._swa_cell_bytes()), int(state))
    if isinstance(pools, DSV4PoolConfigurator):
        # Unless the window pool has a size of its own, a FULL token's price includes its share.
        window, is_fixed = (
            pools.bytes_per_swa_token,
            pools._unified or pools.swa_cap_tokens is not None,
        )
        full = pools.bytes_per_full_token - (0 if is_fixed else pools.swa_ratio * window)
        return Sizes(round(full), round(window))
    return Sizes(int(pools._cell_size), 0, int(state))


def needs_of(configurator: KVCacheConfigurator) -> Needs:
    model, page = configurator.model_config, configurator.page_size
    has_state, window, most = configurator.mambaish_config is not None, 0, 0
    if configurator.is_hybrid_swa:
        # Most models report their window without the token that is being computed.
        window = max(configurator.sliding_window_size, model.sliding_window_size or 0)
        one, two = (
            compute_swa_request_cap(
                page_size=page, window=window, attn_dp_size=1, max_running_requests=requests
            )
            for requests in (1, 2)
        )
        most = two - one
    return Needs(
        slot_bytes=slot_bytes_of(configurator),
        context=model.context_len,
        window=window,
        usual_window_tokens=most and most - 2 * page,  # a request seldom wastes both end pages
        most_window_tokens=most,
        prefill_tokens=most and CHUNKS_IN_FLIGHT * max_prefill_buffer_tokens(),
        states_per_request=configurator._calculate_mamba_ratio() if has_state else 0,
    )
