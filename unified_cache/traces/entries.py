"""From text to JSON objects, each with its place, holding one at a time.

They may be on a line each, indented over many lines, or the items of an array.
"""

import json
import re
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

from unified_cache.traces import files
from unified_cache.traces.fields import Row, quote
from unified_cache.traces.trace import Place, TraceError

LONGEST_ENTRY = 256 << 20
"""Characters in a line, or in an object that spans lines."""

_BLANK = re.compile(r"[\s\ufeff]*")  # joined files have byte-order marks in the middle
_PART_OF_A_TOKEN = re.compile(r"[-+.\w\\\x00]{0,12}")
_CUT = object()


def entries(path: str, warn: Callable[[Place, str], None]) -> Iterator[tuple[Place, Row]]:
    scanner = _Scanner(path)
    for place, value in scanner.values():
        if value is _CUT:
            warn(place, "the last line is cut short, and was skipped.")
        elif isinstance(value, dict):
            yield place, value
        else:
            raise TraceError(place, f"expected a JSON object, found {quote(value)}.")


class _RepeatedField(Exception):
    pass


def _object(pairs: list[tuple[str, Any]]) -> Row:
    row = dict(pairs)
    if len(row) < len(pairs):
        for name, value in pairs:
            if row[name] is not value and row[name] != value:
                raise _RepeatedField(name)
    return row


_DECODER = json.JSONDecoder(object_pairs_hook=_object)


class _Scanner:
    def __init__(self, path: str) -> None:
        self._name, self._chunks = files.name_of(path), files.text_chunks(path)
        self._text, self._at = "", 0
        self._line, self._column = 1, 1  # of `_at`

    def values(self) -> Iterator[tuple[Place, Any]]:
        first_of_all = True
        while first := self._peek():
            if first == "[":
                yield from self._items()
            else:
                yield self._place(), self._value(self._place(), may_be_cut=not first_of_all)
            first_of_all = False

    def _items(self) -> Iterator[tuple[Place, Any]]:
        self._advance(self._at + 1)
        for number in count(1):
            if self._peek() == "]":
                break
            place = self._place().inside(f"item {number}")
            yield place, self._value(place, may_be_cut=False)
            if (after := self._peek()) == ",":
                self._advance(self._at + 1)
            elif after != "]":
                found = quote(after) if after else "the end of the file"
                raise TraceError(self._place(), f"expected , or ] in the array, found {found}.")
        self._advance(self._at + 1)

    def _value(self, place: Place, may_be_cut: bool) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                if not _ran_out(error):
                    raise self._not_json(place, error) from None
                held = len(self._text) - self._at
                self._check_length(place, held)
                # Growing by a factor keeps the parsing of a long entry linear.
                if self._read(min(3 * held, LONGEST_ENTRY - held)):
                    continue
                if not self._text.startswith(("{", "["), self._at) and held:
                    raise self._not_json(place, error) from None
                if not may_be_cut or self._text.find("\n", self._at) >= 0:
                    raise TraceError(place, "the file ends before this JSON does.") from None
                value, end = _CUT, len(self._text)
            except _RepeatedField as error:
                raise TraceError(place, f"the field {quote(str(error))} has two values.") from None
            except RecursionError:
                raise TraceError(place, "the JSON is nested too deep.") from None
            except ValueError:
                raise TraceError(place, "a number has too many digits.") from None
            self._check_length(place, end - self._at)
            self._advance(end)
            return value

    def _peek(self) -> str:
        """The next character that is not blank, or nothing at the end."""
        place, skipped = self._place(), 0
        while True:
            blank = _BLANK.match(self._text, self._at)
            assert blank
            skipped += blank.end() - self._at
            self._check_length(place, skipped)
            self._advance(blank.end())
            if self._at < len(self._text) or not self._read(0):
                return self._text[self._at : self._at + 1]

    def _read(self, wanted: int) -> bool:
        """Take in more than `wanted` characters. False if there are none left."""
        parts, got = [self._text[self._at :]], 0
        try:
            for chunk in self._chunks:
                parts.append(chunk)
                if (got := got + len(chunk)) > wanted:
                    break
        except files.DamagedFile as error:
            raise TraceError(self._place(), str(error)) from None
        if got:
            self._text, self._at = "".join(parts), 0
        return got > 0

    def _advance(self, end: int) -> None:
        if lines := self._text.count("\n", self._at, end):
            self._line += lines
            self._column = end - self._text.rfind("\n", self._at, end)
        else:
            self._column += end - self._at
        self._at = end

    def _place(self) -> Place:
        return Place(self._name, self._line)

    def _check_length(self, place: Place, length: int) -> None:
        if length > LONGEST_ENTRY:
            raise TraceError(place, f"the line or object is longer than {LONGEST_ENTRY >> 20} MiB.")

    def _not_json(self, place: Place, error: json.JSONDecodeError) -> TraceError:
        self._advance(error.pos)
        where = f"column {self._column}"
        if self._line != place.line:
            where = f"line {self._line}, {where}"
        if self._text.startswith(files.UNDECODABLE, self._at):
            return TraceError(place, f"not UTF-8 or UTF-16 text at {where}.")
        found = self._text[self._at : self._at + 20].partition("\n")[0]
        return TraceError(
            place,
            f"not JSON at {where} ({error.msg.removesuffix(' at')}; found"
            f" {quote(found) if found else 'the end of the line'}).",
        )


def _ran_out(error: json.JSONDecodeError) -> bool:
    """Whether more text could mend it."""
    return error.msg.startswith("Unterminated") or bool(
        _PART_OF_A_TOKEN.fullmatch(error.doc, error.pos)
    )
