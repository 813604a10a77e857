"""A launch line as people paste it, and the GPU that it is for. This does not import SGLang."""

import re
import shlex
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import NamedTuple, Self

_COMMAND = "python", "-m", "sglang.launch_server"
DYNAMO = "dynamo.sglang"
_FLAG = re.compile(r"--?[a-z][\w-]*(=|$)", re.IGNORECASE)
_VARIABLE = re.compile(r"[A-Za-z_]\w*=", re.ASCII)
# Matches quoted text (group 1, kept) or a comment. shlex would also cut at a # inside a word.
_COMMENT = re.compile(r"""('[^']*'|"(?:\\.|[^"\\])*"|\\.)|(?<!\S)#.*""")
_SECRET = re.compile(r"key|password|secret|token(?!s|izer)|extra-config", re.IGNORECASE)


class LaunchError(ValueError):
    """The line, or a file that it names, cannot be read. The message names the cause."""


class RefusedError(LaunchError):
    """A server would not start with this line."""

    def __init__(self, reasons: Sequence[str]) -> None:
        super().__init__(f"this launch line would not start: {' '.join(reasons)}")
        self.reasons = list(reasons)


@dataclass(frozen=True)
class Line:
    flags: tuple[str, ...]
    command: tuple[str, ...] = _COMMAND
    """All that stands before the flags. It is never run."""

    @classmethod
    def parse(cls, words: Sequence[str]) -> Self:
        """Raises LaunchError."""
        if len(words) == 1:
            try:
                text = _COMMENT.sub(r"\1", re.sub(r"\\\r?\n", " ", words[0]))
                words = shlex.split(text)
            except ValueError as error:
                raise LaunchError(f"the launch line cannot be split into words: {error}.") from None
        start = _end_of_command(words)
        command, flags = tuple(words[:start]), tuple(words[start:])
        if command[-1:] == ("serve",):
            flags = cls(flags).without("--model-type", exactly=True).flags
            if flags and not flags[0].startswith("-"):
                flags = "--model-path", *flags
        elif all(map(_VARIABLE.match, command)):
            command += _COMMAND
        if not flags:
            raise LaunchError("the launch line has no flags. It needs at least --model-path.")
        if not flags[0].startswith("-"):
            raise LaunchError(
                f"the launch line begins with {flags[0]!r}. Give SGLang's flags, alone or after"
                f" `python -m sglang.launch_server`, `sglang serve` or `python -m {DYNAMO}`."
            )
        return cls(flags, command)

    @property
    def variables(self) -> dict[str, str]:
        return dict(word.split("=", 1) for word in self.command if _VARIABLE.match(word))

    def groups(self) -> list[tuple[str, ...]]:
        """Each flag with its values."""
        starts = [at for at, word in enumerate(self.flags) if not at or _FLAG.match(word)]
        return [self.flags[a:b] for a, b in zip(starts, [*starts[1:], None], strict=False)]

    def has(self, flag: str) -> bool:
        return self.without(flag) != self

    def value_of(self, flag: str) -> str | None:
        """The flag's value. If the flag is given several times, its last."""
        others = self.without(flag).groups()
        found = [group for group in self.groups() if group not in others]
        return (*found[-1][0].split("=", 1), *found[-1][1:], None)[1] if found else None

    def without(self, *flags: str, exactly: bool = False) -> Self:
        """Drop these flags and, unless `exactly`, the abbreviations that SGLang takes for them."""

        def is_named(word: str) -> bool:
            name = word.partition("=")[0]
            return name in flags if exactly else any(flag.startswith(name) for flag in flags)

        kept = (group for group in self.groups() if not is_named(group[0]))
        return replace(self, flags=tuple(word for group in kept for word in group))

    def plus(self, *words: str) -> Self:
        """Add flags with their values, in place of any that the line has under those names."""
        others = self.without(*filter(_FLAG.match, words))
        return replace(self, flags=(*others.flags, *words))

    def without_secrets(self) -> Self:
        """Hide keys and passwords, for a report that may be passed around."""

        def hide(name: str, *values: str) -> tuple[str, ...]:
            stem, equals, _ = name.partition("=")
            if not _SECRET.search(stem) or not (equals or values):
                return name, *values
            return (f"{stem}=HIDDEN",) if equals else (name, "HIDDEN")

        command = (hide(word)[0] for word in self.command)
        flags = (word for group in self.groups() for word in hide(*group))
        return type(self)(tuple(flags), tuple(command))

    def for_shell(self, width: int) -> str:
        """Quote the words and wrap them at `width`. A flag stays on one line with its values."""
        lines = [" ".join(map(_quote_in_command, self.command))]
        for flag in map(shlex.join, self.groups()):
            if len(lines[-1]) + len(flag) < width:
                lines[-1] += f" {flag}"
            else:
                lines.append(f"  {flag}")
        return " \\\n".join(lines)


def _end_of_command(words: Sequence[str]) -> int:
    for at, word in enumerate(words):
        if word in ("sglang.launch_server", DYNAMO):
            return at + 1
        if word == "serve" and at and PurePath(words[at - 1]).name == "sglang":
            return at + 1
    return next((at for at, word in enumerate(words) if not _VARIABLE.match(word)), len(words))


def _quote_in_command(word: str) -> str:
    """A shell takes a word for a variable only if its name is not in quotes."""
    start = found.end() if (found := _VARIABLE.match(word)) else 0
    return word[:start] + shlex.quote(word[start:])


class Gpu(NamedTuple):
    name: str
    capability: tuple[int, int]
    gib: int
    """Its memory, from which SGLang picks defaults such as the chunk size. It sizes no pool."""


GPUS = {
    "a100": Gpu("A100", (8, 0), 80),
    "h100": Gpu("H100", (9, 0), 80),
    "h200": Gpu("H200", (9, 0), 140),
    "b200": Gpu("B200", (10, 0), 179),
}
DEFAULT_GPU = "h100"
assumed_gpu = ContextVar("assumed_gpu", default=GPUS[DEFAULT_GPU])
