"""Finds a model's config, and checks it before SGLang reads it."""

import json
import re
from pathlib import Path

from sglang.srt.configs.model_config import get_config
from transformers import CONFIG_MAPPING, PretrainedConfig
from transformers.utils import cached_file

from unified_cache.cpu import exact_config
from unified_cache.cpu.exact import MODEL_TYPE
from unified_cache.launch.line import LaunchError
from unified_cache.traces.files import count_parts

_LARGEST_FILE = 32 << 20
_MOST_PARTS = 1 << 20
"""Fewer than in a trace: transformers copies a config several times."""
_MOST_LAYERS = 1 << 16

# transformers builds a list or a table with an entry for each of these.
_COUNTS = re.compile(r"(n|num)_(\w+_)?(layers?|labels)")


def read_config(model: str, revision: str | None, trust_remote_code: bool) -> PretrainedConfig:
    """Raises LaunchError. Reading the config first tells its faults from those of the flags."""
    if MODEL_TYPE not in CONFIG_MAPPING:
        exact_config.install()
    try:
        _check_configs(_folder(model, revision))
        return get_config(model, trust_remote_code, revision)
    except Exception as error:  # a config can be wrong in any way, and so can what reads it
        if "trust_remote_code" in str(error) and not trust_remote_code:
            raise LaunchError(
                f"reading the config of {model!r} would run code that comes with the model."
                " If you trust it, add --trust-remote-code."
            ) from None
        cause = str(error).strip() or type(error).__name__
        raise LaunchError(f"cannot read the config of {model!r}: {cause}") from error


def _folder(model: str, revision: str | None) -> Path:
    config = Path(model, "config.json")
    if Path(model).exists() or model.startswith((".", "/", "~")):
        if not config.is_file():
            raise ValueError("give a Hugging Face name, or a folder with a config.json.")
        return config.parent
    fetched = cached_file(
        model, config.name, revision=revision, _raise_exceptions_for_missing_entries=False
    )
    return Path(fetched or config).parent


def _check_configs(folder: Path) -> None:
    """Raise ValueError for a config that transformers would need all of memory to read."""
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
            if isinstance(value, int) and value > _MOST_LAYERS and _COUNTS.fullmatch(name):
                raise ValueError(f"{name} in {path.name} is over {_MOST_LAYERS:,}.")

    if path.stat().st_size > _LARGEST_FILE:
        raise ValueError(f"{path.name} is larger than {_LARGEST_FILE >> 20} MiB.")
    text = path.read_text(encoding="utf-8")
    if count_parts(text) > _MOST_PARTS:
        raise ValueError(f"{path.name} has over {_MOST_PARTS:,} lists, objects and strings.")
    json.loads(text, object_hook=check_counts)
