"""`unified-cache plan`: put the question, show progress, and print the answer."""

import json
import sys
import textwrap
import time
import warnings
from contextlib import redirect_stdout
from itertools import count
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from unified_cache.plan import wording
from unified_cache.plan.excerpt import MOST_REQUESTS, excerpt
from unified_cache.plan.launch import Launch
from unified_cache.plan.result import Plan, Trial
from unified_cache.plan.splits import Split
from unified_cache.replay.settings import Settings
from unified_cache.tools.plan_options import PlanOptions
from unified_cache.tools.terminal import waiting
from unified_cache.tools.trace_options import load_workload
from unified_cache.traces.workload import Workload

_WIDTH = 96


def run_plan(options: PlanOptions) -> None:
    report = options["report"]
    trace = Path(options["trace"])
    if report and report.exists() and trace.exists() and report.samefile(trace):
        raise ValueError("--report names the trace. Choose another file.")
    # SGLang's imports warn about a missing GPU, and standard output is for the plan alone.
    with warnings.catch_warnings(action="ignore"), redirect_stdout(sys.stderr):
        plan = _make(options)
    if options["as_json"]:
        print(json.dumps(plan.as_json(), indent=2))
    else:
        _print(plan)
    if report:
        from unified_cache.plan.report import render

        try:
            report.write_text(render(plan), encoding="utf-8")
        except OSError as error:
            raise ValueError(f"cannot write {report}: {error.strerror}.") from None


def _make(options: PlanOptions) -> Plan:
    deadline = time.monotonic() + 60 * options["minutes"]
    serving = Settings(
        page=options["page"],
        chunk=options["chunk"],
        max_running=options["concurrency"],
        strategy=options["mamba_radix_cache_strategy"],
    )
    if serving.chunk % serving.page:
        raise ValueError("SGLang needs --chunk to be a multiple of --page.")
    if options["requests"]:
        read = played = load_workload(options)
    else:
        read = load_workload(options, default_limit=MOST_REQUESTS + 1)
        played = excerpt(read, serving)
    notes = _check_excerpt(read, played, options["warmup"])
    with waiting("Loading SGLang"):
        from unified_cache.plan.planner import Question, make_plan
    question = Question(
        trace=options["trace"],
        workload=played,
        warmup=options["warmup"],
        longest=read.longest,
        launch=Launch(
            model=options["model"],
            tp=options["tp"],
            dtype=options["dtype"],
            kv_cache_dtype=options["kv_cache_dtype"],
            mamba_ssm_dtype=options["mamba_ssm_dtype"],
            trust_remote_code=options["trust_remote_code"],
        ),
        memory=options["memory"],
        serving=serving,
        curve=options["report"] is not None,
        processes=options["jobs"],
        deadline=deadline,
        notes=notes,
    )
    numbers = count(1)

    def done(job: tuple[Settings, Split], trial: Trial) -> None:
        cache, split = job
        pools = ", ".join(
            f"{size:,} {name}"
            for size, name in zip(split[:3], ("FULL", "SWA", "states"), strict=True)
            if size
        )
        print(f"Replay {next(numbers)}: {cache.backend or 'stock'} with {pools}: {trial.shown}")

    print(f"Replaying {len(played):,} requests for each split")
    return make_plan(question, done)


def _check_excerpt(read: Workload, played: Workload, warmup: int) -> list[str]:
    is_cut = len(played) < len(read)
    if warmup >= len(played):
        advice = "Lower it, or play more with --requests." if is_cut else "Leave some to count."
        raise ValueError(f"the warm-up is {warmup:,} of {len(played):,} requests. {advice}")
    note = f"To save time, only the first {len(played):,} requests were played. See --requests."
    return [note] * is_cut


def _print(plan: Plan) -> None:
    for name, text in wording.summary(plan):
        print(f"{name:9}{text}")
    print()
    table = Table("Cache", "Split", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    headings = wording.pool_headings(plan.costs)
    for heading in (*headings, "Hit rate"):
        table.add_column(heading, justify="right")
    for cache, split, trial in plan.comparison():
        table.add_row(cache, split, *wording.pool_cells(plan.costs, trial.split), trial.shown)
    table.add_row("ceiling", "", *[""] * len(headings), f"{plan.ceiling:.1%}")
    Console(markup=False, highlight=False, width=_WIDTH).print(table)
    print("\nGive SGLang these flags:\n")
    print(" \\\n".join(f"  {line}" for line in wording.flag_lines(plan, _WIDTH - 4)))
    if plan.notes:
        print("", *(textwrap.fill(note, _WIDTH) for note in plan.notes), sep="\n")
