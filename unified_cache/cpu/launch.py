"""The process that `CpuServer` starts: `launch ARCHITECTURE [SGLang's flags]`."""

import gc
import importlib
import multiprocessing
import os
import re
import signal
import sys
import threading
from functools import partial
from pathlib import Path

from unified_cache.cpu.exact import ARCHITECTURE

# Each module's `install()` adapts SGLang to the CPU for the architectures that match its pattern.
_INSTALLERS = {
    "unified_cache.cpu.kernels.attention": ".*",
    "unified_cache.cpu.exact_config": ARCHITECTURE,
    "unified_cache.cpu.kernels.dense": f"(?!{ARCHITECTURE}).*",
    "unified_cache.cpu.kernels.gated_delta": "Qwen3_5.*",
    "unified_cache.cpu.hicache": ".*",
    "unified_cache.cpu.memory": ".*",
    "unified_cache.cpu.shared_memory": ".*",
    "unified_cache.cpu.speculation": ".*",
    "unified_cache.cpu.ranks": ".*",
    "unified_cache.cpu.transport": ".*",
}


def _register_model(architecture: str) -> None:
    """Import this one model. Failing that, SGLang imports all of its hundreds to find it."""
    from sglang.srt.models import registry

    declaration = re.compile(rf"^EntryClass = .*\b{re.escape(architecture)}\b", re.M | re.S)
    for path in sorted(Path(registry.__file__).parent.glob("*.py")):
        if declaration.search(path.read_text(encoding="utf-8")):
            entry = importlib.import_module(f"sglang.srt.models.{path.stem}").EntryClass
            for model in entry if isinstance(entry, list) else [entry]:
                registry.ModelRegistry.models[model.__name__] = model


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

    from unified_cache.cpu.exact_config import ExactConfig

    ExactConfig.on_shared_memory = "--enable-unified-memory" in flags
    for module, pattern in _INSTALLERS.items():
        if re.fullmatch(pattern, architecture):
            importlib.import_module(module).install()
    _register_model(architecture)
    load_plugins()
    server_args = prepare_server_args(list(flags))
    importlib.import_module("sglang.srt.entrypoints.http_server")
    gc.freeze()
    gc.enable()
    _fork_workers()
    run_server(server_args)


if __name__ == "__main__":
    main(*sys.argv[1:])
