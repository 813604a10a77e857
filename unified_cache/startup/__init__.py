"""Checks a launch, hooks into SGLang and builds the cache."""
