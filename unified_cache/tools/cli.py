"""The `unified-cache` command. Each subcommand is in the module of its name."""

from importlib import import_module

import click

SUMMARIES = {
    "check": "Say whether a launch line works, and what pools it gets.",
    "demo": "Serve conversations on the CPU and check every reply.",
    "plan": "Find the launch line that hits most on a trace.",
    "replay": "Compare hit rates with stock SGLang's on a trace.",
    "verify": "Check that a live server's cache does not change its answers.",
}


class _LazyGroup(click.Group):
    """Lists placeholders and imports only the subcommand that runs, so that --help is quick."""

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        if name is not None:
            command = getattr(import_module(f"unified_cache.tools.{name}"), name)
        return name, command, rest


@click.group(
    cls=_LazyGroup,
    commands=[click.Command(name, short_help=summary) for name, summary in SUMMARIES.items()],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="sglang-unified-cache", prog_name="unified-cache")
def main() -> None:
    """A prefix cache for hybrid models that plugs into stock SGLang.

    To serve with it, give SGLang the flag --radix-cache-backend unified-cache.
    """
