"""A trace in memory, whatever its format was, and the errors and warnings of reading one."""

from array import array
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

NO_BLOCK = -1
"""The parent of a prompt's first block."""
MOONCAKE_BLOCK_SIZE = 512

MOST_KINDS = 40
"""The most kinds of warning. A kind may quote the log, so a log could cause any number."""


def printable(text: str) -> str:
    """Escapes what a terminal would act on. File names and traces come from anywhere."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


class Place(NamedTuple):
    """Where in the input something is, for messages."""

    file: str
    line: int | None = None
    within: str = ""
    """Which of the line's requests, if it has several."""

    def __str__(self) -> str:
        line = "" if self.line is None else f"line {self.line}"
        return printable(", ".join(filter(None, (self.file, line, self.within))))

    def inside(self, part: str) -> "Place":
        return self._replace(within=f"{self.within}, {part}" if self.within else part)


class TraceError(ValueError):
    def __init__(self, place: Place, cause: str) -> None:
        super().__init__(f"{place}: {printable(cause)}")
        self.place, self.cause = place, cause


@dataclass
class _Note:
    first: Place
    last: Place
    effect: str
    count: int


class Notes:
    """Collects what reading skipped or assumed, so that each kind gives one warning with a count.

    `add(place, "a request that failed", "It was skipped.")` on 31 lines becomes
    "log.jsonl, line 12: a request that failed (31 such in all). It was skipped."
    """

    def __init__(self) -> None:
        self._notes: dict[str, _Note] = {}

    def add(self, place: Place, kind: str, effect: str, count: int = 1) -> None:
        """Repeated calls for one place count once. The kind's first `effect` is the one shown."""
        if kind not in self._notes and len(self._notes) >= MOST_KINDS:
            kind, effect = "further kinds of content", "They were not read either."
        if (note := self._notes.get(kind)) is None:
            self._notes[kind] = _Note(place, place, effect, count)
        elif place != note.last:
            note.last, note.count = place, note.count + count

    def report(self, warn: Callable[[Place, str], None]) -> None:
        for kind, note in self._notes.items():
            warn(note.first, f"{kind} ({note.count:,} such in all). {note.effect}")


class Asked(NamedTuple):
    """What a recorded request's client has told the cache."""

    priority: int | None = None
    retain_seconds: float | None = None
    """Of its hint. It is 0 for a release."""
    tenant: str | None = None
    breakpoints: tuple[int, ...] = ()


class Recorded(NamedTuple):
    """What UNIFIED_CACHE_RECORD adds to a request: its times, and exactly what it shares."""

    start: float
    end: float
    """When the request was admitted and when it finished, in milliseconds."""
    prompt_end: Hashable
    output_end: Hashable
    """Ids for the whole prompt, and for the prompt with its output."""
    continues: Hashable
    """The longest earlier `prompt_end` or `output_end` that this prompt starts with, or None."""
    last_block: int = NO_BLOCK
    """Like `Record.last_block`, but for the prompt with its output."""
    queued: float = 0
    """How many milliseconds it had waited before `start`."""
    asked: Asked = Asked()


class Record(NamedTuple):
    """One request of a trace."""

    place: Place
    input_length: int
    output_length: int
    last_block: int
    """The prompt's last block. `Trace.blocks` finds the others from it."""
    recorded: Recorded | None = None
    conversation: int | None = None
    """Equal for the turns of a whole conversation. Each waits for the one before it."""
    seconds: float | None = None
    """When it arrived, by the trace's own clock."""


class Trace:
    """Requests in order of arrival. Their prompts are paths in one tree of numbered blocks.

    Prompts with the ids [a, b, c], [a, b, d] and [b] get the blocks [0, 1, 2], [0, 1, 3] and [4].
    A record stores only its last block, so a shared prefix takes memory once.
    """

    def __init__(self, block_size: int = MOONCAKE_BLOCK_SIZE) -> None:
        self.block_size = block_size
        self.records: list[Record] = []
        self.warnings: list[str] = []
        """What reading it skipped or assumed."""
        self._parents = array("q")
        self._names: list[Hashable] = []
        # From (parent, id) to block. Most blocks are number parent + 1, and need no entry.
        self._branches: dict[tuple[int, Hashable], int] = {}

    def __len__(self) -> int:
        return len(self.records)

    @property
    def distinct_blocks(self) -> int:
        return len(self._parents)

    def warn(self, place: Place, text: str) -> None:
        self.warnings.append(f"{place}: {printable(text)}")

    def add(
        self, place: Place, input_length: int, output_length: int, ids: Iterable[Hashable]
    ) -> None:
        """Two prompts share a block if their ids agree up to and including it."""
        block = self.path(ids)
        # A request with no output still has its prompt computed, which yields one token.
        self.records.append(Record(place, input_length, max(1, output_length), block))

    def path(self, ids: Iterable[Hashable]) -> int:
        """Add the blocks that the tree lacks, and return the number of the last id's block."""
        block, parents, names = NO_BLOCK, self._parents, self._names
        for name in ids:
            parent, block, new = block, block + 1, len(parents)
            if block < new and (parents[block] != parent or names[block] != name):
                block = self._branches.setdefault((parent, name), new)
            if block == new:
                parents.append(parent)
                names.append(name)
        return block

    def extend(self, other: "Trace", records: Iterable[Record], scope: Hashable) -> None:
        """Append requests of another trace. They share blocks only with those of equal scope."""
        if other.block_size != self.block_size:
            raise ValueError(f"cannot join blocks of {self.block_size} and {other.block_size}.")
        for record in records:
            ids = ((scope, block) for block in other.blocks(record))
            self.add(record.place, record.input_length, record.output_length, ids)

    def blocks(self, record: Record) -> list[int]:
        """The blocks of a prompt, first to last."""
        path, block = [], record.last_block
        while block != NO_BLOCK:
            path.append(block)
            block = self._parents[block]
        return path[::-1]
