"""Reads the Python values of SGLang's text log as its JSON log would hold them.

`ast` cannot: the text has objects in angle brackets, and an ellipsis where a value was cut.
"""

import ast
import json
import re
import warnings
from contextlib import suppress

from unified_cache.traces.cuts import CUT
from unified_cache.traces.fields import Row

_STRING = re.compile(r"""b?'[^'\\]*+(?:\\.[^'\\]*+)*+'|b?"[^"\\]*+(?:\\.[^"\\]*+)*+\"""")
_TOKEN_IDS = re.compile(r"\[[\d, ]*+\]")
_OPENING = re.compile(r"[\[{]|[\w.]*+\(")
_OTHER = re.compile(r"<(?:[^<>]|<[^<>]*+>)*+>|[^,:()\[\]{}]++")
_KEYWORD = re.compile(r"(\w++)=")
_CLOSING = {"[": "]", "{": "}", "(": ")"}
_CONSTANTS = {"None": None, "True": True, "False": False}
_GAP = f" {CUT} "


def count_parts(text: str) -> int:
    return sum(map(text.count, "[{(")) + (text.count("'") + text.count('"')) // 2


def keywords(text: str, at: int) -> Row:
    """From `name=value, name=value`. Raises ValueError if a value is incomplete."""
    row: Row = {}
    while keyword := _KEYWORD.match(text, at):
        row[keyword[1]], at = _value(text, keyword.end())
        if not text.startswith(", ", at):
            break
        at += 2
    return row


def _value(text: str, at: int) -> tuple[object, int]:
    value, at = _uncut(text, at)
    if not text.startswith(_GAP, at):
        return value, at
    end, at = _uncut(text, at + len(_GAP))
    if isinstance(value, list) and isinstance(end, list):
        return [*value, CUT, *end], at
    return f"{value}{CUT}{end}", at


def _uncut(text: str, at: int) -> tuple[object, int]:
    if found := _STRING.match(text, at):
        return _unquoted(found[0].removeprefix("b")), found.end()
    if found := _TOKEN_IDS.match(text, at):
        return json.loads(found[0]), found.end()
    if found := _OPENING.match(text, at):
        return _items(text, found.end(), _CLOSING[found[0][-1]])
    if not (found := _OTHER.match(text, at)):
        raise ValueError("expected a value")
    with suppress(ValueError):
        return (int if found[0].isdigit() else float)(found[0]), found.end()
    return _CONSTANTS.get(found[0], found[0]), found.end()


def _items(text: str, at: int, closing: str) -> tuple[object, int]:
    """An object if they have names, as in a dict or a dataclass, and otherwise a list."""
    named: Row = {}
    unnamed = []
    while not text.startswith(closing, at):
        if keyword := _KEYWORD.match(text, at):
            named[keyword[1]], at = _value(text, keyword.end())
        else:
            value, at = _value(text, at)
            if text.startswith(": ", at):
                named[str(value)], at = _value(text, at + 2)
            else:
                unnamed.append(value)
        if text.startswith(",", at):
            at += 2 if text.startswith(", ", at) else 1
        elif not text.startswith(closing, at):
            raise ValueError(f"expected a comma or {closing}")
    return named if named or (closing == "}" and not unnamed) else unnamed, at + 1


def _unquoted(literal: str) -> str:
    if "\\" not in literal:
        return literal[1:-1]
    try:
        with warnings.catch_warnings(action="error"):
            return ast.literal_eval(literal)
    except SyntaxError as error:
        raise ValueError(error.msg) from None
