"""Which files a command line stands for."""

import glob
import os
import re
from collections.abc import Sequence

from unified_cache.traces.files import STANDARD_INPUT, name_of
from unified_cache.traces.notes import Notes
from unified_cache.traces.trace import Place, TraceError

_JSON = ("json", "jsonl", "ndjson")
_LOGS = ("log", "out", "txt")
# A rotated file ends in a number or a date.
_SUFFIX = re.compile(r"\.([a-z]+)(?:[.-]\d[\d_-]*)?(?:\.gz)?$")


def name_of_all(paths: Sequence[str]) -> str:
    return name_of(paths[0]) + (f" and {len(paths) - 1} more" if paths[1:] else "")


def is_log(path: str) -> bool:
    return _suffix(path) in _LOGS


def files_at(paths: Sequence[str], notes: Notes) -> list[str]:
    """Each file once, in the order given. A folder's or a pattern's are in order of name."""
    found: dict[str, str] = {}
    for given in paths:
        # The shell leaves a pattern alone if it is quoted.
        for path in ([] if os.path.lexists(given) else sorted(glob.glob(given))) or [given]:
            is_folder = path != STANDARD_INPUT and os.path.isdir(path)
            for file in _in_folder(path, notes) if is_folder else [path]:
                found.setdefault(os.path.realpath(file), file)
    # Before anything is read, which may take minutes.
    missing = [each for each in found.values() if each != STANDARD_INPUT and _is_missing(each)]
    if missing:
        others = f" Nor can {name_of_all(missing[1:])}." if missing[1:] else ""
        raise TraceError(Place(missing[0]), f"cannot be read: No such file or directory.{others}")
    return list(found.values())


def _is_missing(path: str) -> bool:
    try:
        os.stat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError)  # reading it will name any other cause
    return False


def _in_folder(folder: str, notes: Notes) -> list[str]:
    try:
        names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except OSError as error:
        raise TraceError(Place(folder), f"cannot be read: {error.strerror}.") from None
    json, logs = ([name for name in names if _suffix(name) in kind] for kind in (_JSON, _LOGS))
    if not (chosen := _of_aiperf(json) or json or logs):
        endings = ", ".join(f".{suffix}" for suffix in _JSON + _LOGS)
        raise TraceError(Place(folder), f"the folder has no file ending in {endings}.")
    for name in sorted({*json, *logs} - {*chosen}):
        effect = f"It was passed over for {chosen[0]}. Name a file to have it read."
        notes.add(Place(os.path.join(folder, name)), "another kind of file in the folder", effect)
    return [os.path.join(folder, name) for name in chosen]


def _of_aiperf(names: list[str]) -> list[str]:
    """AIPerf leaves the same traffic in up to two files, among its reports."""
    if "inputs.json" not in names:
        return []
    return [name for name in names if name.endswith("_raw.jsonl")] or (
        ["inputs.json"] if any(name.endswith("_aiperf.json") for name in names) else []
    )


def _suffix(path: str) -> str:
    return found[1] if (found := _SUFFIX.search(path.lower())) else ""
