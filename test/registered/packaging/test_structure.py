"""The package's layers and each class's privacy, read from the source."""

import ast
import sys
from collections import Counter, defaultdict
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.commands import ROOT

register_cpu_ci(est_time=5, suite="unit")
pytestmark = pytest.mark.without_sglang

PACKAGE = "unified_cache"
SERVER = [
    "names",
    "settings",
    "core",
    "engine",
    "routes",
    "sizing",
    "metrics",
    "host",
    "storage",
    "admission",
    "cache",
    "startup",
    "releases",
    "plugin",
]
TOOLS = ["replay", "launch", "plan", "tools", "__main__"]
MAY_IMPORT = {
    **{layer: set(SERVER[:at]) for at, layer in enumerate(SERVER)},
    **{
        layer: {*SERVER, "__init__", "cpu", "shrunk", "traces", *TOOLS[:at]}
        for at, layer in enumerate(TOOLS)
    },
    "core": set(),
    "traces": {"names", "core"},
    "cpu": set(SERVER),
    "shrunk": {*SERVER, "cpu"},
    "__init__": set(SERVER),
}
MAY_IMPORT["plugin"].add("__init__")
MOST_FILES = 20
FOREIGN_PRIVATE_NAMES = {
    "a named tuple's public methods": "_asdict _fields _make _replace",
    "a public function of os": "_exit",
    "argparse's list of flags, which has no public form": "_option_string_actions",
    "SGLang's leak check": "_check_all_pools _check_req_pool _check_tree_cache",
    "SGLang's host transfers": """
        _l2_load_transfers _l2_transfers _move_op_indices _move_write_operation
        _generate_storage_config _evictor _host_page_buffer_view _shared_backing
    """,
    "SGLang's pools and settings": """
        _radix_eviction_policy_explicitly_set _static_tree_shape
        _cell_size _full_cell_bytes _swa_cell_bytes _unified
        _calculate_mamba_ratio _handle_max_mamba_cache _profile_available_bytes _unified_sized
        _fused_draft_for_mamba_factory _fused_draft_for_swa_factory _mamba_slot_cost
        _peer_drainable_hole_bytes _raw_input
    """,
    "the gauge that an operator has chosen": "_gauge_cls",
}


def read_package():
    """Each module's syntax tree, with relative imports made absolute."""
    modules = {}
    for path in sorted((ROOT / PACKAGE).rglob("*.py")):
        parts = path.relative_to(ROOT).with_suffix("").parts
        tree = modules[".".join(parts).removesuffix(".__init__")] = ast.parse(path.read_text())
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom):
                name = "." * node.level + (node.module or "")
                node.module = resolve_name(name, ".".join(parts[:-1]))
    return modules


MODULES = read_package()


def lineage(module):
    parts = module.split(".")
    return {".".join(parts[:end]) for end in range(1, len(parts) + 1)}


def import_graph(modules):
    """Every import counts, even in a function or under TYPE_CHECKING."""
    graph = {}
    for module, tree in modules.items():
        named = set()
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                named |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                dotted = (f"{node.module}.{alias.name}" for alias in node.names)
                named |= {name if name in modules else node.module for name in dotted}
        # Importing a module also runs the packages above it, but for the importer's own.
        above = {package for name in named for package in lineage(name)} - lineage(module)
        graph[module] = (named | above) & modules.keys()
    return graph


def cycle(modules):
    try:
        TopologicalSorter(import_graph(modules)).prepare()
    except CycleError as error:
        return error.args[1]
    return []


def layer(module):
    return [*module.split("."), "__init__"][1]


def upward_imports(modules):
    return [
        f"{module} imports {name}"
        for module, names in import_graph(modules).items()
        for name in sorted(names)
        if layer(name) not in {layer(module), *MAY_IMPORT[layer(module)]}
    ]


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def attributes(tree):
    """The owner's source, the name and the node of each private attribute that is touched."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(owner, name) | ast.Call(
                ast.Name("getattr" | "setattr" | "hasattr" | "delattr"),
                [owner, ast.Constant(name), *_],
            ) if is_private(name):
                yield ast.unparse(owner), name, node


def trespasses(modules):
    foreign = set(" ".join(FOREIGN_PRIVATE_NAMES.values()).split())
    found = []
    for module, tree in modules.items():
        for owner, name, node in attributes(tree):
            if owner not in ("self", "cls", "super()") and name not in foreign:
                found.append(f"{module}:{node.lineno} touches {owner}.{name}")
        found += [
            f"{module}:{node.lineno} imports {alias.name}"
            for node in ast.walk(tree)
            if isinstance(node, ast.ImportFrom)
            for alias in node.names
            if is_private(alias.name) and alias.name not in foreign
        ]
    return found


def private_fields(definition):
    """Those that a class assigns or declares."""
    in_body = {
        target.id
        for node in definition.body
        if isinstance(node, ast.Assign | ast.AnnAssign)
        for target in ast.walk(node)
        if isinstance(target, ast.Name) and isinstance(target.ctx, ast.Store)
    }
    return set(filter(is_private, in_body)) | {
        name
        for owner, name, node in attributes(definition)
        if owner in ("self", "cls") and isinstance(getattr(node, "ctx", None), ast.Store)
    }


def shared_fields(modules):
    classes = {
        f"{module}.{node.name}": (module, node)
        for module, tree in modules.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.ClassDef)
    }

    def resolve(module, dotted):
        first, dot, rest = dotted.partition(".")
        for node in ast.walk(modules[module]):
            for alias in node.names if isinstance(node, ast.ImportFrom) else ():
                if (alias.asname or alias.name) == first:
                    name = f"{node.module}.{alias.name}{dot}{rest}"
                    passed_on = name not in classes and node.module in modules and not dot
                    return resolve(node.module, alias.name) if passed_on else name
        return dotted if dotted in classes else f"{module}.{dotted}"

    def family(name):
        """A class and our classes that it inherits from."""
        module, definition = classes[name]
        bases = (resolve(module, ast.unparse(base).partition("[")[0]) for base in definition.bases)
        return {name}.union(*(family(base) for base in bases if base in classes))

    found = set()
    for members in map(family, classes):
        for user in members:
            used = {name for owner, name, _ in attributes(classes[user][1]) if owner == "self"}
            for other in members - {user}:
                for field in used & private_fields(classes[other][1]):
                    found.add(f"{user} uses {field} of {other}")
    return sorted(found)


def uses_of_any(modules):
    return [
        f"{module}:{node.lineno}"
        for module, tree in modules.items()
        for node in ast.walk(tree)
        if layer(module) == "core"
        and "Any" in (getattr(node, field, None) for field in ("id", "attr", "name"))
    ]


def frees_elsewhere(modules):
    """Calls to the pools' own frees, which know nothing of who may still read a slot."""
    frees = {"free_kv", "free_window", "free_states", "free_row"}
    return [
        f"{module}:{node.lineno}"
        for module, tree in modules.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute)
        and node.attr in frees
        and module.rpartition(".")[2] not in ("reclaim", "pools")
    ]


def fields_with_several_writers(modules):
    """Of an `Attempt`, which every step of a request reads."""
    writers = defaultdict(set)
    for module, tree in modules.items():
        for node in ast.walk(tree):
            match node:
                case ast.Attribute(ast.Name("attempt"), field, ast.Store()):
                    writers[field].add(module)
    return {field: names for field, names in writers.items() if len(names) > 1}


def test_no_modules_import_each_other():
    assert cycle(MODULES) == []


def test_packages_import_one_way():
    assert set(map(layer, MODULES)) == set(MAY_IMPORT)
    assert upward_imports(MODULES) == []


def test_nothing_touches_what_is_private_to_another():
    assert trespasses(MODULES) == []


def test_no_class_shares_a_private_field_with_another():
    assert shared_fields(MODULES) == []


def test_the_core_is_typed_throughout():
    assert uses_of_any(MODULES) == []


def test_no_folder_is_too_full_to_read():
    files = Counter(path.parent for path in (ROOT / PACKAGE).rglob("*.py"))
    assert [folder for folder, count in files.items() if count > MOST_FILES] == []


def test_each_field_of_an_attempt_has_one_writer():
    assert fields_with_several_writers(MODULES) == {}


def test_one_module_frees():
    assert frees_elsewhere(MODULES) == []


BASE = "class Base:\n    def __init__(self):\n        self._slots = []"
FROM_A = f"from {PACKAGE}.core.a import Base\n"


@pytest.mark.parametrize(
    ("check", "a", "b"),
    [
        (cycle, f"def f():\n    from {PACKAGE}.core import b", FROM_A),
        (cycle, f"if TYPE_CHECKING:\n    import {PACKAGE}.core.b", FROM_A),
        (upward_imports, f"def f():\n    from {PACKAGE}.cache import api", ""),
        (trespasses, "def f(tree):\n    return tree._root", ""),
        (trespasses, "def f(self):\n    return getattr(self.tree, '_root')", ""),
        (shared_fields, BASE, FROM_A + "class Sub(Base):\n    def f(self):\n        self._slots"),
        (
            shared_fields,
            BASE,
            FROM_A + "class Mix:\n    def f(self):\n        self._slots\nclass C(Mix, Base): ...",
        ),
        (frees_elsewhere, "def f(pools):\n    pools.free_kv([])", ""),
        (fields_with_several_writers, "attempt.hit = 0", "attempt.hit += 1"),
        (uses_of_any, "from typing import Any as Slots", ""),
        (uses_of_any, "import typing\nslots: typing.Any", ""),
    ],
)
def test_each_check_finds_its_fault(check, a, b):
    sources = {"core.a": a, "core.b": b, "cache": ""}
    assert check({f"{PACKAGE}.{name}": ast.parse(source) for name, source in sources.items()})


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
