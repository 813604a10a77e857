"""Real servers with a store behind them."""

import time

from support.servers.operations import read_metrics
from unified_cache.cpu.exact import ExactModel
from unified_cache.cpu.server import CpuServer
from unified_cache.tools.conversations import PlayedTurn
from unified_cache.tools.exactness import matches_oracle

# With a mamba layer first, stock SGLang 1.0.1 would serve wrong tokens from the host.
MODEL = ExactModel("SMFSMF")
_FLAGS = (
    "--served-model-name stored --page-size 16 --chunked-prefill-size 256"
    " --mamba-radix-cache-strategy extra_buffer --mamba-track-interval 16"
    " --enable-hierarchical-cache --hicache-ratio 2 --enable-metrics"
    " --hicache-storage-prefetch-policy wait_complete"
)
FLAGS = _FLAGS.split()
OUR_CACHE = "--radix-cache-backend", "unified-cache"
REPLY_TOKENS = 24
_QUIET_SECONDS = 1.5


def file_server(folder, *flags, model=MODEL, cache=OUR_CACHE, backend="file"):
    flags = [*FLAGS, *cache, *(("--hicache-storage-backend", backend) if backend else ()), *flags]
    if "M" not in model.pattern:
        flags += ["--mamba-radix-cache-strategy", "auto"]
    return CpuServer(model, flags, env={"SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": str(folder)})


def words(rng, least, most):
    return [rng.randrange(1, MODEL.vocab_size) for _ in range(rng.randint(least, most))]


def ask(client, prompt, model=MODEL):
    """The reply, which must be exact."""
    reply = client.generate(prompt, REPLY_TOKENS, logprobs=True)
    assert matches_oracle(model, PlayedTurn(list(prompt), reply)), "a reply is wrong"
    return reply


def take_turn(client, history, rng, model=MODEL):
    """Extend a conversation, and return how many tokens of its history were not hits."""
    known = len(history)
    history += words(rng, 80, 160)
    reply = ask(client, history, model)
    history += reply.output_ids
    return known - reply.cached_tokens


def wait_until_still(observe):
    """Writes trail the reply. Return the last observation."""
    before = None
    while (now := observe()) != before:
        before = now
        time.sleep(_QUIET_SECONDS)
    return now


def stored_bytes(folder):
    return wait_until_still(lambda: sum(path.stat().st_size for path in folder.glob("*.bin")))


def wait_for_writes(server):
    wait_until_still(lambda: read_metrics(server.url)["unified_cache_storage_bytes_total"])
