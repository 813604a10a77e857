"""`unified-cache check`: print what `launch.check` finds out about a launch line.

Modules that import SGLang are imported late, so that --help and bad input need no wait.
"""

import json
import sys
from importlib.metadata import version
from typing import TYPE_CHECKING

import click

from unified_cache.engine import patching
from unified_cache.launch.line import Line, assumed_gpu
from unified_cache.names import BACKEND
from unified_cache.tools.shared_options import gpu_option, memory_option
from unified_cache.tools.terminal import (
    paragraph,
    print_table,
    reporting_errors,
    sglang_kept_quiet,
    waiting,
)
from unified_cache.traces.trace import printable

if TYPE_CHECKING:
    from unified_cache.launch.check import Findings
    from unified_cache.launch.facts import Facts
    from unified_cache.sizing.rule import ServerPools


FORMAT_VERSION = 1
_ON_A_CPU = "Each feature was tested on a CPU, and not in every combination. None has run on a GPU."


@click.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
@memory_option(required=False)
@gpu_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of the tables.")
@click.argument("words", nargs=-1, required=True, type=click.UNPROCESSED, metavar="-- LAUNCH_LINE")
def check(memory: int | None, as_json: bool, words: tuple[str, ...]) -> None:
    """Say whether a server would start with this cache and LAUNCH_LINE, and what its cache needs.

    LAUNCH_LINE is SGLang's flags, alone or after `python -m sglang.launch_server`, `sglang serve`
    or `python -m dynamo.sglang`. Only the model's config is read: it needs no weights and no GPU.

    Exits with 0 if the line works, with 1 if it is refused, and with 2 on bad input.
    """
    with reporting_errors():
        line = Line.parse(words)
        with sglang_kept_quiet(), patching.environment(line.variables):
            with waiting("Loading SGLang"):
                from unified_cache.launch.check import check_line
            findings = check_line(line, memory)
    if as_json:
        print(json.dumps(_as_dict(findings), indent=2))
    else:
        _print_findings(findings)
    sys.exit(1 if findings.reasons else 0)


def _as_dict(findings: "Findings") -> dict[str, object]:
    """What --json prints."""
    import sglang

    from unified_cache.launch.check import STOCK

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
            "window": facts.needs.window or None,
            "context": facts.needs.context,
        },
        "bytes": facts
        and {
            "memory": findings.memory,
            "full_token": facts.needs.slot_bytes.tokens,
            "swa_token": facts.needs.slot_bytes.window_tokens,
            "window": facts.needs.slot_bytes.window_tokens * facts.needs.window,
            "state": facts.needs.slot_bytes.states,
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


def _pools(facts: "Facts", pools: "ServerPools | None") -> dict[str, object] | None:
    """A pool that the model does not have costs nothing, and its size is None."""
    if pools is None:
        return None
    priced = zip(pools.sizes._asdict().items(), facts.needs.slot_bytes, strict=True)
    sizes = {name: size if price else None for (name, size), price in priced}
    running = {"running_requests": pools.room, "max_running_requests": pools.rows}
    return {**sizes, **running, "shared": pools.is_shared}


def _print_findings(findings: "Findings") -> None:
    import sglang

    from unified_cache.launch.features import IN_PROCESS, SERVER, UNTESTED
    from unified_cache.plan.units import pool_cells, pool_headings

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
            [name, *pool_cells(facts.needs.slot_bytes, sizes, is_shared), f"{room:,}"]
            for name, (sizes, _, room, is_shared) in findings.pools.items()
        )
        print_table(["Cache"], [*pool_headings(facts.needs.slot_bytes), "Running requests"], rows)
    said = {SERVER: "tested on a server", IN_PROCESS: "tested in process", UNTESTED: "untested"}
    features = ([printable(name), said[evidence]] for name, evidence in facts.features)
    print_table(["Feature", "Evidence"], [], features)
    print("", *map(paragraph, [_ON_A_CPU, *findings.notes]), sep="\n")


def _summary(facts: "Facts", memory: int | None) -> list[tuple[str, str]]:
    from unified_cache.plan.units import format_bytes, prices

    needs = facts.needs
    kinds = "full attention", f"with a window of {needs.window:,} tokens", "recurrent"
    layers = (f"{count} {kind}" for count, kind in zip(facts.layers, kinds, strict=True) if count)
    window_bytes = needs.slot_bytes.window_tokens * needs.window
    window = f", {format_bytes(window_bytes)} per window" * bool(needs.window)
    chunks = f"chunks of {facts.chunk:,}" if facts.chunk else "no chunked prefill"
    return [
        ("Model", f"{facts.given.model_path} ({facts.architecture})"),
        ("Layers", ", ".join(layers)),
        ("Each GPU", prices(needs.slot_bytes) + window),
        ("Settings", f"policy {facts.policy}, KV in {facts.kv_dtype}, page {facts.page}, {chunks}"),
        *([("Memory", f"{format_bytes(memory)} for the pools, on each GPU")] if memory else []),
    ]
