"""The model check's long mode: a random walk with every check after every step."""

import gc
import logging
import multiprocessing
import sys
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from pathlib import Path
from time import monotonic
from typing import Any

import click

_PROGRESS_SECONDS = 10


def load_walk(stand_in_cuda: bool = False) -> Any:
    """It lives with the tests, and imports SGLang, which takes a while."""
    sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "test"))
    if stand_in_cuda:
        import_module("support.cuda.model_check").install()
    import_module("torch").set_num_threads(1)
    # The cache would keep advising larger pools.
    logging.getLogger("unified_cache").setLevel(logging.ERROR)
    walk = import_module("support.model_check.walk")
    gc.freeze()  # or every full collection would visit all of SGLang
    return walk


def play(
    seed: int, shared: bool, storage: bool, on_cuda: bool, episode: tuple[int, int]
) -> Counter[str] | str:
    """What an episode of some number and length has seen, or else why it failed."""
    walk = import_module("support.model_check.walk")
    fixed = walk.with_storage(episode[0]) if storage else {}
    fixed |= {"device": "cuda"} if on_cuda else {}
    try:
        return walk.walk(
            seed, *episode, **fixed | (walk.on_shared_pools(episode[0]) if shared else {})
        )
    except Exception:
        again = f"python scripts/model_check.py --seed {seed} --episode {episode[0]}"
        again += " --shared" * shared + " --storage" * storage + " --stand-in-cuda" * on_cuda
        return f"{traceback.format_exc()}\nTo reproduce: {again} --steps {episode[1]}"


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--steps", type=click.IntRange(1), default=1_000_000, help="How many steps in all.")
@click.option("--seed", type=int, default=0, help="The same seed takes the same steps.")
@click.option("--jobs", type=click.IntRange(1), default=1, help="Processes to share the steps.")
@click.option("--episode", type=click.IntRange(0), default=0, help="The episode to begin with.")
@click.option("--shared", is_flag=True, help="Play every episode on shared pools.")
@click.option("--storage", is_flag=True, help="Give every episode a host tier and a store.")
@click.option("--stand-in-cuda", is_flag=True, help="Use a device that claims to be a GPU.")
def main(
    steps: int, seed: int, jobs: int, episode: int, shared: bool, storage: bool, stand_in_cuda: bool
) -> None:
    if not __debug__:
        raise click.UsageError("the checks are assertions. Run without -O and PYTHONOPTIMIZE.")
    length = load_walk(stand_in_cuda).EPISODE_STEPS
    lengths = [min(length, steps - start) for start in range(0, steps, length)]
    seen: Counter[str] = Counter()
    done, started = 0, monotonic()
    reported = started
    with ExitStack() as stack:
        run: Any = map
        if jobs > 1:
            pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("fork"))
            stack.callback(pool.shutdown, cancel_futures=True)
            run = pool.map
        outcomes = run(
            partial(play, seed, shared, storage, stand_in_cuda), enumerate(lengths, episode)
        )
        for taken, outcome in zip(lengths, outcomes, strict=True):
            if isinstance(outcome, str):
                sys.exit(outcome)
            seen.update(outcome)
            done += taken
            if monotonic() - reported >= _PROGRESS_SECONDS:
                reported = monotonic()
                click.echo(f"{done:,} of {steps:,} steps, {reported - started:.0f} s", err=True)
    click.echo(", ".join(f"{name} {count:,}" for name, count in sorted(seen.items())))
    click.echo(f"Passed {done:,} steps with seed {seed} in {monotonic() - started:.0f} s.")


if __name__ == "__main__":
    main()
