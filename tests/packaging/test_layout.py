"""The suite's own layout: what tests share is in tests/support."""

import ast
from pathlib import Path

TESTS = Path(__file__).parents[1]


def imported_names(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            module = getattr(node, "module", None) or ""
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_nothing_imports_a_test_module():
    modules = {file.stem for file in TESTS.rglob("test_*.py")}
    found = [
        f"{file.relative_to(TESTS)} imports {name}"
        for file in TESTS.rglob("*.py")
        for name in imported_names(file)
        if modules & set(name.split("."))
    ]
    assert not found, "move what is shared to tests/support"
