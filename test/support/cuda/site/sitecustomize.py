"""Python imports this as it starts, so it reaches the workers that SGLang spawns too."""

import os
import sys
import traceback

if {"unified_cache.shrunk.process", "--multiprocessing-fork"} & set(sys.orig_argv):
    try:
        from support.cuda import server

        server.install()
    except Exception:  # Python would print one line, and go on without the device
        traceback.print_exc()
        os._exit(1)
