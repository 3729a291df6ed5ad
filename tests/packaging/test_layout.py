"""Who imports whom, in the package and in the suite."""

import ast
import graphlib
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


def test_the_package_has_no_import_cycle():
    """Neither among its modules nor among its folders. `_fuse` counts as one module."""
    modules = {
        ".".join(file.relative_to(TESTS.parent).with_suffix("").parts): file
        for file in (TESTS.parent / "torchops").rglob("*.py")
        if file.stem != "__main__"
    }
    edges = [
        (importer, imported)
        for importer, file in modules.items()
        for name in imported_names(file)
        for imported in modules.keys() & {name, name.rpartition(".")[0]}
    ]
    assert len(edges) > len(modules)
    for depth in (2, 3):
        graph = graphlib.TopologicalSorter()
        for edge in edges:
            a, b = (".".join(n.split(".")[: 2 if "._fuse" in n else depth]) for n in edge)
            graph.add(a, *{b} - {a})
        graph.prepare()  # which raises, and names the cycle
