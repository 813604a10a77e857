"""Build the benchmarks' agents trace from a folder of WEKA conversations.

It takes each main agent's turns, starts the conversations at random times, shortens long pauses,
and writes gzipped Mooncake lines.
"""

import gzip
import json
import random
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import NamedTuple

import click

BLOCK = 512
SOURCE_BLOCK = 64
STARTS_WITHIN_SECONDS = 50 * 60
LONGEST_PAUSE_SECONDS = 5 * 60


class Turn(NamedTuple):
    milliseconds: int
    source: Path
    input_length: int
    output_length: int
    source_ids: list[int]


def main_turns(source: Path, start: float) -> Iterator[Turn]:
    conversation = json.loads(source.read_bytes())
    if (size := conversation["block_size"]) != SOURCE_BLOCK:
        raise ValueError(f"block_size is {size}, not {SOURCE_BLOCK}")
    now, before = start, 0
    for request in conversation["requests"]:
        if request.get("type") == "subagent":
            continue
        now += min(request["t"] - before, LONGEST_PAUSE_SECONDS)
        before, length, ids = request["t"], request["in"], request["hash_ids"]
        if len(ids) < length // SOURCE_BLOCK:
            raise ValueError(f"a request of {length} tokens has only {len(ids)} hash_ids")
        yield Turn(int(1000 * now), source, length, request["out"], ids)


def block_ids(turn: Turn, known: dict[Hashable, int]) -> list[int]:
    """Each id stands for a whole prefix of one conversation. A partial block is never shared."""
    per_block, ids = BLOCK // SOURCE_BLOCK, list[int]()
    for at in range(0, turn.input_length // BLOCK * per_block, per_block):
        block = ids[-1] if ids else turn.source, *turn.source_ids[at : at + per_block]
        ids.append(known.setdefault(block, len(known)))
    if turn.input_length % BLOCK:
        ids.append(known.setdefault(object(), len(known)))
    return ids


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("output", type=click.Path(dir_okay=False, writable=True, path_type=Path))
@click.option("--files", type=click.IntRange(1), default=160, help="Read the first so many.")
@click.option("--requests", type=click.IntRange(1), default=2500, help="Keep the earliest so many.")
@click.option("--seed", type=int, default=0, help="Chooses when the conversations start.")
def main(folder: Path, output: Path, files: int, requests: int, seed: int) -> None:
    sources = sorted(folder.glob("trace_*.json"))[:files]
    if len(sources) < files:
        raise click.UsageError(f"{folder} has {len(sources)} trace_*.json files, not {files}.")
    rng, turns = random.Random(seed), list[Turn]()
    for source in sources:
        try:
            turns += main_turns(source, rng.uniform(0, STARTS_WITHIN_SECONDS))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise click.UsageError(f"{source} is no WEKA conversation: {error!r}") from error
    turns = sorted(turns, key=lambda turn: turn.milliseconds)[:requests]

    known: dict[Hashable, int] = {}
    with gzip.open(output, "wt") as lines:
        for turn in turns:
            row = {
                "timestamp": turn.milliseconds,
                "input_length": turn.input_length,
                "output_length": turn.output_length,
                "hash_ids": block_ids(turn, known),
            }
            print(json.dumps(row, separators=(",", ":")), file=lines)
    click.echo(f"Wrote {len(turns):,} requests to {output}.")


if __name__ == "__main__":
    main()
