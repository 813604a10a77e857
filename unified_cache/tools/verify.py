"""`unified-cache verify`: check that a live server's cache does not change its logprobs.

It asks the server for its limits, writes conversations long enough to cross each boundary at which
a cache can go wrong, and has `consistency.compare` play and score them.
"""

import json
import math
import os
import random
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any, Self, TypedDict

import click

from unified_cache.tools.client import Client, ClientError
from unified_cache.tools.consistency import Comparison, compare, compare_as_misses
from unified_cache.tools.conversations import Turn, reusable_tokens, write_text
from unified_cache.tools.terminal import Interrupted, interruptible, waiting

_KEY_VARIABLE = "SGLANG_API_KEY"
# The mean KL that SGLang's tests of its own radix cache allow by default.
_THRESHOLD = 0.003
# Hits pass up to this many times the worst KL of a miss, which the cache had no part in.
_TIMES_A_MISS = 2
_WINDOW = 4096  # a guess: a server does not report its model's window

FORMAT_VERSION = 1
_EXIT_CODES = {"pass": 0, "fail": 1, "unchecked": 3}

_LEAST_STEP = 64  # a shorter reply's KL is mostly chance
_LEAST_CUT_STEP = 8  # on a server with no room for _LEAST_STEP
_TURN_STEPS = 2.5  # a message and a reply are each at most 1.25 steps
_DEEPEST_TURNS = 3
_TURNS_IN_POOL = 8  # the pool must hold the turns in flight, and those that they resume from
_SPARE_TOKENS = 8


@dataclass(frozen=True)
class Limits:
    """What a server says of itself."""

    page_size: int
    chunked_prefill_size: int
    """0 if prefills are not chunked."""
    mamba_track_interval: int
    """1 if the model has no states."""
    max_total_num_tokens: int
    max_req_input_len: int
    dp_ranks: int

    @classmethod
    def of(cls, info: Mapping[str, Any]) -> Self:
        interval = info.get("uses_mamba_radix_cache", True) and info.get("mamba_track_interval")
        return cls(
            max_total_num_tokens=int(info["max_total_num_tokens"]),
            max_req_input_len=int(info["max_req_input_len"]),
            page_size=max(int(info["page_size"] or 1), 1),
            chunked_prefill_size=max(int(info.get("chunked_prefill_size") or 0), 0),
            mamba_track_interval=max(int(interval or 1), 1),
            dp_ranks=int(info.get("dp_size") or 1) * int(info.get("attn_dp_size") or 1),
        )


@dataclass(frozen=True)
class Sizes:
    """The lengths, in tokens, of the conversations to play."""

    shared_prompt: int
    step: int
    """Every message and every reply is a little longer than this."""
    not_crossed: list[str]
    """The boundaries that the server has no room to cross."""


class _Check(TypedDict):
    verdict: str
    limit: float
    requests: int
    mean_kl: float | None
    worst_kl: float | None


class _Request(TypedDict):
    kind: str
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    kl: float | None


class _Sizes(TypedDict):
    shared_prompt: int
    step: int
    not_crossed: list[str]


class _Result(TypedDict):
    """What --json prints."""

    format_version: int
    verdict: str
    threshold: float
    server: dict[str, str | int]
    sizes: _Sizes
    prefill_vs_decode: _Check
    hit_vs_cold: _Check
    reuse: dict[str, int]
    requests: list[_Request]


@click.command()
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
    help=f"The mean KL per token that always passes. Default: {_THRESHOLD}.",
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

    try:
        with interruptible():
            client = Client(url, api_key)
            result = _measure(
                client, threshold=threshold, window=window, concurrency=concurrency, seed=seed
            )
    except Interrupted as interrupted:
        print("Interrupted.", file=sys.stderr, flush=True)
        os._exit(interrupted.exit_code)  # a plain exit would wait for the requests in flight
    except (ClientError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    print(json.dumps(result, indent=2) if as_json else _describe(result))
    sys.exit(_EXIT_CODES[result["verdict"]])


def _measure(
    client: Client, *, threshold: float, window: int, concurrency: int, seed: int
) -> _Result:
    """Play and score the conversations."""
    info = client.server_info()
    with client.expecting_sglang("/server_info"):
        limits = Limits.of(info)
    sizes = choose_sizes(limits, window)
    kinds, turns = zip(*write_script(sizes, seed), strict=True)
    if limits.dp_ranks > 1:
        client = client.on_rank(0)
    # The KL estimator needs sampled tokens. Also, greedy replies to random text tend to
    # loop, with logprobs so near 0 that they hide any fault.
    with waiting(f"Playing {len(turns)} requests, and then scoring each one cold"):
        report = compare(client.sampling(), turns, concurrency=concurrency)

    misses, hits = _check(report.misses, threshold), _check(report.hits, threshold)
    if hits["verdict"] == "fail" and hits["mean_kl"] is not None:
        # Hits are longer than most misses, and a flaw of the kernels may show only at their length.
        with waiting(f"Playing the {len(report.hits)} hits again, as misses"):
            again = compare_as_misses(client.sampling(), report.hits, concurrency=concurrency)
        worst = _check([*report.misses, *again], threshold)["worst_kl"] or 0
        hits = _check(report.hits, max(threshold, _TIMES_A_MISS * worst))
    verdicts = {misses["verdict"], hits["verdict"]}
    played = [request.turn for request in report.requests]
    cache = info.get("radix_cache_backend") or "stock"
    return {
        "format_version": FORMAT_VERSION,
        "verdict": next(worst for worst in ("fail", "unchecked", "pass") if worst in verdicts),
        "threshold": threshold,
        "server": {
            "url": client.url,
            "version": client.quote(info.get("version", "unknown")),
            "cache": "disabled" if info.get("disable_radix_cache") else client.quote(cache),
            **asdict(limits),
        },
        "sizes": {
            "shared_prompt": sizes.shared_prompt,
            "step": sizes.step,
            "not_crossed": sizes.not_crossed,
        },
        "prefill_vs_decode": misses,
        "hit_vs_cold": hits,
        "reuse": {
            "prompt_tokens": sum(len(turn.prompt) for turn in played),
            "cached_tokens": sum(report.cached_tokens),
            "reusable_tokens": reusable_tokens(played),
        },
        "requests": [
            {
                "kind": kind,
                "prompt_tokens": len(request.turn.prompt),
                "cached_tokens": request.cached_tokens,
                "output_tokens": len(request.turn.reply.output_ids),
                "kl": _finite(request.kl),
            }
            for kind, request in zip(kinds, report.requests, strict=True)
        ],
    }


def _check(requests: Sequence[Comparison], limit: float) -> _Check:
    """Judge the mean KL of a group of requests. With none, the verdict is "unchecked"."""
    kls = [request.kl for request in requests]
    mean = _finite(fmean(kls)) if kls else None
    passed = mean is not None and mean <= limit
    return {
        "verdict": "pass" if passed else "fail" if kls else "unchecked",
        "limit": limit,
        "requests": len(kls),
        "mean_kl": mean,
        "worst_kl": None if mean is None else max(kls),
    }


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None  # JSON has no NaN


def choose_sizes(limits: Limits, window: int) -> Sizes:
    """Choose lengths that cross the server's boundaries, as far as it has room for them.

    A reply should pass a page and a point where decoding saves a mamba state. The shared prompt
    should pass a prefill chunk and a sliding window. With pages of 64, states every 256 tokens,
    chunks of 8,192 and a window of 4,096, a step is 256 and the prompt is 8,192 + 256 + 1.
    """
    grid = math.lcm(limits.page_size, limits.mamba_track_interval)
    longest = limits.max_req_input_len - limits.page_size - _SPARE_TOKENS
    pool = limits.max_total_num_tokens

    # The turns may take two thirds of the room. The shared prompt gets what they leave.
    turn_room = min(longest / _DEEPEST_TURNS, pool / _TURNS_IN_POOL) * 2 / 3
    step = min(max(grid, _LEAST_STEP), int(turn_room / _TURN_STEPS))
    if step < _LEAST_CUT_STEP:
        raise ValueError(
            f"The server is too small for a conversation: it has {pool} KV tokens and takes "
            f"prompts of {limits.max_req_input_len}. Raise --max-total-tokens or --context-length."
        )
    turn = math.ceil(step * _TURN_STEPS)
    room = min(longest - _DEEPEST_TURNS * turn, pool - _TURNS_IN_POOL * turn)
    # One extra token makes conversations fork between two boundaries, and not on one.
    prompt = min(max(limits.chunked_prefill_size, window) + step + 1, room)

    boundaries = [
        ("a page", limits.page_size, step),
        ("a mamba tracking interval", grid if limits.mamba_track_interval > 1 else 0, step),
        ("a prefill chunk", limits.chunked_prefill_size, prompt),
        ("a window", window, prompt),
    ]
    missed = [f"{name} of {size:,} tokens" for name, size, length in boundaries if size > length]
    return Sizes(prompt, step, missed)


def write_script(sizes: Sizes, seed: int) -> list[tuple[str, Turn]]:
    """Return each request, with a name for the way that it meets the cache."""
    rng = random.Random(seed)
    script: list[tuple[str, Turn]] = []

    def length() -> int:
        return rng.randint(sizes.step + 1, sizes.step + sizes.step // 4)

    def add(
        kind: str,
        parent: int | None = None,
        opening: tuple[int, ...] = (),
        after: int | None = None,
    ) -> int:
        script.append((kind, Turn(parent, opening + write_text(rng, length()), length(), after)))
        return len(script) - 1

    shared = write_text(rng, sizes.shared_prompt)
    openings = [add("long opening", opening=shared), add("short opening")]
    seconds = [add("follow-up", parent) for parent in openings]
    for parent in seconds:
        add("follow-up", parent)
    for parent, second in zip(openings, seconds, strict=True):
        add("edited message", parent, after=second)
    # A hybrid model may have nowhere to resume at a fork until one request has passed it.
    first_fork = add("shared prompt", opening=shared, after=openings[0])
    add("short opening")
    second_fork = add("shared prompt", opening=shared, after=first_fork)
    last = add("short opening")
    add("follow-up", second_fork)
    script.append(("repeated prompt", Turn(None, script[last][1].tokens, length(), after=last)))
    return script


def _describe(result: _Result) -> str:
    server, reuse = result["server"], result["reuse"]
    lines = [
        f"SGLang {server['version']} at {server['url']}, cache: {server['cache']}",
        "",
        f"{'Request':<17}{'Prompt':>8}{'Cached':>8}{'Output':>8}{'KL':>12}",
        *(
            f"{row['kind']:<17}{row['prompt_tokens']:>8,}{row['cached_tokens']:>8,}"
            f"{row['output_tokens']:>8,}{_kl(row['kl']):>12}"
            for row in result["requests"]
        ),
        "",
        f"{'Prefill against decode:':<24}{_describe_check(result['prefill_vs_decode'])}",
        f"{'Hit against cold:':<24}{_describe_check(result['hit_vs_cold'])}",
        f"{'Reuse:':<24}{reuse['cached_tokens'] / reuse['prompt_tokens']:.1%}"
        f" of {reuse['prompt_tokens']:,} prompt tokens"
        f" ({reuse['reusable_tokens'] / reuse['prompt_tokens']:.1%} had been seen before)",
    ]
    if missed := result["sizes"]["not_crossed"]:
        lines.append(f"{'No room to cross:':<24}{'; '.join(missed)}")
    return "\n".join([*lines, "", _conclude(result)])


def _describe_check(check: _Check) -> str:
    if not check["requests"]:
        return "no requests"
    return (
        f"mean KL {_kl(check['mean_kl'])}, worst {_kl(check['worst_kl'])},"
        f" over {check['requests']} requests"
    )


def _kl(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.2g}"


def _conclude(result: _Result) -> str:
    threshold, misses, hits = (
        result["threshold"],
        result["prefill_vs_decode"],
        result["hit_vs_cold"],
    )
    if result["verdict"] == "pass" and (hits["mean_kl"] or 0) > threshold:
        return (
            f"PASS: hits are past {threshold:g}, but within twice the worst miss. So the difference"
            " comes from the kernels, and not from the cache."
        )
    if result["verdict"] == "pass":
        return f"PASS: both means are within {threshold:g}."
    # If a miss's KL is not finite, there is nothing to judge hits against.
    if hits["verdict"] == "fail" and (misses["mean_kl"] is not None or not misses["requests"]):
        return (
            f"FAIL: hits differ from cold runs by more than {hits['limit']:.2g}, which the misses"
            " do not explain. Suspect the cache."
        )
    if result["verdict"] == "fail":
        return (
            f"FAIL: even requests that hit nothing are past {threshold:g}. Suspect the kernels'"
            " rounding: see what a server with --disable-radix-cache gives, and set --threshold."
        )
    return (
        "UNCHECKED: the check needs both hits and misses. If nothing hit, the cache is off, or"
        " other traffic evicts it, or the requests reach different servers."
    )
