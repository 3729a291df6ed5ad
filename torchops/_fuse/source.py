"""Finds the syntax tree of a running function, and compiles a changed one in its place."""

import __future__

import ast
import functools
import linecache
import warnings
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from torchops._python import inner_codes, starts_of_instructions

Function = ast.FunctionDef | ast.Lambda


class Definition(NamedTuple):
    tree: Function
    class_name: str  # that of the nearest class around it, which private names are mangled with


def definition_of(function: FunctionType) -> Definition | None:
    """None unless the source compiles back to the very code that is running."""
    code = function.__code__
    linecache.checkcache(code.co_filename)
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    return _definition(code, text)


@functools.lru_cache(4096)
def _definition(code: CodeType, text: str) -> Definition | None:
    try:
        tree, functions = _parse(text)
        found = functions.get((code.co_name, code.co_firstlineno), [])
        if len(found) > 1:  # lambdas on one line
            found = [each for each in found if _has_start(each.tree, code)]
        # A notebook compiles each statement of a cell alone, which gives other code for imports.
        units = (tree, *(s for s in tree.body if s.lineno <= code.co_firstlineno + 64))
        is_same = len(found) == 1 and any(code in _codes(unit, _flags(code)) for unit in units)
    except (SyntaxError, ValueError):
        return None
    return found[0] if is_same else None


def _has_start(tree: Any, code: CodeType) -> bool:
    return (tree.body.lineno, tree.body.col_offset) in starts_of_instructions(code)


@functools.lru_cache(64)
def _parse(text: str) -> tuple[ast.Module, dict[tuple[str, int], list[Definition]]]:
    """The file's tree, and its functions by name and first line."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python gave them when the file was imported
        tree = ast.parse(text)
    functions: dict[tuple[str, int], list[Definition]] = {}
    pending: list[tuple[Any, str]] = [(tree, "_")]
    for node, class_name in pending:
        if isinstance(node, Function):
            first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
            key = getattr(node, "name", "<lambda>"), first
            functions.setdefault(key, []).append(Definition(node, class_name))
        inner = node.name if isinstance(node, ast.ClassDef) else class_name
        pending += [(child, inner) for child in ast.iter_child_nodes(node)]
    return tree, functions


def _flags(code: CodeType) -> int:
    return code.co_flags & __future__.annotations.compiler_flag


@functools.lru_cache(256)
def _codes(unit: ast.Module | ast.stmt, flags: int, file: str = "") -> list[CodeType]:
    module = unit if isinstance(unit, ast.Module) else ast.Module([unit], [])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return list(nested_codes(compile(module, file, "exec", flags, dont_inherit=True)))


def nested_codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in inner_codes(code):
        yield from nested_codes(inner)


def compile_like(code: CodeType, changed: Definition, parameter: str) -> CodeType:
    """Code for `changed` that takes the closure of `code`. Only it has this `parameter`."""
    free, name = [n for n in code.co_freevars if n != "__class__"], changed.class_name
    declared = "pass" if name in free else f"global {name}"
    scope: Any = ast.parse(f"def scope({', '.join(free)}):\n {declared}\n class {name}: pass")
    tree = changed.tree
    scope.body[0].body[1].body = [ast.Expr(tree) if isinstance(tree, ast.Lambda) else tree]
    codes = _codes(ast.fix_missing_locations(scope), _flags(code), code.co_filename)
    return next(each for each in codes if parameter in each.co_varnames)
