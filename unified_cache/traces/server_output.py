"""Finds the rows among all that a server prints, and reads SGLang's text log as if it were JSON.

A record takes the rest of its line. What stands before it, such as a rank or a container's name, is
ignored but for the time. So this line gives the row below it:

    web | [2026-01-05 10:00:00] Receive: obj=GenerateReqInput(rid='a', input_ids=[1, 2])
    {"obj": {"rid": "a", "input_ids": [1, 2]}, "event": "request.received", "timestamp": "2026-..."}
"""

import ast
import json
import re
import warnings
from collections.abc import Generator, Iterator
from contextlib import suppress

from unified_cache.traces import files
from unified_cache.traces.fields import CUT, Row
from unified_cache.traces.formats.sglang_log import FINISHED, OPENAI, RECEIVED
from unified_cache.traces.trace import Notes, Place, TraceError

MOST_DAMAGED = 0.1
"""The share of records that may be damaged. More suggests that a log collector cuts long lines,
and the short requests alone would give a misleading hit rate.
"""

_TEXT_EVENTS = {"Receive: ": RECEIVED, "Receive OpenAI: ": OPENAI, "Finish: ": FINISHED}
_EVENT = r'\{"timestamp": ?"[^"\n]{0,40}", ?"event": ?"request\.(?:received|finished)'
_METRICS = r'\{"request_parameters": ?"'
_RECORD = re.compile(
    rf'{_EVENT}|{_METRICS}|\{{"schema": ?"dynamo\.'
    r"|Receive: (?=obj=)|Receive OpenAI: (?=obj=)|Finish: (?=obj=)"
)
_FIRST_RECORD = re.compile(rf'[\s\ufeff]*(?:{_EVENT}[^\n]*"obj":|{_METRICS})')
_LOG_LINE = re.compile(r"\n\[\d{4}-\d\d-\d\d ")
_TIME = re.compile(r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(?:\.\d+)?")
_LONGEST_PREFIX = 500
_NOT_BLANK = re.compile(r"[^\s\ufeff].*")
_DECODER = json.JSONDecoder()

# The syntax of the values in the text log.
_STRING = re.compile(r"""b?'[^'\\]*+(?:\\.[^'\\]*+)*+'|b?"[^"\\]*+(?:\\.[^"\\]*+)*+\"""")
_TOKEN_IDS = re.compile(r"\[[\d, ]*+\]")
_OPENING = re.compile(r"[\[{]|[\w.]*+\(")
_OTHER = re.compile(r"<(?:[^<>]|<[^<>]*+>)*+>|[^,:()\[\]{}]++")
_KEYWORD = re.compile(r"(\w++)=")
_CLOSING = {"[": "]", "{": "}", "(": ")"}
_CONSTANTS = {"None": None, "True": True, "False": False}
_GAP = f" {CUT} "


def is_start(text: str) -> bool:
    """Whether text that opens like JSON is a server's output all the same."""
    return bool(_FIRST_RECORD.match(text) or _LOG_LINE.search(text))


def rows(
    name: str, chunks: Iterator[str], notes: Notes
) -> Generator[tuple[Place, Row], None, bool]:
    """Yield each record as a row, and return whether there was any. Other lines are noted."""
    count, passed = 0, 0
    damaged: list[Place] = []
    first_other, others = None, 0
    for line, text, start in _pieces(name, chunks):
        if start is not None:
            place, count = Place(name, line), count + 1
            if (row := _record(place, text, start)) is None:
                damaged.append(place)
            else:
                yield place, row
        elif not count and (passed := passed + len(text)) > files.LONGEST_ROW:
            break
        elif other := _NOT_BLANK.search(text):
            first_other = first_other or Place(name, line + text.count("\n", 0, other.start()))
            others += len(_NOT_BLANK.findall(text))
    if len(damaged) > max(1, MOST_DAMAGED * count) or len(damaged) == count > 0:
        cause = f"this record is cut short or damaged ({len(damaged):,} of {count:,} are)."
        raise TraceError(damaged[0], f"{cause} Give the files as SGLang wrote them.")
    for place in damaged:
        notes.add(place, "a record that is cut short or damaged", "It was skipped.")
    if count and first_other:
        notes.add(first_other, "a line that records no request", "It was skipped.", others)
    return count > 0


def _pieces(name: str, chunks: Iterator[str]) -> Iterator[tuple[int, str, int | None]]:
    """Split the text into lines that hold a record, and the runs of other lines between them.

    Yields the line number, the text, and where in it the record starts, or None for a run.
    """
    held, line = "", 1
    while True:
        more = files.read_more(Place(name, line), held, chunks)
        lines, newline, held = (held + (more or "\n")).rpartition("\n")
        text, at = lines + newline, 0
        while found := _RECORD.search(text, at):
            start, end = text.rfind("\n", 0, found.start()) + 1, text.index("\n", found.end())
            yield line, text[at:start], None
            line += text.count("\n", at, start)
            yield line, text[start:end], found.start() - start
            at, line = end + 1, line + 1
        yield line, text[at:], None
        line += text.count("\n", at)
        if not more:
            return


def _record(place: Place, line: str, start: int) -> Row | None:
    """Parse the JSON or text record at `start`. None if it is damaged."""
    is_json = line.startswith("{", start)
    files.check_size(place, len(line), (files.count_parts if is_json else _count_parts)(line))
    try:
        return _DECODER.raw_decode(line, start)[0] if is_json else _text_record(line, start)
    except RecursionError:
        raise TraceError(place, "the record is nested too deep.") from None
    except ValueError:
        return None


def _text_record(line: str, start: int) -> Row | None:
    values = line.index("obj=", start)
    event = _TEXT_EVENTS[line[start:values]]
    # SGLang's own time is the last in the prefix.
    times = _TIME.findall(line, max(0, start - _LONGEST_PREFIX), start)
    # An event of the OpenAI API is not played, so it need not be parsed.
    row: Row = {"obj": None} if event == OPENAI else keywords(line, values)
    if not isinstance(row["obj"], dict | None) or (event == FINISHED and "out" not in row):
        return None
    return {**row, "event": event, "timestamp": times[-1] if times else None}


def _count_parts(text: str) -> int:
    """Like `files.count_parts`, for Python's syntax."""
    return sum(map(text.count, "[{(")) + (text.count("'") + text.count('"')) // 2


def keywords(text: str, at: int) -> Row:
    """Parse `name=value, name=value`, where each value is a Python repr, or raise ValueError.

    `ast` cannot do it: the text has objects in angle brackets, and " ... " where a value was cut.
    """
    row: Row = {}
    while keyword := _KEYWORD.match(text, at):
        row[keyword[1]], at = _value(text, keyword.end())
        if not text.startswith(", ", at):
            break
        at += 2
    return row


def _value(text: str, at: int) -> tuple[object, int]:
    """A value and its end. `[1] ... [9]` becomes [1, CUT, 9], as SGLang's JSON log has it."""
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
    """The items up to `closing`: a dict if they have names, as a dataclass's do, or else a list."""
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
