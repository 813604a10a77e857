"""The installed release's half of CPU mode."""

from unified_cache.releases import interfaces, module

RELEASE: interfaces.CpuMode = module("cpu_mode").CpuMode()
