"""`python -m dynamo.sglang` in CPU mode. As there, the flags are parsed before any plugin loads."""

import runpy
import sys
import threading

from unified_cache.cpu import process

if __name__ == "__main__":
    architecture = sys.argv.pop(1)
    threading.Thread(target=process.end_with_owner, daemon=True).start()
    process.adapt_sglang(architecture, sys.argv[1:])
    runpy.run_module("dynamo.sglang", run_name="__main__")
