"""A trace in memory, whatever form its file had."""

from array import array
from collections.abc import Hashable, Iterable, Sequence
from datetime import datetime
from typing import NamedTuple

NO_BLOCK = -1
BLOCK_SIZE = 512
"""Of Mooncake's own traces."""


def printable(text: str) -> str:
    """Escapes what a terminal would act on. File names and traces come from anywhere."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


class Place(NamedTuple):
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


class Recorded(NamedTuple):
    """What a server's own recording adds to a request. An id names a whole prefix."""

    start: float
    end: float
    """In milliseconds."""
    prompt_end: Hashable
    output_end: Hashable
    continues: Hashable
    """The deepest end of an earlier prompt or output that the prompt passes, or None."""
    last_block: int = NO_BLOCK
    """Of the prompt and the output together."""


class Arrival(NamedTuple):
    """One request, as a reader found it."""

    place: Place
    time: float | datetime | None
    input_length: int
    output_length: int
    ids: Sequence[Hashable]
    scope: Hashable = None
    """Requests share blocks only with those of equal scope."""
    recorded: Recorded | None = None
    ids_with_output: Sequence[Hashable] = ()


class Record(NamedTuple):
    """One request."""

    place: Place
    input_length: int
    output_length: int
    last_block: int
    """It stands for all the blocks of the prompt: see `Trace.blocks`."""
    recorded: Recorded | None = None
    conversation: int | None = None
    """Equal for the turns of a whole conversation. Each waits for the one before it."""


class Trace:
    """Requests in order of arrival. Their prompts are paths in one tree of numbered blocks."""

    def __init__(self, block_size: int = BLOCK_SIZE) -> None:
        self.block_size = block_size
        self.records: list[Record] = []
        self.warnings: list[str] = []
        """What reading it skipped or assumed."""
        self._parents = array("q")
        self._names: list[Hashable] = []
        # Most blocks are numbered right after their parent. Only the others need looking up.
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
        """The number of the last of these blocks."""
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
