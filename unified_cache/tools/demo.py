"""`unified-cache demo`: serve on the CPU, play conversations, and check every reply."""

import json
import re
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import click

from unified_cache.cpu.exact import MODEL_TYPE, ExactModel
from unified_cache.cpu.server import CpuServer, ServerError
from unified_cache.launch.line import LaunchError, Line
from unified_cache.tools.client import Client, ClientError
from unified_cache.tools.conversations import PlayedTurn, play, reusable_tokens, write_turns
from unified_cache.tools.exactness import matches_cold_run, matches_oracle
from unified_cache.tools.shared_options import memory_option
from unified_cache.tools.terminal import Interrupted, interruptible, track, waiting

_FLAGS = "--radix-cache-backend", "unified-cache", "--enable-cache-report"
# Far less than the conversations need, so that every pool evicts.
_SIZE_FLAGS = "--max-total-tokens", "2048", "--max-mamba-cache-size", "32"
# SGLang's default chunk and tracking interval are longer than the demo's turns.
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


class _DemoCommand(click.Command):
    """Tells a user who gave an unknown option where SGLang's flags go."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            message = f"{error.format_message()}\nSGLang's own flags go after --."
            raise click.UsageError(message, ctx) from None


@click.command(cls=_DemoCommand)
@click.option(
    "--model",
    metavar="NAME_OR_FOLDER",
    help="Serve this Hugging Face model, and check its replies against runs that miss the cache.",
)
@click.option("--serve", is_flag=True, help="Keep serving afterwards, until Ctrl-C.")
@click.option("--port", type=click.IntRange(1, 65535), help="Default: a free one.")
@click.option(
    "--turns",
    type=click.IntRange(min=0),
    help="How many requests to play. Default: 160, or 6 with --model.",
)
@click.option("--seed", default=0, show_default=True, help="Chooses the conversations.")
@click.option(
    "--storage",
    metavar="DIR",
    type=click.Path(file_okay=False, writable=True, path_type=Path),
    help="Keep a storage tier in this folder. After the turns, restart the server and hit.",
)
@memory_option(required=False)
@click.argument("sglang_flags", nargs=-1, metavar="[-- SGLANG_FLAGS]")
def demo(
    model: str | None,
    serve: bool,
    port: int | None,
    turns: int | None,
    seed: int,
    storage: Path | None,
    memory: int | None,
    sglang_flags: tuple[str, ...],
) -> None:
    """Start a real SGLang server with this cache on the CPU, and play conversations against it.

    The built-in model mixes full attention, a sliding window and mamba. It computes with integers,
    so every token is checked against a cache-free oracle.

    After -- come more of SGLang's flags, or a whole launch line, which is served as it stands.

    Exits with 1 if any reply is wrong, and with 2 if the server fails.
    """
    line = _parse_line(sglang_flags, model)
    if storage is not None:
        try:
            storage.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise click.UsageError(f"Cannot make {str(storage)!r}: {error.strerror}.") from None

    if named := line.value_of("--model-path"):  # a whole launch line, which is served as it stands
        model, served, flags = named, _exact_model_in(Path(named)) or named, []
    else:
        served, flags = model or ExactModel(), _own_flags(model is None, memory is None)
    flags += [*(_STORAGE_FLAGS if storage else ()), *line.without("--model-path").flags]
    env = dict(line.variables) | ({_FOLDER_VARIABLE: str(storage.absolute())} if storage else {})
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
                    played = _follow_up_from_storage(server, served, played[-_TURNS_AFTER_RESTART:])
                if not played:
                    sys.exit(1)
            if serve:
                with suppress(Interrupted):  # the expected way to end
                    _show("Serving", f"{server.url} (Ctrl-C stops it)")
                    server.wait()
    except Interrupted as interrupted:
        print("Interrupted. The server has stopped.", file=sys.stderr)
        sys.exit(interrupted.exit_code)
    except (ServerError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)


def _parse_line(sglang_flags: Sequence[str], model: str | None) -> Line:
    """The words after --, checked against --model."""
    try:
        line = Line.parse(sglang_flags) if sglang_flags else Line(())
    except LaunchError:
        raise click.UsageError(
            f"Unexpected argument {sglang_flags[0]!r}. Name a model with --model, and put SGLang's"
            " flags after --."
        ) from None
    if model is not None and line.has("--model-path"):
        raise click.UsageError("The launch line names a model. Remove --model.")
    if model is not None and not model.strip():
        raise click.UsageError("--model is empty. Give a Hugging Face name or a model folder.")
    return line


def _own_flags(is_built_in: bool, sets_sizes: bool) -> list[str]:
    """The flags that the demo chooses when it is not given a whole launch line."""
    flags = [*_FLAGS, *_EXACT_MODEL_FLAGS * is_built_in]
    return flags + [*_SIZE_FLAGS, *_EXACT_MODEL_SIZE_FLAGS * is_built_in] * sets_sizes


def _exact_model_in(folder: Path) -> ExactModel | None:
    """The model that `ExactModel.save` wrote to the folder, or None for any other folder."""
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


def _follow_up_from_storage(
    server: CpuServer, model: ExactModel | str, earlier: Sequence[PlayedTurn]
) -> Sequence[PlayedTurn]:
    """Continue earlier turns. The cache is flushed before each, so every hit is from storage."""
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
    """Count the stored objects once their number stops growing: writes lag behind the replies."""
    before = None
    while (objects := set(folder.glob("*.bin"))) != before:
        before = objects
        time.sleep(_QUIET_SECONDS)
    size = sum(path.stat().st_size for path in objects)
    return f"{len(objects):,} objects, {size / 1e6:,.1f} MB in {folder}"


def _show(label: str, text: str) -> None:
    print(f"{label + ':':<11}{text}", flush=True)
