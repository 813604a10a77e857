"""The grammar of a command. Nothing else reads a comment's text."""

import re
from dataclasses import dataclass

RERUN_TEST = "/rerun-test"
RERUN_FAILED = "/rerun-failed-ci"
TAG_AND_RERUN = "/tag-and-rerun-ci"

_MAX_TESTS = 10
_QUOTED_CHARACTERS = 200
# No part can hold a dot or begin with a dash, which rules out ".." and options.
_TARGET = re.compile(
    r"(test/registered/(?:\w[\w-]*/)*test_\w+\.py)(?:::(\w+)(?:\.(\w+))?)?", re.ASCII
)


class Refusal(Exception):
    """Why a command runs nothing, in words for whoever gave it."""


@dataclass(frozen=True)
class Target:
    path: str
    names: tuple[str, ...]
    """Nothing, a class or function, or a class and its method."""

    def __str__(self) -> str:
        return f"{self.path}::{'.'.join(self.names)}" if self.names else self.path

    @property
    def node_id(self) -> str:
        """How pytest spells it."""
        return "::".join([self.path, *self.names])


@dataclass(frozen=True)
class Command:
    name: str
    arguments: tuple[str, ...]

    def targets(self) -> list[Target]:
        """The tests that it names. One bad argument refuses them all."""
        if self.name != RERUN_TEST:
            if self.arguments:
                raise Refusal(f"`{self.name}` takes no arguments.")
        elif not 1 <= len(self.arguments) <= _MAX_TESTS:
            raise Refusal(f"`{RERUN_TEST}` takes 1 to {_MAX_TESTS} tests, on its own line.")
        return [_target(word) for word in dict.fromkeys(self.arguments)]


def parse(comment: str) -> Command | None:
    """The command that opens the comment's first line, if there is one."""
    name, *arguments = re.split(r"[ \t]+", re.split(r"[\r\n]", comment)[0].rstrip(" \t"))
    known = name in (RERUN_TEST, RERUN_FAILED, TAG_AND_RERUN)
    return Command(name, tuple(arguments)) if known else None


def quote(text: object) -> str:
    """Someone else's words as a code span, in which they mention and link nothing."""
    shown = str(text)[:_QUOTED_CHARACTERS]
    return "`" + "".join(c if c.isprintable() and c not in "`|" else "?" for c in shown) + "`"


def _target(word: str) -> Target:
    match = _TARGET.fullmatch(word)
    if match is None:
        raise Refusal(
            f"{quote(word)} does not name a test under `test/registered/`. Write"
            " `test/registered/FOLDER/test_NAME.py`, then `::Class` or `::Class.method` if needed."
        )
    path, *names = match.groups()
    return Target(path, tuple(filter(None, names)))
