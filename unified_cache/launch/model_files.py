"""Finds a model's config, and checks it before SGLang reads it."""

from pathlib import Path

from sglang.srt.configs.model_config import get_config
from transformers import CONFIG_MAPPING, PretrainedConfig
from transformers.utils import cached_file

from unified_cache.cpu import exact_config
from unified_cache.cpu.exact import MODEL_TYPE
from unified_cache.launch.config_limits import check_configs
from unified_cache.launch.line import LaunchError


def read_config(model: str, revision: str | None, trust_remote_code: bool) -> PretrainedConfig:
    """Raises LaunchError. What fails later is then a matter of the flags."""
    if MODEL_TYPE not in CONFIG_MAPPING:
        exact_config.install()
    try:
        check_configs(_folder(model, revision))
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
