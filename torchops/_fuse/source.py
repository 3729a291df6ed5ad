"""Finds the syntax tree of a running function, and compiles a changed one in its place."""

import __future__

import ast
import contextlib
import dis
import functools
import inspect
import itertools
import linecache
import warnings
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any, NamedTuple, cast

from torchops._python import inner_codes

Function = ast.FunctionDef | ast.Lambda


class Definition(NamedTuple):
    tree: Function
    class_name: str  # that of the nearest class around it, which private names are mangled with


def definition_of(function: FunctionType) -> Definition | None:
    """None unless the source compiles back to the code that is running."""
    code = function.__code__
    linecache.checkcache(code.co_filename)
    lines = linecache.getlines(code.co_filename, function.__globals__)
    return _definition(code, (*lines,))


@functools.lru_cache(4096)
def _definition(code: CodeType, lines: tuple[str, ...]) -> Definition | None:
    try:
        tree, functions, codes = _parse(lines, _flags(code))
    except (SyntaxError, ValueError):
        return None
    named: list[tuple[int, Definition]] = functions.get(code.co_name, [])
    here = [each for line, each in named if line == code.co_firstlineno]
    if "super" in code.co_names and "__class__" not in code.co_freevars:
        return None  # In a class, as its twin would be, it would need another closure.
    if len(here) == 1 and code in codes:
        return here[0]
    # Lambdas may share a line. A notebook compiles a function apart from the imports above it, and
    # %autoreload prints it out first. So each candidate is compiled alone, in each of these ways.
    imports = [each for each in tree.body if isinstance(each, (ast.Import, ast.ImportFrom))]
    for found in here + [each for _, each in named] * (code.co_name != "<lambda>"):
        printed: Any = ast.parse(ast.unparse(found.tree)).body[0]
        trees = found, found._replace(tree=getattr(printed, "value", printed))
        for each, before in itertools.product(trees, ([], imports)):
            with contextlib.suppress(SyntaxError):  # as for a `nonlocal` that `code` does not have
                if _meaning(compile_like(code, each, before)) == _meaning(code):
                    return found
    return None


def _meaning(code: CodeType) -> tuple[object, ...]:
    """All of it but its place in a file."""
    constants = [_meaning(x) if isinstance(x, CodeType) else repr(x) for x in code.co_consts]
    names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    stars = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    counts = code.co_argcount, code.co_posonlyargcount, stars
    return code.co_code, constants, names, counts, getattr(code, "co_exceptiontable", None)


@functools.lru_cache(64)
def _parse(lines: tuple[str, ...], flags: int) -> tuple[Any, dict[str, list[Any]], list[CodeType]]:
    """The file's tree, its functions by name with their first lines, and all of its code."""
    tree = _compile("".join(lines), "", ast.PyCF_ONLY_AST)
    functions: dict[str, list[tuple[int, Definition]]] = {}
    pending: list[tuple[Any, str]] = [(tree, "_")]
    lambdas = {number for number, line in enumerate(lines, 1) if "lambda" in line}
    for node, class_name in pending:
        span = (
            range(node.lineno, cast(int, node.end_lineno) + 1) if isinstance(node, ast.expr) else ()
        )
        if span and lambdas.isdisjoint(span):
            continue  # Most nodes are within expressions, and few of those have a function.
        if isinstance(node, Function):
            line = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
            name = getattr(node, "name", "<lambda>")
            functions.setdefault(name, []).append((line, Definition(node, class_name)))
        inner = node.name if isinstance(node, ast.ClassDef) else class_name
        pending += [(child, inner) for child in ast.iter_child_nodes(node)]
    flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    return tree, functions, [*nested_codes(_compile(tree, "", flags))]


def _flags(code: CodeType) -> int:
    return code.co_flags & __future__.annotations.compiler_flag


def _compile(source: Any, file: str, flags: int) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python gave them when the file was imported
        return compile(source, file, "exec", flags, dont_inherit=True)


def nested_codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in inner_codes(code):
        yield from nested_codes(inner)


@functools.lru_cache(4096)
def literals_in(code: CodeType) -> frozenset[float]:
    """The numbers that are written out in it, with arithmetic on them already done."""
    loads = (i for each in nested_codes(code) for i in dis.get_instructions(each))
    values = (i.argval for i in loads if i.opname in ("LOAD_CONST", "LOAD_SMALL_INT"))
    return frozenset(x for x in values if type(x) in (int, float))


def compile_like(code: CodeType, new: Definition, before: Sequence[ast.stmt] = ()) -> CodeType:
    """Code for `new` that takes the closure of `code`."""
    free, name = [n for n in code.co_freevars if n != "__class__"], new.class_name
    declared = "pass" if name in free else f"global {name}"
    module: Any = ast.parse(f"def scope({', '.join(free)}):\n {declared}\n class {name}: pass")
    tree = new.tree
    module.body[0].body[1].body = [ast.Expr(tree) if isinstance(tree, ast.Lambda) else tree]
    module.body[:0] = before
    found = _compile(ast.fix_missing_locations(module), code.co_filename, _flags(code))
    for _ in range(3):  # into the scope, the class and the function
        found = inner_codes(found)[-1]
    return next(each for each in nested_codes(found) if each.co_name == code.co_name)
