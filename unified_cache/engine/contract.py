"""Checks that an SGLang has what the cache relies on, and that the cache has what it requires.

Only names and signatures can be seen. A call that means something else now passes.
"""

import dis
import inspect
import pkgutil
import re
from collections.abc import Callable, Iterator, Mapping
from inspect import Parameter
from typing import TypeAlias

Uses: TypeAlias = Mapping[str, str]
"""For each "module" or "module:Class" under `sglang.srt`, the members that we use.

`name` must exist. `name(a, b, c=)` must also take `a` and `b` first, and `c` by keyword, and
require nothing else.
"""

_MEMBER = re.compile(r"(\w+)(?:\(([^)]*)\))?")
_POSITIONAL = Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD


def revised(before: Uses, *, new: Uses, gone: Uses | None = None) -> Uses:
    """The contract of a release, given how it differs from another.

    For example, `gone={"mem_cache.common": "free_row"}` drops that member, and
    `new={"mem_cache.common": "free_rows(rows)"}` adds one, or replaces one of the same name.
    """
    members: dict[str, dict[str, str]] = {}
    for path, text in [*before.items(), *new.items()]:
        members.setdefault(path, {}).update({each[1]: each[0] for each in _MEMBER.finditer(text)})
    for path, names in (gone or {}).items():
        for name in names.split():
            del members[path][name]
    return {path: " ".join(each.values()) for path, each in members.items() if each}


def unmet_uses(uses: Uses) -> Iterator[str]:
    """Describe each use that the installed SGLang does not allow."""
    for path, members in uses.items():
        label = f"sglang.srt.{path}".replace(":", ".")
        try:
            owner = pkgutil.resolve_name(f"sglang.srt.{path}{'' if ':' in path else ':'}")
        except (ImportError, AttributeError) as error:
            yield f"{label} is missing ({error})"
            continue
        for member in _MEMBER.finditer(members):
            name, arguments = member.groups()
            if not (hasattr(owner, name) if arguments is not None else has_member(owner, name)):
                yield f"{label}.{name} is missing"
            elif arguments is not None and not _takes(signature(owner, name), arguments):
                yield f"{label}.{name} takes {_outline(signature(owner, name))}, not ({arguments})"


def unmet_overrides(cache: type, base: type) -> Iterator[str]:
    """Describe each method of `base` that the cache lacks, or that rejects the base's arguments."""
    for name in sorted(getattr(cache, "__abstractmethods__", ())):
        yield f"{base.__name__}.{name} is required, and the cache lacks it"
    for name, method in inspect.getmembers(base, inspect.isfunction):
        ours = getattr(cache, name)
        if name.startswith("__") or ours is method or not callable(ours):
            continue
        theirs = signature(base, name)
        if not all(binds(signature(cache, name), *call) for call in _calls(theirs)):
            yield f"{base.__name__}.{name} takes {_outline(theirs)}, and the cache's does not"


def has_member(owner: object, name: str) -> bool:
    """For a class, that includes its fields, and the attributes that its methods set."""
    if hasattr(owner, name):
        return True
    return isinstance(owner, type) and any(
        name in inspect.get_annotations(each) or name in _attributes_set(each)
        for each in owner.__mro__
    )


def signature(owner: object, name: str) -> inspect.Signature:
    """As a caller sees it, which is without `self`."""
    member: Callable[..., object] = getattr(owner, name)
    whole = inspect.signature(member)
    static = isinstance(inspect.getattr_static(owner, name, None), staticmethod)
    if isinstance(owner, type) and inspect.isfunction(member) and not static:
        return whole.replace(parameters=list(whole.parameters.values())[1:])
    return whole


def binds(callee: inspect.Signature, positional: int, keywords: list[str]) -> bool:
    try:
        callee.bind(*range(positional), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def _takes(callee: inspect.Signature, arguments: str) -> bool:
    words = re.findall(r"\w+=?", arguments)
    positional = [word for word in words if not word.endswith("=")]
    keywords = [word[:-1] for word in words if word.endswith("=")]
    in_order = list(callee.parameters)[: len(positional)] == positional
    return in_order and binds(callee, len(positional), keywords)


def _calls(callee: inspect.Signature) -> Iterator[tuple[int, list[str]]]:
    """The shortest call that a signature allows, and the longest."""
    positional = [p for p in callee.parameters.values() if p.kind in _POSITIONAL]
    keywords = [p for p in callee.parameters.values() if p.kind is Parameter.KEYWORD_ONLY]
    yield (
        sum(p.default is p.empty for p in positional),
        [p.name for p in keywords if p.default is p.empty],
    )
    yield len(positional), [p.name for p in keywords]


def _attributes_set(owner: type) -> set[str]:
    return {
        step.argval
        for method in vars(owner).values()
        if inspect.isfunction(method)
        for step in dis.get_instructions(inspect.unwrap(method))
        if step.opname == "STORE_ATTR"
    }


def _outline(callee: inspect.Signature) -> str:
    return f"({', '.join(callee.parameters)})"
