"""`unified-cache demo`: serve on the CPU, play conversations, and check every reply."""

import re
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial

from unified_cache.cpu.exact import ExactModel
from unified_cache.cpu.server import CpuServer, ServerError
from unified_cache.tools.client import Client, ClientError
from unified_cache.tools.conversations import PlayedTurn, play, reusable_tokens, write_turns
from unified_cache.tools.exactness import matches_cold_run, matches_oracle
from unified_cache.tools.terminal import Interrupted, interruptible, track, waiting

__all__ = ["run_demo"]

_FLAGS = (
    *("--radix-cache-backend", "unified-cache"),
    # Far less than the conversations need, so that every pool evicts.
    *("--max-total-tokens", "2048"),
    *("--max-mamba-cache-size", "32"),
    "--enable-cache-report",
)
# Left at SGLang's defaults, these outgrow the demo's short turns.
_EXACT_MODEL_FLAGS = (
    *("--chunked-prefill-size", "128"),
    *("--mamba-track-interval", "16"),
    *("--swa-full-tokens-ratio", "0.5"),
)
_CACHE_IN_LOG = re.compile(r"Tree cache initialized: (.*)")
_LOG_TAIL_LINES = 20


def run_demo(
    model: str | None,
    sglang_flags: Sequence[str],
    *,
    turns: int,
    seed: int,
    port: int | None,
    serve: bool,
) -> int:
    """Return the exit code: 0, 1 for a wrong reply, 2 for any other failure, or 128 + a signal."""
    served = ExactModel() if model is None else model
    flags = [*_FLAGS, *(_EXACT_MODEL_FLAGS if model is None else ()), *sglang_flags]
    try:
        with interruptible(), ExitStack() as running:
            server = CpuServer(served, flags, port=port)
            with waiting(f"Starting SGLang on the CPU with {model or 'the built-in model'}"):
                running.enter_context(server)
            if cache := _CACHE_IN_LOG.search(server.log()):
                _show("Cache", cache[1])
            if turns and not _play_and_check(server, served, turns, seed):
                return 1
            if serve:
                with suppress(Interrupted):  # the expected way to end
                    _show("Serving", f"{server.url} (Ctrl-C stops it)")
                    server.wait()
    except Interrupted as interrupted:
        print("Interrupted. The server has stopped.", file=sys.stderr)
        return interrupted.exit_code
    except (ServerError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


def _play_and_check(server: CpuServer, model: ExactModel | str, count: int, seed: int) -> bool:
    client = Client(server.url)
    if isinstance(model, ExactModel):
        reference, is_right = "the cache-free oracle", partial(matches_oracle, model)
    else:
        reference, is_right = "a run that misses the cache", partial(matches_cold_run, client)
    try:
        replies = play(client, write_turns(count, seed=seed), logprobs=True)
        played = track("Playing conversations", replies, count)
        verdicts = track("Checking replies", map(is_right, played), count)
    except ClientError as error:
        tail = "\n".join(server.log().splitlines()[-_LOG_TAIL_LINES:])
        raise ServerError(f"{error}\n\nThe end of the server's log:\n{tail}") from error
    _show("Hit rate", _describe_hits(played))
    if all(verdicts):
        _show("Exactness", f"PASS, {count} of {count} replies match {reference}")
    else:
        _show(
            "Exactness",
            f"FAIL, {verdicts.count(False)} of {count} replies differ from {reference},"
            f" first in request {verdicts.index(False) + 1}",
        )
    return all(verdicts)


def _describe_hits(played: Sequence[PlayedTurn]) -> str:
    prompted = sum(len(turn.prompt) for turn in played)
    cached = sum(turn.reply.cached_tokens for turn in played)
    return (
        f"{cached / prompted:.1%} of {prompted:,} prompt tokens"
        f" ({reusable_tokens(played) / prompted:.1%} had been seen before)"
    )


def _show(label: str, text: str) -> None:
    print(f"{label + ':':<11}{text}", flush=True)
