"""The options of `unified-cache verify`."""

import json
import math
import os
import sys

import click

_KEY_VARIABLE = "SGLANG_API_KEY"
# What SGLang's KL tests of its own radix cache allow by default, for the same mean.
_THRESHOLD = 0.003
_WINDOW = 4096  # SGLang does not tell a client its model's


@click.command(short_help="Check that a live server's cache does not change its answers.")
@click.option("--url", required=True, metavar="URL", help="The root URL of an SGLang server.")
@click.option(
    "--api-key",
    envvar=_KEY_VARIABLE,
    metavar="KEY",
    help=f"Default: ${_KEY_VARIABLE}, which keeps it out of the process list.",
)
@click.option(
    "--threshold",
    type=click.FloatRange(min=0),
    default=_THRESHOLD,
    metavar="KL",
    help=f"The most that either mean KL per token may be. Default: {_THRESHOLD}.",
)
@click.option(
    "--window",
    type=click.IntRange(min=0),
    default=_WINDOW,
    metavar="N",
    help=f"The model's sliding window, for prompts to cross; 0 if none. Default: {_WINDOW}.",
)
@click.option(
    "--concurrency",
    type=click.IntRange(min=1),
    default=4,
    metavar="N",
    help="Requests in flight at once. Default: 4.",
)
@click.option("--seed", default=0, metavar="N", help="Chooses the prompts. Default: 0.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
def verify(
    url: str,
    api_key: str | None,
    threshold: float,
    window: int,
    concurrency: int,
    seed: int,
    as_json: bool,
) -> None:
    """Play forking conversations against an SGLang server, and score each reply again cold.

    Cold runs use a fresh cache_salt. Nothing is flushed, so the server may be in use.

    Exits with 1 past the threshold, 2 if the server cannot be checked, and 3 if nothing hit.
    """
    if not math.isfinite(threshold):
        raise click.BadParameter("give a finite number.", param_hint="--threshold")

    from unified_cache.tools import verify as work
    from unified_cache.tools.client import Client, ClientError
    from unified_cache.tools.terminal import Interrupted, interruptible

    try:
        with interruptible():
            client = Client(url, api_key)
            result = work.verify(
                client, threshold=threshold, window=window, concurrency=concurrency, seed=seed
            )
    except Interrupted as interrupted:
        print("Interrupted.", file=sys.stderr, flush=True)
        os._exit(interrupted.exit_code)  # a plain exit would wait for the requests in flight
    except (ClientError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    print(json.dumps(result, indent=2) if as_json else work.describe(result))
    sys.exit(work.EXIT_CODES[result["verdict"]])
