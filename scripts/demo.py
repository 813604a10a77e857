"""Set up the checkout's environment, then run `unified-cache demo` with the same options."""

import os
import sys

from bootstrap import PYTHON, TESTED_SGLANG, prepare

if __name__ == "__main__":
    env = prepare(TESTED_SGLANG[0])
    os.execve(PYTHON, [PYTHON, "-m", "unified_cache", "demo", *sys.argv[1:]], env)
