"""Whether a server would start with this cache, and the pools that it would have."""

from dataclasses import dataclass, field

from unified_cache.launch.dry_run import with_config_file
from unified_cache.launch.facts import Facts, read_facts
from unified_cache.launch.line import Line, RefusedError
from unified_cache.launch.pool_sizes import reasons_at_any_size, server_pools
from unified_cache.names import BACKEND
from unified_cache.sizing.rule import ServerPools
from unified_cache.sizing.sharing import SHARED_FLAG

STOCK = "stock"


@dataclass
class Findings:
    memory: int | None
    reasons: list[str] = field(default_factory=list)
    """Empty if the line works."""
    facts: Facts | None = None
    """None if the line is refused before the model is known."""
    pools: dict[str, ServerPools] = field(default_factory=dict)
    """For each cache with which a server would start."""
    notes: list[str] = field(default_factory=list)


def check_line(line: Line, memory: int | None) -> Findings:
    """Raises LaunchError for what cannot be read."""
    flags, found = with_config_file(line).flags, Findings(memory)
    try:
        found.facts = facts = read_facts(flags, found.reasons)
    except RefusedError as refusal:
        found.reasons = list(dict.fromkeys(found.reasons + refusal.reasons))
        return found
    found.reasons += facts.late_reasons
    if memory is None and not found.reasons:
        found.reasons = reasons_at_any_size(flags, BACKEND)
    for name, cache in ((BACKEND, BACKEND), (STOCK, None)):
        try:
            if memory is not None:
                found.pools[name] = server_pools(flags, cache, memory)
        except RefusedError as refusal:
            if cache:
                found.reasons = list(dict.fromkeys(found.reasons + refusal.reasons))
            elif not found.reasons:
                found.notes.append(f"With stock's cache, {refusal}")
    found.notes += _notes(facts, found.pools.get(BACKEND))
    return found


def _notes(facts: Facts, pools: ServerPools | None) -> list[str]:
    notes = list(facts.warnings)
    if facts.given.radix_cache_backend != BACKEND:
        notes.append(f"The line was checked with --radix-cache-backend {BACKEND}. Add that.")
    if facts.policy is None:
        notes.append("This line has no prefix cache: SGLang turns it off, and nothing will hit.")
    if sharing := str(facts.sharing):
        may_add = facts.may_share and not facts.late_reasons
        notes.append(sharing + f" SGLang would accept {SHARED_FLAG}, which hits more." * may_add)
    if facts.replicas > 1:
        notes.append(f"Each of the {facts.replicas} replicas has pools and a cache of its own.")
    if pools and not facts.is_shared and 0 < pools.sizes.tokens < facts.needs.context:
        notes.append(
            f"A request can have at most {pools.sizes.tokens:,} tokens, though the model's context"
            f" is {facts.needs.context:,}."
        )
    return notes
