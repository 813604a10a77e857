"""Amounts of memory and sizes of pools, as people write and read them."""

import re
from decimal import Decimal

from pydantic import ByteSize, TypeAdapter

from unified_cache.sizing.rule import Sizes

_BINARY = {"TiB": 1 << 40, "GiB": 1 << 30, "MiB": 1 << 20, "KiB": 1 << 10}
_MOST = 1 << 50


def parse_bytes(text: str) -> int:
    # Left to itself, ByteSize guesses at 60 and 60G, takes 1,5GiB for 1, and 4.1GB a byte short.
    found = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*((?:[kmgt]i?)?b)\s*", text.lower(), re.ASCII)
    if not found:
        raise ValueError("write a number and a unit from B to TB or TiB, such as 60GiB.")
    size = int(Decimal(found[1]) * TypeAdapter(ByteSize).validate_python(f"1{found[2]}"))
    if not 0 < size <= _MOST:
        raise ValueError(f"give more than 0 and at most {format_bytes(_MOST)}.")
    return size


def format_bytes(size: float) -> str:
    name, unit = next((pair for pair in _BINARY.items() if size >= pair[1]), ("B", 1))
    return f"{size / unit:.4g} {name}"


def prices(slot_bytes: Sizes) -> str:
    named = zip(slot_bytes, ("FULL token", "SWA token", "state"), strict=True)
    return ", ".join(f"{format_bytes(size)} per {what}" for size, what in named if size)


def pool_headings(slot_bytes: Sizes) -> list[str]:
    named = zip(slot_bytes, ("FULL tokens", "SWA tokens", "States"), strict=True)
    return [name for price, name in named if price]


def pool_cells(slot_bytes: Sizes, sizes: Sizes, is_shared: bool) -> list[str]:
    priced = zip(slot_bytes, sizes, strict=True)
    return ["shared" if is_shared else f"{size:,}" for price, size in priced if price]
