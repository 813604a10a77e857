"""The operator's `UNIFIED_CACHE_*` variables. Importing this does not import SGLang."""

import json
import os
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import inf
from pathlib import Path

from sglang.srt.environ import envs


class StartupError(ValueError):
    """This launch cannot be served. The message names the cause and what to do."""

    def __init__(self, message: str) -> None:
        super().__init__(f"unified-cache: {message}")
        self.reason = message


EXPLAIN_VARIABLE = "UNIFIED_CACHE_EXPLAIN"
SHARE_VARIABLE = "UNIFIED_CACHE_TENANT_SHARE"
NAMES_VARIABLE = "UNIFIED_CACHE_TENANT_NAMES"
KEY_VARIABLE = "UNIFIED_CACHE_TENANT_KEY"
PRIORITY_VARIABLE = "UNIFIED_CACHE_PRIORITY"
RETAIN_SHARE_VARIABLE = "UNIFIED_CACHE_RETAIN_SHARE"
RETAIN_SECONDS_VARIABLE = "UNIFIED_CACHE_RETAIN_MAX_SECONDS"
RUST_SERVER_VARIABLE = "UNIFIED_CACHE_ALLOW_RUST_SERVER"

NO_TENANT, OTHER_TENANTS = "none", "other"
_MOST_NAMES = 256
_LONGEST_NAME = 128
_LARGEST_FILE = 1 << 20
_YEAR = 365 * 86400


@dataclass(frozen=True, kw_only=True, repr=False)
class Tenancy:
    explains: bool
    tenant_share: float | None
    names: Mapping[str, str]
    """By salt."""
    key: bytes
    counts_priority: bool | None
    """Whether a request's `priority` steers eviction. None leaves that to the launch line."""
    retained_share: float
    longest_retention: float
    """In seconds."""


def read_tenancy() -> Tenancy:
    """Raises `StartupError`, whose text has no salt in it."""
    share = _number(SHARE_VARIABLE, 1, "above 0 and at most 1", lambda x: 0 < x <= 1)
    return Tenancy(
        explains=explains(),
        tenant_share=share if share < 1 else None,
        names=_read_names(),
        key=os.fsencode(share_key()),
        counts_priority=_switch(PRIORITY_VARIABLE),
        retained_share=_number(RETAIN_SHARE_VARIABLE, 0, "from 0 to 1", lambda x: 0 <= x <= 1),
        longest_retention=_number(
            RETAIN_SECONDS_VARIABLE, 3600, f"above 0 and at most {_YEAR}", lambda x: 0 < x <= _YEAR
        ),
    )


def check_front_end() -> None:
    """No Python sees the body of a request to the Rust server, so no hook can rescue its salt."""
    if not _switch(RUST_SERVER_VARIABLE) and envs.SGLANG_RUST_SERVER.get():
        raise StartupError(
            "SGLANG_RUST_SERVER drops cache_salt on /v1/completions and other routes, so tenants"
            " would share hits. Unset it. Or, if clients send salts only to /generate and"
            f" /v1/chat/completions, or none at all, set {RUST_SERVER_VARIABLE}=1."
        )


def explains() -> bool:
    return bool(_switch(EXPLAIN_VARIABLE))


def share_key() -> str:
    """The key of the tenants' hashes. Processes that start after this call inherit it."""
    if not _setting(KEY_VARIABLE):
        os.environ[KEY_VARIABLE] = secrets.token_hex()
    return _setting(KEY_VARIABLE)


def _setting(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def _switch(variable: str) -> bool | None:
    value = _setting(variable)
    if value.lower() not in ("", "0", "false", "1", "true"):
        raise StartupError(f"{variable} is {value!r}. Give 1 or 0.")
    return value.lower() in ("1", "true") if value else None


def _number(variable: str, default: float, span: str, allows: Callable[[float], bool]) -> float:
    text = _setting(variable)
    try:
        number = float(text or default)
    except ValueError:
        number = inf
    if not allows(number):
        raise StartupError(f"{variable} is {text!r}. Give a number {span}.")
    return number


def _read_names() -> dict[str, str]:
    if not (path := _setting(NAMES_VARIABLE)):
        return {}
    if path.startswith("{"):
        raise StartupError(f"{NAMES_VARIABLE} holds JSON. Put that in a file, and give its path.")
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
    raise StartupError(f"cannot read tenant names from {path}: {fault}. Check {NAMES_VARIABLE}.")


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
