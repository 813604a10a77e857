"""Amounts of memory, as people write them."""

import re
from decimal import Decimal

_BINARY = {"TiB": 1 << 40, "GiB": 1 << 30, "MiB": 1 << 20, "KiB": 1 << 10}
_UNITS = {**_BINARY, "TB": 10**12, "GB": 10**9, "MB": 10**6, "kB": 10**3, "B": 1}
_MOST = 1 << 50


def parse_bytes(text: str) -> int:
    """A unit is required, since a bare 60 or 60G could mean several things."""
    units = {name.lower(): size for name, size in _UNITS.items()}
    found = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]+)\s*", text.lower(), re.ASCII)
    if not found or found[2] not in units:
        raise ValueError(f"write a number and a unit, such as 60GiB. Units: {', '.join(_UNITS)}.")
    size = int(Decimal(found[1]) * units[found[2]])
    if not 0 < size <= _MOST:
        raise ValueError(f"give more than 0 and at most {format_bytes(_MOST)}.")
    return size


def format_bytes(size: float) -> str:
    name, unit = next((pair for pair in _BINARY.items() if size >= pair[1]), ("B", 1))
    return f"{size / unit:.4g} {name}"
