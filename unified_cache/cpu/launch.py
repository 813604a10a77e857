"""The process that `CpuServer` starts: `launch ARCHITECTURE [SGLang's flags]`."""

import gc
import importlib
import multiprocessing
import os
import signal
import sys
import threading
from functools import partial

from unified_cache.cpu.exact import ARCHITECTURE

# Modules whose `install()` adapts SGLang to the CPU. They load only when the model needs them.
INSTALLERS = ["unified_cache.cpu.kernels.attention"]


def _installers(architecture: str) -> list[str]:
    if architecture == ARCHITECTURE:
        return [*INSTALLERS, "unified_cache.cpu.exact_config"]
    return INSTALLERS


def _end_with_owner() -> None:
    """The owner holds our standard input open, so this notices even its SIGKILL."""
    os.read(sys.stdin.fileno(), 1)
    os.killpg(os.getpid(), signal.SIGKILL)


def _fork_workers() -> None:
    """Let the scheduler and detokenizer inherit our imports and hooks.

    Importing is most of start-up. SGLang spawns its workers because CUDA cannot be forked.
    """
    fork = partial(multiprocessing.set_start_method, "fork", force=True)
    multiprocessing.set_start_method = lambda *_, **__: fork()


def main(architecture: str, *flags: str) -> None:
    threading.Thread(target=_end_with_owner, daemon=True).start()
    gc.disable()  # imports make millions of objects and next to no garbage
    from sglang.launch_server import run_server
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import prepare_server_args

    for module in _installers(architecture):
        importlib.import_module(module).install()
    load_plugins()
    server_args = prepare_server_args(list(flags))
    importlib.import_module("sglang.srt.entrypoints.http_server")
    gc.freeze()
    gc.enable()
    _fork_workers()
    run_server(server_args)


if __name__ == "__main__":
    main(*sys.argv[1:])
