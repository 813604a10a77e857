"""`unified-cache demo`: serve on the CPU, play conversations, and check every reply."""

import json
import re
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from unified_cache.cpu.exact import MODEL_TYPE, ExactModel
from unified_cache.cpu.server import CpuServer, ServerError
from unified_cache.launch.line import Line
from unified_cache.tools.client import Client, ClientError
from unified_cache.tools.conversations import PlayedTurn, play, reusable_tokens, write_turns
from unified_cache.tools.exactness import matches_cold_run, matches_oracle
from unified_cache.tools.terminal import Interrupted, interruptible, track, waiting

__all__ = ["run_demo"]

_FLAGS = "--radix-cache-backend", "unified-cache", "--enable-cache-report"
# Far less than the conversations need, so that every pool evicts.
_SIZE_FLAGS = "--max-total-tokens", "2048", "--max-mamba-cache-size", "32"
# Left at SGLang's defaults, these outgrow the demo's short turns.
_EXACT_MODEL_FLAGS = "--chunked-prefill-size", "128", "--mamba-track-interval", "16"
_EXACT_MODEL_SIZE_FLAGS = "--swa-full-tokens-ratio", "0.5"
_EXACT_MODEL_TURNS, _OTHER_TURNS = 160, 6
_STORAGE_FLAGS = (
    *("--hicache-ratio", "2"),
    *("--hicache-storage-backend", "file"),
    *("--hicache-storage-prefetch-policy", "wait_complete"),
    "--enable-hierarchical-cache",
)
_FOLDER_VARIABLE = "SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR"
_TURNS_AFTER_RESTART = 12
_QUIET_SECONDS = 1.5
_CACHE_IN_LOG = re.compile(r"Tree cache initialized: (.*)")
_LOG_TAIL_LINES = 20


def run_demo(
    model: str | None,
    sglang_flags: Sequence[str],
    *,
    turns: int | None,
    seed: int,
    port: int | None,
    serve: bool,
    storage: Path | None = None,
    memory: int | None = None,
    variables: Mapping[str, str] | None = None,
) -> int:
    """Return the exit code: 0, 1 for a wrong reply, 2 for any other failure, or 128 + a signal."""
    line = Line(tuple(sglang_flags))
    if named := line.value_of("--model-path"):
        model, served, flags = named, _exact_model_in(Path(named)) or named, []
    else:
        served, flags = model or ExactModel(), _own_flags(model is None, memory is None)
    flags += [*(_STORAGE_FLAGS if storage else ()), *line.without("--model-path").flags]
    env = dict(variables or {}) | ({_FOLDER_VARIABLE: str(storage.absolute())} if storage else {})
    if turns is None:
        turns = _EXACT_MODEL_TURNS if isinstance(served, ExactModel) else _OTHER_TURNS
    try:
        with interruptible(), ExitStack() as running:
            server = CpuServer(served, flags, env=env, port=port, memory=memory)
            with waiting(f"Starting SGLang on the CPU with {model or 'the built-in model'}"):
                running.enter_context(server)
            if cache := _CACHE_IN_LOG.search(server.log()):
                _show("Cache", cache[1])
            if turns:
                replies = play(Client(server.url), write_turns(turns, seed=seed), logprobs=True)
                played = _play_and_check(server, served, replies, turns)
                if played and storage:
                    _show("Stored", _describe_folder(storage))
                    running.close()
                    with waiting("Starting a new server, which has only the store"):
                        running.enter_context(server)
                    played = _continue(server, served, played[-_TURNS_AFTER_RESTART:])
                if not played:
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


def _own_flags(is_built_in: bool, sets_sizes: bool) -> list[str]:
    flags = [*_FLAGS, *_EXACT_MODEL_FLAGS * is_built_in]
    return flags + [*_SIZE_FLAGS, *_EXACT_MODEL_SIZE_FLAGS * is_built_in] * sets_sizes


def _exact_model_in(folder: Path) -> ExactModel | None:
    """The reverse of `ExactModel.save`. The server says what is wrong with any other folder."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        config = json.loads((folder / "config.json").read_bytes())
        if config["model_type"] == MODEL_TYPE:
            return ExactModel(
                config["pattern"],
                config["sliding_window"] or ExactModel.window,
                config["vocab_size"],
                config["max_position_embeddings"],
                config["mamba_chunk_size"],
            )
    return None


def _continue(
    server: CpuServer, model: ExactModel | str, earlier: Sequence[PlayedTurn]
) -> Sequence[PlayedTurn]:
    """Flush before each turn, so that every hit comes from the store."""
    client = Client(server.url)

    def next_turn(turn: PlayedTurn) -> PlayedTurn:
        client.flush()
        prompt = [*turn.prompt, *turn.reply.output_ids, *turn.prompt[-8:]]
        return PlayedTurn(prompt, client.generate(prompt, 8, logprobs=True))

    return _play_and_check(server, model, map(next_turn, earlier), len(earlier), from_storage=True)


def _play_and_check(
    server: CpuServer,
    model: ExactModel | str,
    replies: Iterable[PlayedTurn],
    count: int,
    from_storage: bool = False,
) -> Sequence[PlayedTurn]:
    """Return the turns, or none if a reply is wrong."""
    client = Client(server.url)
    if isinstance(model, ExactModel):
        reference, is_right = "the cache-free oracle", partial(matches_oracle, model)
    else:
        reference, is_right = "a run that misses the cache", partial(matches_cold_run, client)
    try:
        played = track("Playing conversations", replies, count)
        verdicts = track("Checking replies", map(is_right, played), count)
    except ClientError as error:
        tail = "\n".join(server.log().splitlines()[-_LOG_TAIL_LINES:])
        raise ServerError(f"{error}\n\nThe end of the server's log:\n{tail}") from error
    _show("Restarted" if from_storage else "Hit rate", _describe_hits(played, from_storage))
    if all(verdicts):
        _show("Exactness", f"PASS, {count} of {count} replies match {reference}")
    else:
        _show(
            "Exactness",
            f"FAIL, {verdicts.count(False)} of {count} replies differ from {reference},"
            f" first in request {verdicts.index(False) + 1}",
        )
    return played if all(verdicts) else ()


def _describe_hits(played: Sequence[PlayedTurn], from_storage: bool) -> str:
    prompted = sum(len(turn.prompt) for turn in played)
    cached = sum(turn.reply.cached_tokens for turn in played)
    share = f"{cached / prompted:.1%} of {prompted:,} prompt tokens"
    if from_storage:
        return f"{share} came from storage"
    return f"{share} ({reusable_tokens(played) / prompted:.1%} had been seen before)"


def _describe_folder(folder: Path) -> str:
    """Writes trail the replies, so this waits until no more arrive."""
    before = None
    while (objects := set(folder.glob("*.bin"))) != before:
        before = objects
        time.sleep(_QUIET_SECONDS)
    size = sum(path.stat().st_size for path in objects)
    return f"{len(objects):,} objects, {size / 1e6:,.1f} MB in {folder}"


def _show(label: str, text: str) -> None:
    print(f"{label + ':':<11}{text}", flush=True)
