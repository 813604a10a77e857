"""Finds a model's config, and checks it before SGLang reads it."""

from pathlib import Path

from transformers import CONFIG_MAPPING
from transformers.utils import cached_file

from unified_cache.cpu import exact_config
from unified_cache.cpu.exact import MODEL_TYPE
from unified_cache.plan.config_limits import check_configs


class ModelFileError(ValueError):
    pass


def check_model(model: str) -> None:
    if MODEL_TYPE not in CONFIG_MAPPING:
        exact_config.install()
    config = Path(model, "config.json")
    if Path(model).exists() or model.startswith((".", "/", "~")):
        if not config.is_file():
            raise ModelFileError("give a Hugging Face name, or a folder with a config.json.")
    elif fetched := cached_file(model, config.name, _raise_exceptions_for_missing_entries=False):
        config = Path(fetched)
    try:
        check_configs(config.parent)
    except ValueError as error:
        raise ModelFileError(error) from None
