"""Picks the records of requests out of all that a server prints.

A record takes the rest of its line. Whatever stands before it, such as a time, a rank or the name
of a container, is a prefix.
"""

import json
import re
from collections.abc import Generator, Iterator

from unified_cache.traces import entries, reprs
from unified_cache.traces.fields import Row
from unified_cache.traces.notes import Notes
from unified_cache.traces.sglang_log import FINISHED, OPENAI, RECEIVED
from unified_cache.traces.trace import Place, TraceError

MOST_DAMAGED = 0.1
"""Past this share, something cuts the long lines, and the short ones alone would mislead."""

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


def is_start(text: str) -> bool:
    """Whether text that opens like JSON is a server's output all the same."""
    return bool(_FIRST_RECORD.match(text) or _LOG_LINE.search(text))


def records(
    name: str, chunks: Iterator[str], notes: Notes
) -> Generator[tuple[Place, Row], None, bool]:
    """Returns whether there was any."""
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
        elif not count and (passed := passed + len(text)) > entries.LONGEST_ENTRY:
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
    """A line and where its record starts, or a run of other lines, with the line's number."""
    held, line = "", 1
    while True:
        more = entries.read_more(Place(name, line), held, chunks)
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
    """None if it is damaged."""
    is_json = line.startswith("{", start)
    entries.check_size(place, len(line), (entries if is_json else reprs).count_parts(line))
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
    row: Row = {"obj": None} if event == OPENAI else reprs.keywords(line, values)
    if not isinstance(row["obj"], dict | None) or (event == FINISHED and "out" not in row):
        return None
    return {**row, "event": event, "timestamp": times[-1] if times else None}
