"""Whether a server would start with this cache, and the pools that it would have."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from unified_cache.engine.flags import POLICY_VARIABLE
from unified_cache.launch.dry_run import with_config_file, without_dynamos_flags
from unified_cache.launch.facts import Facts, read_facts
from unified_cache.launch.features import UNTESTED, Feature, other_hardware
from unified_cache.launch.line import DYNAMO, Line, RefusedError, assumed_gpu
from unified_cache.launch.pool_sizes import pools_and_choice, server_pools
from unified_cache.names import BACKEND, OWN_POLICIES
from unified_cache.sizing.choice import Choice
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
    found = Findings(memory)
    line = with_config_file(line)
    if DYNAMO in line.command:
        line = _under_dynamo(line, found)
    reasons: list[str] = []
    try:
        found.facts = facts = read_facts(line.flags, reasons)
    except RefusedError as refusal:
        found.reasons += dict.fromkeys(reasons + refusal.reasons)
        return found
    found.reasons += reasons + facts.late_reasons
    on_sizes = list(_sizes(line, facts, found))
    found.notes += _notes(facts, found.pools.get(BACKEND)) + on_sizes
    if hardware := other_hardware(line):
        features = hardware, *(feature.name for feature in facts.features)
        found.facts = replace(facts, features=[Feature(name, UNTESTED) for name in features])
        found.notes.append(
            f"Nothing was tested for {hardware}, and SGLang's defaults and refusals differ there."
            f" These are those for the {assumed_gpu.get().name}."
        )
    return found


def _under_dynamo(line: Line, found: Findings) -> Line:
    if (policy := line.value_of("--radix-eviction-policy")) in OWN_POLICIES:
        found.reasons.append(
            f"Dynamo reads the flags before this cache has added the policy {policy}. Remove"
            f" --radix-eviction-policy, and set {POLICY_VARIABLE}={policy}."
        )
    line, others = without_dynamos_flags(line)
    if others:
        found.notes.append(f"These flags are not SGLang's, and went unchecked: {' '.join(others)}.")
    return line


def _sizes(line: Line, facts: Facts, found: Findings) -> Iterator[str]:
    """Add the pools, or why there would be none. Yields the notes on them."""
    if (memory := found.memory) is None and found.reasons:
        return
    try:
        ours, choice = pools_and_choice(line.flags, BACKEND, memory or assumed_gpu.get().gib << 30)
    except RefusedError as refusal:
        found.reasons = list(dict.fromkeys(found.reasons + refusal.reasons))
    else:
        if memory is not None:
            found.pools[BACKEND] = ours
        yield from _why_stocks(facts, choice, memory is not None)
    if memory is None:
        return
    try:
        found.pools[STOCK] = stock = server_pools(line.flags, None, memory)
    except RefusedError as refusal:
        if not found.reasons:
            yield f"With stock's cache, {refusal}"
        return
    if BACKEND in found.pools and (room := found.pools[BACKEND].room) < stock.room:
        yield (
            f"Warning: this line has room for {room:,} running requests, and with stock's cache for"
            f" {stock.room:,}. If you run more at once, set --max-running-requests, which costs"
            " some hits."
        )


def _why_stocks(facts: Facts, choice: Choice | None, has_memory: bool) -> Iterator[str]:
    if facts.is_shared or facts.policy is None:
        return
    if facts.has_one_pool:
        yield from ["The model has only one pool, which keeps stock's size."] * has_memory
    elif choice and choice.left and (has_memory or choice.stock is None):
        what = (
            "The cache sizes the pools, but" if choice.ratios else "The pools keep stock's sizes:"
        )
        yield f"{what} {'; '.join(choice.left)}."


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
