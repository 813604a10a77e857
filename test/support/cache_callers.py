"""What the installed SGLang's source reads from a tree cache, and how it calls one."""

import ast
import re
from pathlib import Path
from typing import NamedTuple

import sglang

SOURCE = Path(sglang.__path__[0]) / "srt"
NAMES = {"tree_cache", "_tree_cache"}
# Elsewhere `cache` means all sorts of things.
FILES_THAT_SAY_CACHE = {
    "bounded_lpm.py",
    "capacity.py",
    "document_reuse.py",
    "hybrid_pool_assembler.py",
}
TYPES = re.compile(r"\b(BasePrefixCache|UnifiedRadixCache)\b")


class Use(NamedTuple):
    member: str
    file: str
    line: int
    call: ast.Call | None


def uses():
    for path in sorted(SOURCE.rglob("*.py")):
        text = path.read_text()
        names = NAMES | ({"cache", "_cache"} if path.name in FILES_THAT_SAY_CACHE else set())
        if TYPES.search(text) or any(name in text for name in names):
            finder = _Finder(str(path.relative_to(SOURCE)), names)
            finder.visit(ast.parse(text))
            yield from finder.found


class _Finder(ast.NodeVisitor):
    """A cache is known by its name, by its annotation, or by being assigned from another."""

    def __init__(self, file, names):
        self.found = []
        self._file = file
        self._names = names
        self._caches = set()
        self._probed = set()
        self._calls = {}

    def _is_cache(self, node):
        if isinstance(node, ast.Name):
            return node.id in self._names or node.id in self._caches
        return isinstance(node, ast.Attribute) and (
            node.attr in self._names or ast.unparse(node) in self._caches
        )

    def visit_ClassDef(self, node):
        outer = self._caches
        self._caches = outer | ({"self"} if node.name == "BasePrefixCache" else set())
        self.generic_visit(node)
        self._caches = outer

    def visit_FunctionDef(self, node):
        outer, probed = set(self._caches), set(self._probed)
        for argument in [*node.args.args, *node.args.kwonlyargs]:
            if argument.annotation and TYPES.search(ast.unparse(argument.annotation)):
                self._caches.add(argument.arg)
        self.generic_visit(node)
        self._caches = outer | {name for name in self._caches if name.startswith("self.")}
        self._probed = probed

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_Assign(self, node):
        if self._is_cache(node.value):
            self._caches |= {ast.unparse(target) for target in node.targets}
        self.generic_visit(node)

    def visit_Call(self, node):
        self._calls[node.func] = node
        match node:
            case ast.Call(ast.Name("hasattr"), [owner, ast.Constant(name)]):
                if self._is_cache(owner):
                    self._probed.add(name)
        self.generic_visit(node)

    def visit_Attribute(self, node):
        read = isinstance(node.ctx, ast.Load) and node.attr not in self._probed
        if read and self._is_cache(node.value):
            self.found.append(Use(node.attr, self._file, node.lineno, self._calls.get(node)))
        self.generic_visit(node)
