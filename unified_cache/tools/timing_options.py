"""The options of `replay` and `plan` for a simulated clock: the load, and the time of a step."""

import math
from collections.abc import Sequence
from typing import TypedDict

import click

from unified_cache.replay.load import MOST_SESSIONS
from unified_cache.replay.step_times import (
    GIVE_RATES,
    Rates,
    StepTimes,
    kernel_times,
    parse_decode_times,
)
from unified_cache.tools.shared_options import Command, Decorator


class TimingOptions(TypedDict):
    sessions: int | None
    rate: float | None
    prefill_rate: float | None
    decode_ms: dict[int, float] | None


def _check_amount(
    _context: click.Context, _option: click.Parameter, value: float | None
) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise click.BadParameter("give a number above 0.")
    return value


def amount_option(flag: str, unit: str, text: str, default: float | None = None) -> Decorator:
    text += "" if default is None else f" Default: {default:g}."
    return click.option(
        flag, type=float, default=default, metavar=unit, callback=_check_amount, help=text
    )


def _parse_decode_ms(
    _context: click.Context, _option: click.Parameter, text: str | None
) -> dict[int, float] | None:
    try:
        return None if text is None else parse_decode_times(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def timing_options(
    sessions: str, rate: str, most_sessions: int | None = MOST_SESSIONS
) -> Decorator:
    """The first two are the help for --sessions and --rate."""
    parameters = (
        click.option(
            "--sessions", type=click.IntRange(1, most_sessions), metavar="N", help=sessions
        ),
        amount_option("--rate", "PER_SECOND", rate),
        amount_option(
            "--prefill-rate",
            "TOKENS",
            "Prompt tokens that a replica computes in a second. With --decode-ms, this takes the"
            " place of aiconfigurator-core's step times.",
        ),
        click.option(
            "--decode-ms",
            metavar="SIZE=MS,...",
            callback=_parse_decode_ms,
            help="The time of a decode step at some batch sizes, such as 1=5,64=22.",
        ),
    )

    def add(command: Command) -> Command:
        for parameter in reversed(parameters):
            command = parameter(command)
        return command

    return add


def check_timing(options: TimingOptions) -> None:
    if options["sessions"] and options["rate"]:
        raise ValueError("give --sessions or --rate, not both.")
    if (options["prefill_rate"] is None) != (options["decode_ms"] is None):
        raise ValueError(f"{GIVE_RATES} together.")


def step_times(options: TimingOptions, flags: Sequence[str]) -> StepTimes:
    """The operator's rates, or else the launch line's kernel times. Raises NoStepTimesError."""
    if options["prefill_rate"] and options["decode_ms"]:
        return Rates(options["prefill_rate"], options["decode_ms"])
    from unified_cache.launch.serving import deployment_of

    return kernel_times(deployment_of(flags))
