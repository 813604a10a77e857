"""Opt-in CPU mode: a real SGLang server on a machine without a GPU.

`server` starts `process`, which puts `platform`, `kernels` and `transport` in place of what needs a
GPU. `exact` is a built-in model whose right answers are known.
"""


def platform_class() -> str:
    """Answer SGLang's platform entry point, which only `CpuServer` declares."""
    return "unified_cache.cpu.platform:PlainCpuPlatform"
