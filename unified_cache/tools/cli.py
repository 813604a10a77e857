"""The `unified-cache` command. Each subcommand imports its work late, so that --help is quick."""

import sys
from pathlib import Path

import click

from unified_cache.launch.line import LaunchError, Line
from unified_cache.tools.check_command import check
from unified_cache.tools.plan_command import plan
from unified_cache.tools.replay_command import replay
from unified_cache.tools.trace_options import memory_option
from unified_cache.tools.verify_command import verify


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="sglang-unified-cache", prog_name="unified-cache")
def main() -> None:
    """A prefix cache for hybrid models that plugs into stock SGLang.

    To serve with it, give SGLang the flag --radix-cache-backend unified-cache.
    """


main.add_command(check)
main.add_command(replay)
main.add_command(plan)
main.add_command(verify)


class _DemoCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            message = f"{error.format_message()}\nSGLang's own flags go after --."
            raise click.UsageError(message, ctx) from None


@main.command(cls=_DemoCommand, short_help="Serve conversations on the CPU and check every reply.")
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
    if storage is not None:
        try:
            storage.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise click.UsageError(f"Cannot make {str(storage)!r}: {error.strerror}.") from None

    from unified_cache.tools.demo import run_demo

    sys.exit(
        run_demo(
            model,
            line.flags,
            turns=turns,
            seed=seed,
            port=port,
            serve=serve,
            storage=storage,
            memory=memory,
            variables=line.variables,
        )
    )
