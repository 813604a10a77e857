"""`unified-cache demo`: serve on the CPU, play conversations, and check every reply."""

import json
import re
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import click

from unified_cache.cpu.exact import MODEL_TYPE, ExactModel
from unified_cache.cpu.local_server import read_config
from unified_cache.cpu.server import CpuServer, ServerError
from unified_cache.launch.line import LaunchError, Line
from unified_cache.shrunk.server import Kernels, ShrunkServer
from unified_cache.tools import shrunk_run
from unified_cache.tools.client import Client, ClientError
from unified_cache.tools.conversations import PlayedTurn, play, reusable_tokens, write_turns
from unified_cache.tools.exactness import matches_cold_run, matches_oracle
from unified_cache.tools.shared_options import memory_option
from unified_cache.tools.terminal import Interrupted, interruptible, track, waiting
from unified_cache.traces.trace import printable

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
_COLD_RUN = "a run that misses the cache"
_KERNELS = {
    Kernels.INTERPRETED: "SGLang's Triton kernels, interpreted on the CPU",
    Kernels.TRITON: "SGLang's Triton kernels, compiled for the GPU",
    Kernels.INSTALLED: "those that the launch line names, on the GPU",
}
_STAND_IN = "none: a stand-in forward pass hashes the context in the model's real pools, on {}"
_TURNS_AFTER_RESTART = 12
_QUIET_SECONDS = 1.5
_CACHE_IN_LOG = re.compile(r"Tree cache initialized: (.*)")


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
@click.option(
    "--shrink",
    is_flag=True,
    help="Serve a tiny copy of the model, with random weights. It runs on a GPU if there is one.",
)
@click.option("--serve", is_flag=True, help="Keep serving afterwards, until Ctrl-C.")
@click.option("--port", type=click.IntRange(1, 65535), help="Default: a free one.")
@click.option(
    "--turns",
    type=click.IntRange(min=0),
    help="How many requests to play. Default: 160, or 6 with --model, or 24 with --shrink.",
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
    shrink: bool,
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

    With --shrink, only the model's config is read, and flags that need the whole model are dropped.

    Exits with 1 if any reply is wrong, and with 2 if the server fails.
    """
    line = _parse_line(sglang_flags, model)
    if shrink and not (model or line.has("--model-path")):
        raise click.UsageError("--shrink needs a model. Name one with --model.")
    if storage is not None:
        try:
            storage.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise click.UsageError(f"Cannot make {str(storage)!r}: {error.strerror}.") from None

    env = dict(line.variables) | ({_FOLDER_VARIABLE: str(storage.absolute())} if storage else {})
    options = _Options(_STORAGE_FLAGS if storage else (), env, port, memory)
    try:
        with interruptible(), ExitStack() as running:
            subject = (_Shrunk if shrink else _Whole)(model, line, options)
            server = subject.server
            with waiting(f"Starting SGLang {subject.title}"):
                subject.start(running)
            if cache := _CACHE_IN_LOG.search(server.log()):
                _show("Cache", cache[1])
            if count := subject.default_turns if turns is None else turns:
                played = _play_and_check(subject, subject.play(count, seed), count)
                if played and storage:
                    _show("Stored", _describe_folder(storage))
                    running.close()
                    with waiting("Starting a new server, which has only the store"):
                        subject.start(running)
                    played = _follow_up_from_storage(subject, played[-_TURNS_AFTER_RESTART:])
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


class _Options(NamedTuple):
    flags: Sequence[str]
    env: Mapping[str, str]
    port: int | None
    memory: int | None


class _Whole:
    """The built-in model, or a small one with its own weights."""

    def __init__(self, name: str | None, line: Line, options: _Options) -> None:
        own, env, port, memory = options
        if named := line.value_of("--model-path"):  # a whole launch line is served as it stands
            name, model, flags = named, _exact_model_in(Path(named)) or named, []
        else:
            model, flags = name or ExactModel(), _own_flags(name is None, memory is None)
        flags += [*own, *line.without("--model-path").flags]
        self.server = CpuServer(model, flags, env=env, port=port, memory=memory)
        self.title = f"on the CPU with {name or 'the built-in model'}"
        self._client = Client(self.server.url)
        if isinstance(model, ExactModel):
            self.default_turns, self.reference = _EXACT_MODEL_TURNS, "the cache-free oracle"
            self._is_right = partial(matches_oracle, model)
        else:
            self.default_turns, self.reference = _OTHER_TURNS, _COLD_RUN
            self._is_right = partial(matches_cold_run, self._client)

    def start(self, running: ExitStack) -> None:
        running.enter_context(self.server)

    def play(self, count: int, seed: int) -> Iterable[PlayedTurn]:
        return play(self._client, write_turns(count, seed=seed), logprobs=True)

    def check(self, played: Sequence[PlayedTurn]) -> list[bool]:
        return track("Checking replies", map(self._is_right, played), len(played))


class _Shrunk:
    default_turns, reference = shrunk_run.TURNS, _COLD_RUN

    def __init__(self, name: str | None, line: Line, options: _Options) -> None:
        own, env, port, memory = options
        if line.has("--config"):
            from unified_cache.launch.dry_run import with_config_file  # it imports SGLang

            line = with_config_file(line)
        name = name or line.value_of("--model-path") or ""
        setup = self._setup = shrunk_run.Setup.of(
            read_config(name), line, has_gpu=_has_gpu(env), sets_sizes=memory is None
        )
        model, kernels = setup.model, setup.kernels
        # Its traffic must not join real recordings.
        env = {**env, **setup.env, "UNIFIED_CACHE_RECORD": ""}
        self.server = ShrunkServer(
            model, [*own, *setup.flags], kernels=kernels, env=env, port=port, memory=memory
        )
        self.title = f"with {name}, shrunk"
        client = Client(self.server.url)
        self._run = shrunk_run.Run(client.on_rank(0) if setup.replicas > 1 else client)
        layers = ", ".join(map(str, model.layers))
        _show("Model", f"{model.architecture}, with random weights and layers like its {layers}")
        where = "the CPU" if kernels == Kernels.INTERPRETED else "the GPU"
        _show("Kernels", _STAND_IN.format(where) if model.has_stand_in else _KERNELS[kernels])
        if setup.changes:
            _show("Left out", printable(", ".join(setup.changes)))

    def start(self, running: ExitStack) -> None:
        try:
            running.enter_context(self.server)
        except ServerError as error:
            raise ServerError(
                f"Cannot serve a shrunk {self._setup.model.architecture} with these flags. The"
                f" whole model may still work: ask `unified-cache check`.\n{error}"
            ) from error

    def play(self, count: int, seed: int) -> Iterable[PlayedTurn]:
        return self._run.play(self._setup.turns(count, seed))

    def check(self, played: Sequence[PlayedTurn]) -> list[bool]:
        run, is_first = self._run, not self._run.differences
        distances = track("Checking replies", map(run.check, played), len(played))
        tolerance = run.tolerance(self._setup.kernels)
        if is_first:
            is_shared = run.client.server_info()["enable_unified_memory"]
            _show("Memory", "shared" if is_shared else "separate pools")
            _show("Eviction", f"{run.late_hits} requests hit after it had begun")
        _show("Logprobs", f"up to {max(distances):.1e} from a cold run's ({tolerance:.1e} passes)")
        return [distance <= tolerance for distance in distances]


def _has_gpu(env: Mapping[str, str]) -> bool:
    import torch

    return env.get("CUDA_VISIBLE_DEVICES") != "" and bool(
        torch.version.cuda and torch.cuda.is_available()
    )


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
    subject: _Whole | _Shrunk, earlier: Sequence[PlayedTurn]
) -> Sequence[PlayedTurn]:
    """Continue earlier turns. The cache is flushed before each, so every hit is from storage."""
    client = Client(subject.server.url)

    def next_turn(turn: PlayedTurn) -> PlayedTurn:
        client.flush()
        prompt = [*turn.prompt, *turn.reply.output_ids, *turn.prompt[-8:]]
        return PlayedTurn(prompt, client.generate(prompt, 8, logprobs=True))

    return _play_and_check(subject, map(next_turn, earlier), len(earlier), from_storage=True)


def _play_and_check(
    subject: _Whole | _Shrunk, replies: Iterable[PlayedTurn], count: int, from_storage: bool = False
) -> Sequence[PlayedTurn]:
    """Return the turns, or none if a reply is wrong."""
    try:
        played = track("Playing conversations", replies, count)
        _show("Restarted" if from_storage else "Hit rate", _describe_hits(played, from_storage))
        verdicts = subject.check(played)
    except ClientError as error:
        raise subject.server.failure(f"{error}\nThe server failed") from error
    if all(verdicts):
        has_hit = any(turn.reply.cached_tokens for turn in played)
        caveat = "" if has_hit else ". But none was a hit, so the cache was not tested."
        _show("Exactness", f"PASS, {count} of {count} replies match {subject.reference}{caveat}")
    else:
        _show(
            "Exactness",
            f"FAIL, {verdicts.count(False)} of {count} replies differ from {subject.reference},"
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
