"""Opt-in CPU mode: a real SGLang server on a machine without a GPU."""


def platform_class() -> str:
    """Answer SGLang's platform entry point, which only `CpuServer` declares."""
    return "unified_cache.cpu.platform:PlainCpuPlatform"
