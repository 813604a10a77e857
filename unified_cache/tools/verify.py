"""`unified-cache verify`: check a live server's logprobs, and say what was found."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from statistics import fmean
from typing import TypedDict

from unified_cache.tools.client import Client
from unified_cache.tools.consistency import Comparison, compare
from unified_cache.tools.conversations import reusable_tokens
from unified_cache.tools.terminal import waiting
from unified_cache.tools.verify_script import Limits, choose_sizes, write_script

__all__ = ["EXIT_CODES", "describe", "verify"]

FORMAT_VERSION = 1
EXIT_CODES = {"pass": 0, "fail": 1, "unchecked": 3}


class _Check(TypedDict):
    verdict: str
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


class Result(TypedDict):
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


def verify(client: Client, *, threshold: float, window: int, concurrency: int, seed: int) -> Result:
    """Play and score the conversations."""
    info = client.server_info()
    with client.expecting_sglang("/server_info"):
        limits = Limits.of(info)
    sizes = choose_sizes(limits, window)
    kinds, turns = zip(*write_script(sizes, seed), strict=True)
    if limits.dp_ranks > 1:
        client = client.on_rank(0)
    # The estimate is of KL only if tokens are sampled. Greedy replies to random text also tend to
    # loop, with logprobs so near 0 that they hide any fault.
    with waiting(f"Playing {len(turns)} requests, and then scoring each one cold"):
        report = compare(client.sampling(), turns, concurrency=concurrency)

    misses, hits = _check(report.misses, threshold), _check(report.hits, threshold)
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


def _check(requests: Sequence[Comparison], threshold: float) -> _Check:
    kls = [request.kl for request in requests]
    mean = _finite(fmean(kls)) if kls else None
    passed = mean is not None and mean <= threshold
    return {
        "verdict": "pass" if passed else "fail" if kls else "unchecked",
        "requests": len(kls),
        "mean_kl": mean,
        "worst_kl": None if mean is None else max(kls),
    }


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None  # JSON has no NaN


def describe(result: Result) -> str:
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


def _conclude(result: Result) -> str:
    threshold = f"{result['threshold']:g}"
    if result["verdict"] == "pass":
        return f"PASS: both means are within {threshold}."
    if result["prefill_vs_decode"]["verdict"] == "fail":
        return (
            f"FAIL: even requests that hit nothing are past {threshold}. Suspect the kernels'"
            " rounding: see what a server with --disable-radix-cache gives, and set --threshold."
        )
    if result["verdict"] == "fail":
        return f"FAIL: hits differ from cold runs by more than {threshold}. Suspect the cache."
    return (
        "UNCHECKED: the check needs both hits and misses. If nothing hit, the cache is off, or"
        " other traffic evicts it, or the requests reach different servers."
    )
