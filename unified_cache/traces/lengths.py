"""Tells the owner of a table, or of any trace with lengths alone, why it cannot be played."""

import csv
import re
from collections.abc import Iterable
from itertools import combinations

NO_PREFIXES = (
    "Lengths alone hold no prefixes: nothing says what the requests share, so no hit rate follows"
    " from them. Give a log that has the prompts, or record a server with UNIFIED_CACHE_RECORD."
)
_CONVERT = "Export it as JSON lines, with an object for each row."
_LENGTH = re.compile(r"tokens|len(gth)?s?\b|\b[io]sl\b", re.IGNORECASE)
_PROMPT = ("hash_ids", "messages", "prompt", "conversations", "proxy_server_request")
_LINES, _COLUMNS = 10, 4096
"""How far the header is looked for. A title may stand above it, and units below."""


def names_a_length(names: Iterable[str]) -> bool:
    return any(map(_LENGTH.search, names))


def fault_of_table(head: str) -> str | None:
    """If a file that starts so is a CSV of requests, what to tell its owner."""
    lines = [line[:_COLUMNS] for line in head.splitlines() if line.strip(" \t,;")][:_LINES]
    for delimiter in ",;\t|":
        table = [next(csv.reader([line], delimiter=delimiter)) for line in lines]
        for header, row in combinations(table, 2):
            names = [name.strip().lower() for name in header]
            if names[1:] and any(name in _PROMPT for name in names):
                return f"this is a table, and CSV is not read. {_CONVERT}"
            numeric = (name for name, cell in zip(names, row, strict=False) if _is_number(cell))
            if names[1:] and len(row) >= len(names) and names_a_length(numeric):
                return f"this is a table of lengths. {NO_PREFIXES}"
    return None


def _is_number(cell: str) -> bool:
    return cell.strip()[:1].isdecimal()
