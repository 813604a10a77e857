"""Shrunk models on real servers, set up as `demo --shrink` sets them up."""

import random
import time
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

from prometheus_client.parser import text_string_to_metric_families

from support.cuda import server as stand_in_cuda
from support.inputs.families import FAMILIES
from support.servers.planted import Faults
from unified_cache.launch.line import Line
from unified_cache.shrunk.server import ShrunkServer
from unified_cache.tools.client import Client
from unified_cache.tools.conversations import PlayedTurn, write_text
from unified_cache.tools.shrunk_run import Run, Setup

TOLERANCE = 1e-4
HOST = "--enable-hierarchical-cache"
SHARED = "--enable-unified-memory"
MTP = (
    "--speculative-algorithm NEXTN --speculative-num-steps 2 --speculative-eagle-topk 1"
    " --speculative-num-draft-tokens 3"
)
_STORE = "--hicache-storage-prefetch-policy wait_complete --hicache-storage-backend"
_TURNS = 14


@contextmanager
def serving(family, folder, flags="", *, store=None, on_cuda=False, env=None):
    """With `on_cuda` it is on the stand-in device, whose findings go to `.report`."""
    setup = Setup.of(FAMILIES[family], Line(tuple(flags.split())), has_gpu=on_cuda)
    assert not setup.changes
    report, objects = folder / "report", folder / "store"
    faults = Faults(folder, stand_in_cuda.environment(report)) if on_cuda else Faults(folder)
    env = (stand_in_cuda.environment(report) if on_cuda else {}) | faults.env | (env or {})
    env |= setup.env
    more = [*_STORE.split(), store] if store else []
    more += ["--file-storage-path", objects] * (store == "file")
    server = ShrunkServer(setup.model, [*setup.flags, *more], kernels=setup.kernels, env=env)
    with server, ExitStack() as stack:
        stack.callback(lambda: print(server.log()[-4000:]))  # pytest shows it for a failure
        yield SimpleNamespace(
            setup=setup,
            client=Client(server.url),
            log=server.log,
            planted=faults.planted,
            report=report,
            objects=objects,
        )


def total(served, series):
    families = text_string_to_metric_families(served.client.metrics())
    return sum(each.value for family in families for each in family.samples if each.name == series)


def check_conversations(served):
    """They fork, come in chunks and overflow the pools. Returns the turns."""
    run, turns = Run(served.client), served.setup.turns(_TURNS, seed=1)
    parents = [turn.parent for turn in turns if turn.parent is not None]
    openings = [turn.tokens[: served.setup.step] for turn in turns if turn.parent is None]
    assert parents and len(set(openings)) < len(openings), "no conversation forks"

    played = list(run.play(turns))

    computed = max(len(turn.prompt) - turn.reply.cached_tokens for turn in played)
    assert computed > 2 * served.setup.step, "no prefill was chunked"
    assert run.late_hits > 0, "nothing hit after eviction had begun"
    distances = [run.check(turn) for turn in played]
    assert all(distance <= TOLERANCE for distance in distances), distances
    return played


def store_a_prompt(served):
    """Leave a prompt that only the store has."""
    prompt = list(write_text(random.Random(0), 4 * served.setup.step + 24))
    served.client.generate(prompt, 1)
    before = None
    while (objects := set(served.objects.rglob("*.bin"))) != before:  # writes lag behind
        before = objects
        time.sleep(1)
    return prompt


def hit_twice(served, prompt):
    """From the store and then from the device. Returns how far the worse is from a cold run."""
    client, run = served.client, Run(served.client)
    client.flush()  # so that another prompt dirties the very slots that the hit will get
    client.isolated().generate(prompt[::-1], 1)
    client.flush()
    longer = [*prompt, *prompt[:8]]
    turns = [PlayedTurn(longer, client.generate(longer, 2, logprobs=True)) for _ in range(2)]
    assert all(turn.reply.cached_tokens >= 4 * served.setup.step for turn in turns), turns
    return max(run.check(turn) for turn in turns)
