"""The process that `CpuServer` starts: `process ARCHITECTURE [SGLang's flags]`."""

import gc
import importlib
import multiprocessing
import os
import re
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from unified_cache.cpu.exact import ARCHITECTURE
from unified_cache.cpu.local_server import MEMORY_VARIABLE


def adapt_sglang(architecture: str, flags: Sequence[str]) -> None:
    """Replace all that needs a GPU. A new architecture's kernels are installed here."""
    from unified_cache.cpu import exact_config, platform, transport
    from unified_cache.cpu.kernels import gated_delta, memory, speculation, transformer

    exact_config.ExactConfig.on_shared_memory = "--enable-unified-memory" in flags
    transformer.install_attention()
    if architecture == ARCHITECTURE:
        exact_config.install()
    else:
        transformer.install_dense()
    if architecture.startswith("Qwen3_5"):
        gated_delta.install()
    memory.install_host_tier()
    if size := os.environ.get(MEMORY_VARIABLE):
        platform.install_fixed_memory(int(size))
    memory.install_shared_memory()
    speculation.install()
    platform.install_ranks()
    if any(flag.startswith("--disaggregation") for flag in flags):  # its imports are slow
        transport.install()
    register_model(architecture)
    fork_workers()


def register_model(architecture: str) -> bool:
    """Import this one model, if SGLang has it. It would import all of its hundreds to find it."""
    from sglang.srt.models import registry

    declaration = re.compile(rf"^EntryClass = .*\b{re.escape(architecture)}\b", re.M | re.S)
    for path in sorted(Path(registry.__file__).parent.glob("*.py")):
        if declaration.search(path.read_text(encoding="utf-8")):
            entry = importlib.import_module(f"sglang.srt.models.{path.stem}").EntryClass
            for model in entry if isinstance(entry, list) else [entry]:
                registry.ModelRegistry.models[model.__name__] = model
    return architecture in registry.ModelRegistry.models


def end_with_owner() -> None:
    """Kill the server when standard input closes, as it does even if `CpuServer` is killed."""
    os.read(sys.stdin.fileno(), 1)
    os.killpg(os.getpid(), signal.SIGKILL)


def fork_workers() -> None:
    """Let the scheduler and detokenizer inherit our imports and hooks.

    Importing is most of start-up. SGLang spawns its workers because CUDA cannot be forked.
    """
    fork = partial(multiprocessing.set_start_method, "fork", force=True)
    multiprocessing.set_start_method = lambda *_, **__: fork()


def serve(adapt: Callable[[], None], flags: Sequence[str]) -> None:
    """Run the server, once `adapt` has changed SGLang."""
    threading.Thread(target=end_with_owner, daemon=True).start()
    gc.disable()  # imports make millions of objects and next to no garbage
    try:
        adapt()
        from sglang.launch_server import run_server
        from sglang.srt.plugins import load_plugins
        from sglang.srt.server_args import prepare_server_args

        load_plugins()
        server_args = prepare_server_args(list(flags))
        importlib.import_module("sglang.srt.entrypoints.http_server")
        gc.freeze()
        gc.enable()
        run_server(server_args)
    finally:
        # Python would wait for the workers before it exits, and they never end of themselves.
        for worker in multiprocessing.active_children():
            worker.kill()


if __name__ == "__main__":
    serve(partial(adapt_sglang, sys.argv[1], sys.argv[2:]), sys.argv[2:])
