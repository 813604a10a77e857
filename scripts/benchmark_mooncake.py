"""The CPU time of writing KV to a real Mooncake store over TCP, and of reading it back, for this
cache and for stock's. It runs in a private network.

Each cache runs in process, on SGLang's host pools and back end. The time is that of all its threads
but the scheduler's, Mooncake's own included. The processes that hold the store are not counted.
"""

import os
import subprocess
import sys
import time
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from statistics import median

import click

from unified_cache.engine.objects import Req
from unified_cache.names import BACKEND
from unified_cache.replay.engine import open_engine
from unified_cache.replay.host import host_tier
from unified_cache.replay.scheduler import Request, Scheduler
from unified_cache.replay.settings import Settings

mooncake, network = (import_module(f"support.servers.{name}") for name in ("mooncake", "network"))

_PROMPT = 12_800
_BYTES_PER_HEAD_DIM = 4  # a key and a value, in half precision
_POLL_SECONDS = 0.005


@contextmanager
def _workers_seconds() -> Iterator[Callable[[], float]]:
    def now() -> float:
        return time.process_time() - time.thread_time()

    start = now()
    yield lambda: now() - start


class _Stock(Scheduler):
    """The replay itself gives a store only to our cache."""

    def _prefetch(self, req: Req) -> None:
        req.init_next_round_input(self.cache, cow_mamba=False)
        hit = req.prefix_len + req.host_hit_length
        rest = req.full_untruncated_fill_ids[hit:-1]
        self.cache.prefetch_from_storage(req.cache_request_handle, req.last_host_node, rest)


def _serve(server: Scheduler, prompt: "array[int]") -> Request:
    """Poll as a server does, until nothing is on its way to or from the store."""
    request = server.submit(prompt, [1])
    while server.unfinished or server.engine.link.busy or server.cache.ongoing_backup:
        if not server.prefill():
            time.sleep(_POLL_SECONDS)
    return request


def measure(backend: str | None, page: int, prompts: int, token_bytes: int) -> tuple[float, float]:
    """Seconds to write, and to read."""
    server_args = host_tier(ratio=2) | {
        "hicache_storage_backend": "mooncake",
        "hicache_storage_prefetch_policy": "wait_complete",
        "load_format": "dummy",
    }
    settings = Settings(
        backend=backend,
        page=page,
        tokens=_PROMPT + 1024,
        chunk=2 * _PROMPT,
        head_dim=token_bytes // _BYTES_PER_HEAD_DIM,
        server_args=server_args,
        environment=mooncake.ENVIRONMENT,
    )
    texts = [array("q", range(n * _PROMPT + 1, (n + 1) * _PROMPT + 2)) for n in range(prompts + 1)]
    size, seconds = 3 * len(texts) * _PROMPT * token_bytes // 2, []
    with mooncake.Mooncake(size, log=subprocess.DEVNULL), open_engine(settings) as engine:
        server = Scheduler(engine) if backend else _Stock(engine)
        if backend is None:
            vars(engine.link)["uses_store"] = lambda: False  # which asks our cache's own parts
        for expected in 0, _PROMPT:
            engine.cache.reset()  # so that only the store has anything
            engine.rows.clear()
            engine.allocator.clear()
            _serve(server, texts[0])  # which opens the connections
            with _workers_seconds() as taken:
                hits = [_serve(server, text).hit for text in texts[1:]]
                seconds.append(taken())
            if set(hits) != {expected}:
                raise click.ClickException(f"{backend or 'stock'} has hit {hits}, not {expected}.")
        engine.cache.detach_storage_backend()
    return seconds[0], seconds[1]


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--page", "pages", type=click.Choice([1, 16, 64]), multiple=True, default=[1, 64])
@click.option("--tokens", type=click.IntRange(3 * _PROMPT), default=8 * _PROMPT)
@click.option("--token-bytes", type=click.IntRange(64), default=18 << 10)
@click.option("--rounds", type=click.IntRange(1), default=3, help="The figures are medians.")
def main(pages: list[int], tokens: int, token_bytes: int, rounds: int) -> None:
    if not network.is_private():
        os.execvp(network.PRIVATELY[0], [*network.PRIVATELY, sys.executable, *sys.argv])
    print("| Page | Direction | Stock, s | This cache, s | Ratio |\n|---|---|---|---|---|")
    for page in pages:
        pairs = [
            [measure(backend, page, tokens // _PROMPT, token_bytes) for backend in (None, BACKEND)]
            for _ in range(rounds)
        ]
        for number, direction in enumerate(("write", "read")):
            stock, ours = (median(pair[side][number] for pair in pairs) for side in (0, 1))
            figures = f"{stock:.2f} | {ours:.2f} | {ours / stock:.2f}"
            print(f"| {page} | {direction} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
