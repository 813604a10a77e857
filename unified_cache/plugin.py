"""The entry point that SGLang calls in each of its processes."""


def register() -> None:
    """Make the cache selectable."""
