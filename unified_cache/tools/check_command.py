"""The options of `unified-cache check`."""

import json
import sys

import click

from unified_cache.launch.line import Line
from unified_cache.replay.environment import environment
from unified_cache.tools.launch_options import gpu_option, reporting_errors
from unified_cache.tools.trace_options import memory_option


@click.command(
    short_help="Say whether a launch line works, and what pools it gets.",
    context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False},
)
@memory_option(required=False)
@gpu_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of the tables.")
@click.argument("words", nargs=-1, required=True, type=click.UNPROCESSED, metavar="-- LAUNCH_LINE")
def check(memory: int | None, as_json: bool, words: tuple[str, ...]) -> None:
    """Say whether a server would start with this cache and LAUNCH_LINE, and what its cache costs.

    LAUNCH_LINE is SGLang's flags, alone or after `python -m sglang.launch_server` or `sglang
    serve`. Only the model's config is read: it needs no weights and no GPU.

    Exits with 0 if the line works, with 1 if it is refused, and with 2 on bad input.
    """
    from unified_cache.tools.terminal import sglang_kept_quiet, waiting

    with reporting_errors():
        line = Line.parse(words)
        with sglang_kept_quiet(), environment(line.variables):
            with waiting("Loading SGLang"):
                from unified_cache.launch.check import check_line
                from unified_cache.tools.check import as_dict, print_findings
            findings = check_line(line, memory)
    if as_json:
        print(json.dumps(as_dict(findings), indent=2))
    else:
        print_findings(findings)
    sys.exit(1 if findings.reasons else 0)
