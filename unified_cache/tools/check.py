"""What `unified-cache check` prints."""

from importlib.metadata import version

import sglang

from unified_cache.launch.check import STOCK, Findings
from unified_cache.launch.facts import Facts
from unified_cache.launch.features import IN_PROCESS, SERVER, UNTESTED
from unified_cache.launch.gpus import assumed_gpu
from unified_cache.launch.pools import ServerPools
from unified_cache.names import BACKEND
from unified_cache.plan import wording
from unified_cache.plan.sizes import format_bytes
from unified_cache.tools.terminal import paragraph, print_table
from unified_cache.traces.trace import printable

FORMAT_VERSION = 1
_EVIDENCE = {SERVER: "tested on a server", IN_PROCESS: "tested in process", UNTESTED: "untested"}
_ON_A_CPU = "Each feature was tested on a CPU, and not in every combination. None has run on a GPU."


def as_dict(findings: Findings) -> dict[str, object]:
    facts, pools = findings.facts, None
    if facts is not None and findings.memory is not None:
        pools = {name: _pools(facts, findings.pools.get(name)) for name in (BACKEND, STOCK)}
    return {
        "format_version": FORMAT_VERSION,
        "versions": {"sglang": sglang.__version__, BACKEND: version("sglang-unified-cache")},
        "verdict": "refused" if findings.reasons else "works",
        "reasons": findings.reasons,
        "pools": pools,
        "gpu": assumed_gpu.get().name,
        "model": facts
        and {
            "model": facts.given.model_path,
            "architecture": facts.architecture,
            "layers": facts.layers._asdict(),
            "window": facts.costs.window or None,
            "context": facts.costs.context,
        },
        "bytes": facts
        and {
            "memory": findings.memory,
            "full_token": facts.costs.full_token,
            "swa_token": facts.costs.swa_token,
            "window": facts.costs.swa_token * facts.costs.window,
            "state": facts.costs.state,
        },
        "settings": facts
        and {
            "policy": facts.policy,
            "page": facts.page,
            "chunk": facts.chunk,
            "kv_cache_dtype": facts.kv_dtype,
            "replicas": facts.replicas,
            "shared": facts.is_shared,
        },
        "features": [feature._asdict() for feature in facts.features] if facts else [],
        "notes": findings.notes,
    }


def _pools(facts: Facts, pools: ServerPools | None) -> dict[str, object] | None:
    if pools is None:
        return None
    priced = zip(pools.sizes._asdict().items(), facts.costs.slot_bytes, strict=True)
    sizes = {name: size if price else None for (name, size), price in priced}
    return {**sizes, "running_requests": pools.room, "max_running_requests": pools.rows}


def print_findings(findings: Findings) -> None:
    verdict = "is refused" if findings.reasons else "works"
    where = f"SGLang {sglang.__version__}, for the {assumed_gpu.get().name}"
    print(f"This launch line {verdict} with {BACKEND} on {where}.")
    for reason in findings.reasons:
        print(f"- {printable(reason)}")
    if (facts := findings.facts) is None:
        return
    print()
    for name, text in _summary(facts, findings.memory):
        print(paragraph(text, f"{name:10}"))
    if findings.pools:
        rows = (
            [name, *wording.pool_cells(facts.costs, sizes, facts.is_shared), f"{room:,}"]
            for name, (sizes, _, room) in findings.pools.items()
        )
        print_table(["Cache"], [*wording.pool_headings(facts.costs), "Running requests"], rows)
    features = ([printable(name), _EVIDENCE[evidence]] for name, evidence in facts.features)
    print_table(["Feature", "Evidence"], [], features)
    print("", *map(paragraph, [_ON_A_CPU, *findings.notes]), sep="\n")


def _summary(facts: Facts, memory: int | None) -> list[tuple[str, str]]:
    costs = facts.costs
    kinds = "full attention", f"with a window of {costs.window:,} tokens", "recurrent"
    layers = (f"{count} {kind}" for count, kind in zip(facts.layers, kinds, strict=True) if count)
    window = f", {format_bytes(costs.swa_token * costs.window)} per window" * bool(costs.window)
    chunks = f"chunks of {facts.chunk:,}" if facts.chunk else "no chunked prefill"
    return [
        ("Model", f"{facts.given.model_path} ({facts.architecture})"),
        ("Layers", ", ".join(layers)),
        ("Each GPU", wording.prices(costs) + window),
        ("Settings", f"policy {facts.policy}, KV in {facts.kv_dtype}, page {facts.page}, {chunks}"),
        *([("Memory", f"{format_bytes(memory)} for the pools, on each GPU")] if memory else []),
    ]
