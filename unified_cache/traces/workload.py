"""Makes up tokens for a trace, which records only lengths and which blocks are equal.

Request n writes two pieces of text: piece 2n is the new end of its prompt, and piece 2n + 1 is its
output. Every token of a piece is that piece's number. So two prompts agree exactly as far as the
trace says, never by chance, and a prompt is spelled out only when it is played.

Take blocks of 4 tokens. Request 0 has 10 tokens with the ids [a, b, c], and 3 tokens of output.
Request 1 has 16 tokens with the ids [a, b, d, e]. The trace shows only that they share 8 tokens,
and the stitch says what else they share:

    request 0, and its output     0000 0000 00 111
    request 1, stitch "none"      0000 0000 22 222 222
    request 1, stitch "prompt"    0000 0000 00 222 222
    request 1, stitch "output"    0000 0000 00 111 222
"""

import copy
from array import array
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple, Self

from unified_cache.traces.trace import Record, Trace

STITCHES = ("none", "prompt", "output")
"""What a follow-up shares with the turn before: whole blocks, the prompt, or the output too."""

_NO_PIECE = -1


class _Run(NamedTuple):
    """The positions of a prompt that one piece fills."""

    piece: int
    start: int
    end: int


class Workload:
    """Yields each request's prompt and output, the same on every pass.

    A request follows up an earlier one if it leaves the known blocks right after that one's last
    whole block, and is long enough to hold its prompt and output. Sharing only the first block
    does not count: that is a system prompt. A request has one follow-up at most. A server's own
    recording says what each request shares, so there nothing is guessed and the stitch is ignored.
    """

    def __init__(self, trace: Trace, stitch: str | Sequence[str] = "prompt") -> None:
        """`stitch` is for all the requests, or has an entry for each."""
        stitches = [stitch] * len(trace) if isinstance(stitch, str) else stitch
        if unknown := set(stitches) - set(STITCHES):
            raise ValueError(f"unknown stitch {min(unknown)!r}. Use one of: {', '.join(STITCHES)}.")
        self.stitch = stitch
        self.records = tuple(trace.records)
        # For each piece: the piece that it follows, and the position at which it starts.
        self._continues, self._starts = array("q"), array("q")
        self.numbers: Sequence[int] = range(len(trace))
        """Each record's index in the whole trace. It differs from the index here after `only`."""
        self._lay_out(trace, stitches)

    def __len__(self) -> int:
        return len(self.records)

    def __iter__(self) -> Iterator[tuple["array[int]", "array[int]"]]:
        return map(self.text, range(len(self)))

    def text(self, place: int) -> tuple["array[int]", "array[int]"]:
        """The prompt and the output of the request at that index."""
        number, record, prompt = self.numbers[place], self.records[place], array("q")
        for piece, start, end in reversed(self._runs(number, record)):
            prompt += array("q", [piece]) * (end - start)
        return prompt, array("q", [2 * number + 1]) * record.output_length

    @property
    def pieces(self) -> int:
        """Every token is below this number."""
        return len(self._starts)

    @property
    def longest(self) -> int:
        """The most tokens of any request, with its output."""
        return max(record.input_length + record.output_length for record in self.records)

    def ceilings(self, page: int) -> list[int]:
        """Each request's hit if all earlier ones were kept, and could be resumed at any page."""
        computed = array("q", self._starts)  # the position that each piece has reached
        hits = []
        for number, record in zip(self.numbers, self.records, strict=True):
            known = 0
            for piece, start, end in self._runs(number, record):
                if computed[piece] > start:
                    known = max(known, min(end, computed[piece]))
                computed[piece] = max(computed[piece], end)
            # The last token of an output is never computed, and that of a prompt always is.
            computed[2 * number + 1] += record.output_length - 1
            hits.append(min(known, record.input_length - 1) // page * page)
        return hits

    def only(self, places: Sequence[int]) -> Self:
        """A workload of the requests at these indexes, which keep their tokens."""
        part = copy.copy(self)
        part.records = tuple(self.records[place] for place in places)
        part.numbers = [self.numbers[place] for place in places]
        return part

    def parents(self) -> list[int | None]:
        """For each request, the index of the earlier turn of its conversation, or None.

        The earlier turn is the request that wrote the last piece that this one reuses, provided
        that they share over half of that request's prompt.
        """
        places = {number: place for place, number in enumerate(self.numbers)}
        parents: list[int | None] = []
        for number in self.numbers:
            earlier, shared = places.get(self._continues[2 * number] // 2), self._starts[2 * number]
            goes_on = earlier is not None and 2 * shared > self.records[earlier].input_length
            parents.append(earlier if goes_on else None)
        return parents

    def conversations(self) -> list[list[int]]:
        """The indexes of each conversation's requests.

        A first turn with several children is a shared system prompt, and only one goes on from it.
        A later turn with several has been retried or edited, within the same conversation.
        """
        homes: list[list[int]] = []
        named: dict[int, list[int]] = {}
        for place, parent in enumerate(self.parents()):
            if (name := self.records[place].conversation) is not None:
                home = named.setdefault(name, [])
            elif parent is None or (homes[parent][0] == parent and homes[parent][1:]):
                home = []
            else:
                home = homes[parent]
            home.append(place)
            homes.append(home)
        return [home for place, home in enumerate(homes) if home[0] == place]

    def _runs(self, number: int, record: Record) -> list[_Run]:
        """A prompt, from its end back to its start."""
        runs, piece, end = [], 2 * number, record.input_length
        while end:
            if (start := self._starts[piece]) < end:
                runs.append(_Run(piece, start, end))
                end = start
            piece = self._continues[piece]
        return runs

    def _lay_out(self, trace: Trace, stitches: Sequence[str]) -> None:
        """Work out, for each prompt, which piece its new text follows and where it starts."""
        size = trace.block_size
        first_piece: dict[int, int] = {}  # for each block, the piece that first wrote it
        open_turns: dict[int, int] = {}  # requests with no follow-up yet, by last whole block
        ends: dict[Hashable, tuple[int, int]] = {}  # a recording's ids, to (piece, length)
        for number, (record, stitch) in enumerate(zip(self.records, stitches, strict=True)):
            blocks, length = trace.blocks(record), record.input_length
            known = len(blocks)  # becomes the count of leading blocks that earlier requests had
            while known and blocks[known - 1] not in first_piece:
                known -= 1
                first_piece[blocks[known]] = 2 * number
            piece, start = first_piece[blocks[known - 1]] if known else _NO_PIECE, known * size
            # The shared text may go on past the last whole block, as recorded or as stitched.
            if (recorded := record.recorded) is not None:
                if recorded.continues in ends and start < ends[recorded.continues][1] <= length:
                    piece, start = ends[recorded.continues]
                output = 2 * number + 1
                ends.setdefault(recorded.prompt_end, (2 * number, length))
                ends.setdefault(recorded.output_end, (output, length + record.output_length))
                for block in trace.blocks(record._replace(last_block=recorded.last_block)):
                    first_piece.setdefault(block, output)
            elif stitch != "none" and size < start < length and blocks[known - 1] in open_turns:
                turn = self.records[open_turns[blocks[known - 1]]]
                if turn.input_length + turn.output_length <= length:
                    piece, start = 2 * open_turns.pop(blocks[known - 1]), turn.input_length
                    if stitch == "output":
                        piece, start = piece + 1, start + turn.output_length
            self._continues.extend((piece, 2 * number))
            self._starts.extend((start, length))
            if length >= size:
                open_turns[blocks[length // size - 1]] = number
