"""Stands in for SGLang while scripts/test.py runs the files that are marked `without_sglang`.

A file that passes here cannot depend on SGLang's release, so it runs once and not once for each.
"""

import sys
from types import ModuleType


def __getattr__(name):
    if name.startswith("__") and name not in ("__path__", "__version__"):
        raise AttributeError(name)  # pytest and inspect ask every module for such names
    # Not an ImportError, which the code under test might handle.
    raise RuntimeError("This test uses SGLang. Remove the mark without_sglang from its file.")


for _name in ("sglang.test", "sglang.test.ci", "sglang.test.ci.ci_register"):
    sys.modules[_name] = ModuleType(_name)
sys.modules[_name].register_cpu_ci = lambda **_: None
