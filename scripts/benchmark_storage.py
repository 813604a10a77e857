"""How long a store that stalls holds up a request and a flush, on a real CPU server."""

import json
import os
import random
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import click

from unified_cache.cpu.exact import ExactModel
from unified_cache.cpu.server import CpuServer
from unified_cache.names import BACKEND
from unified_cache.tools.client import Client, ClientError

_STORE = {
    "backend_name": "stalling",
    "module_path": "stalling_store",
    "class_name": "StallingStore",
}
_FLAGS = (
    *("--page-size", "16", "--mamba-track-interval", "16"),
    *("--mamba-radix-cache-strategy", "extra_buffer"),
    *("--enable-hierarchical-cache", "--hicache-ratio", "2"),
    *("--hicache-storage-backend", "dynamic", "--hicache-storage-prefetch-policy", "timeout"),
    *("--hicache-storage-backend-extra-config", json.dumps(_STORE)),
)
_PROMPT = 513
_DEADLINE_SECONDS = 1 + 0.25 * (_PROMPT - 1) / 1024  # SGLang's default
_STALL_SECONDS = 8
_RECOVERY_SECONDS = 2


def _seconds(call: Callable[[], object]) -> float:
    start = time.monotonic()
    call()
    return time.monotonic() - start


def measure(flags: tuple[str, ...], rounds: int) -> tuple[float, float]:
    """The medians of a request's delay past its deadline, and of a flush's time."""
    rng, model = random.Random(0), ExactModel("SMFSMF")
    late, flushes = [], []
    with tempfile.TemporaryDirectory() as folder:
        path = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), str(Path(__file__).parent)]))
        env = {"SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": folder, "PYTHONPATH": path}
        with CpuServer(model, [*_FLAGS, *flags], env=env) as server:
            client, stall = Client(server.url), Path(folder, "stall")

            def ask() -> None:
                client.generate(rng.choices(range(1, model.vocab_size), k=_PROMPT), 1)

            for _ in range(rounds):
                usual = median(_seconds(ask) for _ in range(5))
                stall.touch()
                (timer := threading.Timer(_STALL_SECONDS, stall.unlink)).start()
                try:
                    late.append(_seconds(ask) - usual - _DEADLINE_SECONDS)
                    flushes.append(_seconds(client.flush))
                finally:
                    timer.join()
                time.sleep(_RECOVERY_SECONDS)
    return median(late), median(flushes)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--rounds", type=click.IntRange(1), default=3, help="Stalls of 8 s for each cache.")
def main(rounds: int) -> None:
    print("| Cache | Admitted after the deadline, s | Flush, s |\n| --- | --- | --- |")
    for name, flags in (BACKEND, ("--radix-cache-backend", BACKEND)), ("stock", ()):
        try:
            late, flush = measure(flags, rounds)
            print(f"| {name} | {late:.2f} | {flush:.2f} |", flush=True)
        except ClientError as error:
            raise click.ClickException(f"{name}: {error}") from None


if __name__ == "__main__":
    main()
