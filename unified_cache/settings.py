"""The operator's `UNIFIED_CACHE_*` variables. Importing this does not import SGLang."""

import json
import os
import secrets
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, ValidationError

NO_TENANT, OTHER_TENANTS = "none", "other"
_PREFIX = "UNIFIED_CACHE_"
_MOST_NAMES = 256
_LONGEST_NAME = 128
_LARGEST_FILE = 1 << 20
_YEAR = 365 * 86400

_Switch = Annotated[bool, Field(description="1 or 0")]


class StartupError(ValueError):
    """This launch cannot be served. The message names the cause and what to do."""

    def __init__(self, message: str) -> None:
        super().__init__(f"unified-cache: {message}")
        self.reason = message


class Variables(BaseModel):
    """`explain` is UNIFIED_CACHE_EXPLAIN, and so on. docs/configuration.md says what each does.

    A description ends the error message for a bad value: "Give ...".
    """

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, hide_input_in_errors=True)

    allow_untested_sglang: _Switch = False
    allow_rust_server: _Switch = False
    eviction_policy: str = ""
    size_pools: _Switch = True
    shared_memory: _Switch = True
    admission: _Switch = True

    explain: _Switch = False
    record: str = ""
    record_max_mib: int = Field(default=1024, ge=1, description="a whole number, at least 1")

    tenant_share: float = Field(default=1, gt=0, le=1, description="a number above 0 and at most 1")
    tenant_names: str = ""
    tenant_key: str = Field(default="", repr=False)
    priority: bool | None = Field(default=None, description="1 or 0")
    """None leaves it to the launch line whether a request's `priority` steers eviction."""
    retain_share: float = Field(default=0, ge=0, le=1, description="a number from 0 to 1")
    retain_max_seconds: float = Field(
        default=3600, gt=0, le=_YEAR, description=f"a number above 0 and at most {_YEAR}"
    )

    weights_name: str = ""
    migrate_store: str = ""


def read_variables() -> Variables:
    """An empty variable counts as unset. Raises `StartupError`, which names every bad one."""
    fields = Variables.model_fields
    given = {name: os.environ.get(_PREFIX + name.upper(), "").strip() for name in fields}
    try:
        return Variables.model_validate({name: text for name, text in given.items() if text})
    except ValidationError as error:
        faults = (
            f"{_PREFIX}{name.upper()} is {given[name]!r}. Give {fields[name].description}."
            for name in (str(fault["loc"][0]) for fault in error.errors())
        )
        raise StartupError(" ".join(faults)) from None


def share_tenant_key() -> str:
    """The key of the tenants' hashed labels. Processes that start after this call inherit it."""
    key = read_variables().tenant_key or secrets.token_hex()
    os.environ["UNIFIED_CACHE_TENANT_KEY"] = key
    return key


def read_tenant_names() -> dict[str, str]:
    """Each salt's name. Raises `StartupError`, whose text has no salt in it."""
    if not (path := read_variables().tenant_names):
        return {}
    if path.startswith("{"):
        raise StartupError(
            "UNIFIED_CACHE_TENANT_NAMES holds JSON. Put that in a file, and give its path."
        )
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
        if len(data) > _LARGEST_FILE:
            raise ValueError("it is larger than 1 MiB")
        # As pairs, so that a name may be given twice.
        return _names_by_salt(json.loads(data, object_pairs_hook=tuple))
    except OSError as error:
        fault = str(error.strerror)
    except (json.JSONDecodeError, RecursionError) as error:
        fault = f"it is not JSON ({error})"
    except UnicodeError:
        fault = "it is not UTF-8"
    except ValueError as error:
        fault = str(error)
    raise StartupError(
        f"cannot read tenant names from {path}: {fault}. Check UNIFIED_CACHE_TENANT_NAMES."
    )


def _names_by_salt(entries: object) -> dict[str, str]:
    """Entries are named by number: in a file written the wrong way round, the names are salts."""
    if not isinstance(entries, tuple):
        raise ValueError('it must be an object, such as {"name": "salt"}')
    if len(entries) > _MOST_NAMES:
        raise ValueError(f"it has more than {_MOST_NAMES} names")
    names: dict[str, str] = {}
    for number, (name, given) in enumerate(entries, 1):
        if not (0 < len(name) <= _LONGEST_NAME and name.isprintable()):
            raise ValueError(f"entry {number} needs a name of 1 to {_LONGEST_NAME} characters")
        if name in (NO_TENANT, OTHER_TENANTS):
            raise ValueError(f"entry {number} is named {name!r}, which is reserved")
        salts = given if isinstance(given, list) and given else [given]
        if not all(isinstance(salt, str) and salt for salt in salts):
            raise ValueError(f"entry {number} needs a salt, or a list of them, in quotes")
        if any(names.setdefault(salt, name) != name for salt in salts):
            raise ValueError(f"entry {number} has a salt that has another name already")
    return names
