"""How fast a store's server hashes its weights, and how much of them a restart reads."""

import os
import tempfile
import time
from pathlib import Path

import click
import psutil

from unified_cache.storage.identity.digests import Digests
from unified_cache.storage.identity.model_files import Source

_GIB = 1 << 30


def hash_folder(folder: Path) -> tuple[float, float, int]:
    """The seconds that start-up waits, the seconds until the end, and the bytes read."""
    before, start = psutil.Process().io_counters().read_chars, time.monotonic()
    digests = Digests(Source(str(folder)).files().values())
    waited = time.monotonic() - start
    while not digests.is_done:
        time.sleep(0.01)
    if digests.faults:
        raise click.ClickException(next(iter(digests.faults.values())))
    return waited, time.monotonic() - start, psutil.Process().io_counters().read_chars - before


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--gib", type=click.IntRange(1), default=8, help="How many files of 1 GiB to write.")
def main(gib: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        os.environ["SGLANG_CACHE_DIR"] = f"{name}/cache"
        (model := Path(name, "model")).mkdir()
        piece = os.urandom(1 << 24)
        for number in range(gib):
            (model / f"{number}.safetensors").write_bytes(piece * (_GIB // len(piece)))
        time.sleep(3)  # the digest of a file that has only just been written is not kept
        print("| | Start-up waits, s | Done after, s | Bytes read |\n| --- | --- | --- | --- |")
        for start in "First start", "Restart":
            waited, seconds, read = hash_folder(model)
            print(f"| {start} | {waited:.3f} | {seconds:.3f} | {read:,} |", flush=True)


if __name__ == "__main__":
    main()
