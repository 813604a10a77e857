"""A real architecture at a tiny size, with random weights, on SGLang's own model code and kernels.

`config` shrinks a model's config, and `server` starts `process` on it. That fills in `weights`, and
makes SGLang do with Triton alone: see `platform`, `layers` and, on a CPU, `interpreter`. Models
whose attention has no Triton kernels get the forward pass of `stand_in`.

The functions here answer SGLang's platform entry point.
"""


def interpreted_platform() -> str:
    return "unified_cache.shrunk.platform:InterpretedPlatform"


def triton_platform() -> str:
    return "unified_cache.shrunk.platform:TritonOnlyPlatform"
