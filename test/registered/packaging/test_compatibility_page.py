"""docs/compatibility.md claims nothing that no test stands behind."""

import ast
import re
import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.commands import ROOT

register_cpu_ci(est_time=3, suite="unit")

PAGE = (ROOT / "docs" / "compatibility.md").read_text()
TEST_NAME = re.compile(r"`(\w+\.py)::(\w+)`")
ENTRIES = {"server", "in process", "refused", "absent"}


def defined_in(file_name):
    return {
        node.name
        for path in (ROOT / "test" / "registered").rglob(file_name)
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.FunctionDef | ast.ClassDef)
    }


def test_every_test_that_it_names_exists():
    named = TEST_NAME.findall(PAGE)
    assert len(named) == PAGE.count("::") > 0
    assert [(file, test) for file, test in named if test not in defined_in(file)] == []


def test_every_feature_has_an_entry_for_each_release_and_names_a_test():
    rows = [line.strip("| ").split(" | ") for line in PAGE.splitlines() if line.startswith("| ")]
    features = [row for row in rows if len(row) > 2 and row[0] != "Feature"]
    assert features
    for feature, older, newer, tests, *_ in features:
        assert {older, newer} <= ENTRIES, feature
        assert TEST_NAME.search(tests), feature


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
