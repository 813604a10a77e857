"""Refuses a model's config that SGLang and transformers would need all of memory to read."""

import json
import re
from pathlib import Path

from unified_cache.traces.files import count_parts

LARGEST_FILE = 32 << 20
MOST_PARTS = 1 << 20
"""Fewer than in a trace: transformers copies a config several times."""
MOST_LAYERS = 1 << 16

# transformers builds a list or a table with an entry for each of these.
_COUNTS = re.compile(r"(n|num)_(\w+_)?(layers?|labels)")


def check_configs(folder: Path) -> None:
    """Raises ValueError, naming the file and the cause."""
    for path in sorted(filter(Path.is_file, folder.glob("*config.json"))):
        try:
            _check(path)
        except RecursionError:
            raise ValueError(f"{path.name} is nested too deep.") from None
        except (json.JSONDecodeError, UnicodeError) as error:
            if path.name == "config.json":  # SGLang does without most of the others
                raise ValueError(f"{path.name} is not a valid JSON file: {error}.") from None


def _check(path: Path) -> None:
    def check_counts(fields: dict[str, object]) -> None:
        for name, value in fields.items():
            if isinstance(value, int) and value > MOST_LAYERS and _COUNTS.fullmatch(name):
                raise ValueError(f"{name} in {path.name} is over {MOST_LAYERS:,}.")

    if path.stat().st_size > LARGEST_FILE:
        raise ValueError(f"{path.name} is larger than {LARGEST_FILE >> 20} MiB.")
    text = path.read_text(encoding="utf-8")
    if count_parts(text) > MOST_PARTS:
        raise ValueError(f"{path.name} has over {MOST_PARTS:,} lists, objects and strings.")
    json.loads(text, object_hook=check_counts)
