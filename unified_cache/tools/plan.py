"""`unified-cache plan`: hand a trace and a launch line to `plan.planner`, and print its answer."""

import json
import os
import time
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import click

from unified_cache.engine import patching
from unified_cache.launch.line import Line
from unified_cache.replay.step_times import NoStepTimesError
from unified_cache.replay.traffic import MOST_REQUESTS, excerpt, one_replica, usual_concurrency
from unified_cache.tools.shared_options import (
    TraceOptions,
    WithLaunchLine,
    count_option,
    gpu_option,
    is_given,
    launch_line,
    load_workload,
    memory_option,
    trace_options,
)
from unified_cache.tools.terminal import (
    WIDTH,
    paragraph,
    print_table,
    reporting_errors,
    sglang_kept_quiet,
    waiting,
)
from unified_cache.tools.timing_options import (
    TimingOptions,
    amount_option,
    check_timing,
    step_times,
    timing_options,
)
from unified_cache.traces.trace import printable
from unified_cache.traces.workload import Workload

if TYPE_CHECKING:
    from unified_cache.plan.capacity import Run
    from unified_cache.plan.result import Plan
    from unified_cache.plan.trials import Candidate, Trial


class _Options(TraceOptions, TimingOptions):
    ttft: float
    memory: int
    concurrency: int | None
    jobs: int
    minutes: int
    report: Path | None
    as_json: bool


def _check_report(
    _context: click.Context, _option: click.Parameter, path: Path | None
) -> Path | None:
    """Refuse a --report that cannot be written now, and not after minutes of replays."""
    if path is None:
        return None
    if path.is_dir() or not path.parent.is_dir():
        raise click.BadParameter("name a file in a folder that exists.")
    if not path.exists() and not os.access(path.parent, os.W_OK):
        raise click.BadParameter("its folder is not writable.")
    return path


@click.command(cls=WithLaunchLine)
@memory_option(required=True)
@gpu_option
@count_option(
    "--concurrency",
    "Your peak of requests in flight. Only with it may a plan run fewer at once than the line does."
    " Default: the peak of a recording, or else 8.",
)
@amount_option("--ttft", "SECONDS", "The time within which 90% of first tokens must come.", 10)
@timing_options(
    sessions="Count the GPUs for so many conversations at once.",
    rate="Count the GPUs for so many requests a second.",
    most_sessions=None,
)
@trace_options
@count_option("--jobs", "Replays at once.", 2)
@count_option("--minutes", "Try fewer splits rather than take longer than this.", 10)
@click.option(
    "--report",
    type=click.Path(dir_okay=False, writable=True, readable=False, path_type=Path),
    metavar="FILE",
    callback=_check_report,
    help="Also write an HTML page, with throughput against load and hit rate against memory.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of the table.")
def plan(**options: Unpack[_Options]) -> None:
    """Say how much load the launch line after -- carries on TRACE, with this cache and stock's.
    Then replay it on other ways to divide --memory. Say what to change, and what that saves.

    It needs no weights and no GPU. Of a long trace only the start is played, unless --requests
    asks for more.

    Exits with 2 if the trace, the model or a setting is at fault.
    """
    with reporting_errors():
        if (line := launch_line()) is None:
            raise ValueError("give a launch line after --, with at least --model-path.")
        check_timing(options)
        _run(line, options)


def _run(line: Line, options: _Options) -> None:
    report = options["report"]
    traces = filter(Path.exists, map(Path, options["trace_paths"]))
    if report and report.exists() and any(map(report.samefile, traces)):
        raise ValueError("--report names the trace. Choose another file.")
    with sglang_kept_quiet(), patching.environment(line.variables):
        plan = _search(line, options)
    if options["as_json"]:
        print(json.dumps(plan.as_json(), indent=2))
    else:
        _print(plan)
    if report:
        from unified_cache.plan.result import render

        try:
            report.write_text(render(plan), encoding="utf-8")
        except OSError as error:
            raise ValueError(f"cannot write {report}: {error.strerror}.") from None


def _search(line: Line, options: _Options) -> "Plan":
    deadline = time.monotonic() + 60 * options["minutes"]
    with waiting("Loading SGLang"):
        from unified_cache.launch.dry_run import with_config_file
        from unified_cache.launch.facts import read_facts
        from unified_cache.plan.capacity import PERCENTILE, Demand, shown
        from unified_cache.plan.planner import Question, make_plan
        from unified_cache.plan.trials import Traffic
    line = with_config_file(line)
    facts = read_facts(line.flags)
    read = load_workload(options, default_limit=(MOST_REQUESTS + 1) * facts.replicas)
    asked = options["concurrency"] or usual_concurrency(read)
    seen, concurrency, notes = one_replica(read, asked, facts.replicas)
    played = seen if options["requests"] else excerpt(seen, facts.chunk or seen.longest)
    notes = _check_excerpt(seen, played, options["warmup"]) + notes
    demand, untimed = None, []
    try:
        times = step_times(options, line.flags)
        demand = Demand(options["ttft"], times, options["sessions"], options["rate"])
    except NoStepTimesError as error:
        if any(map(is_given, ("ttft", "sessions", "rate"))):
            raise
        untimed.append(f"The load that this line carries is not known: {error}")
    question = Question(
        trace=options["trace"],
        traffic=Traffic(played, options["warmup"], concurrency),
        names_concurrency=options["concurrency"] is not None,
        longest=read.longest,
        line=line,
        facts=facts,
        memory=options["memory"],
        curve=options["report"] is not None,
        processes=options["jobs"],
        deadline=deadline,
        notes=notes,
        demand=demand,
    )
    numbers = count(1)

    def done(trial: "Trial") -> None:
        pools = "shared memory" if trial.is_shared else str(trial.split.sizes) or "no pools"
        if limit := trial.candidate.limit:
            pools += f", at most {limit:,} running"
        print(f"Replay {next(numbers)}: {trial.candidate.cache} with {pools}: {trial.shown}")

    def timed(candidate: "Candidate", run: "Run") -> None:
        figure = (
            f"{run.timing.ttft(PERCENTILE):,.2f} s to the first token" if run.timing else "fails"
        )
        print(f"Replay {next(numbers)}: {candidate.cache} at a load of {shown(run.load)}: {figure}")

    print(f"Replaying {len(played):,} requests for each launch line")
    plan = make_plan(question, done, timed)
    return replace(plan, notes=[*plan.notes, *untimed])


def _check_excerpt(read: Workload, played: Workload, warmup: int) -> list[str]:
    """Refuse a warm-up that leaves nothing to count. Return a note if the trace was cut."""
    is_cut = len(played) < len(read)
    if warmup >= len(played):
        advice = "Lower it, or play more with --requests." if is_cut else "Leave some to count."
        raise ValueError(f"the warm-up is {warmup:,} of {len(played):,} requests. {advice}")
    note = f"To save time, only the first {len(played):,} requests were played. See --requests."
    return [note] * is_cut


def _print(plan: "Plan") -> None:
    from unified_cache.plan.result import cells, headings, summary

    if plan.capacity is not None:
        print(paragraph(" ".join(plan.capacity.sentences())), end="\n\n")
    print(paragraph(" ".join(plan.verdict.sentences)), end="\n\n")
    print(*map(printable, plan.line.for_shell(WIDTH - 2).splitlines()), "", sep="\n")
    for name, text in summary(plan):
        print(f"{name:9}{text}")
    columns = headings(plan)
    rows = [[each.candidate.cache, name, *cells(plan, each)] for name, each in plan.rows]
    rows.append(["ceiling", *[""] * len(columns), f"{plan.ceiling:.1%}"])
    print_table(["Cache", "Sizes"], columns, rows)
    if plan.notes:
        print("", *map(paragraph, plan.notes), sep="\n")
