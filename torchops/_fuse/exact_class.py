"""Finds code that could tell a fused class from its stock class. Such a module is not fused.

Bytecode is read, since a method may have no source.
"""

import dis
import functools
import itertools
from collections.abc import Iterator
from inspect import getattr_static
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from torch import nn

from torchops._fuse.lookup import contents
from torchops._fuse.source import nested_codes

# The instructions with which `type(x)` and `x.__class__` take a class.
_TAKES = (("LOAD_GLOBAL", "type"), ("LOAD_ATTR", "__class__"), ("LOAD_METHOD", "__class__"))
_TABLES = (dict, set, frozenset, tuple, list)


class Look(NamedTuple):
    """What a function does, if it takes an object's class for more than its name."""

    names: frozenset[str]  # of the globals and attributes that it uses
    written: frozenset[str]  # the attributes that it sets on anything but `self`
    calls_super: bool  # with a class that it has taken
    looks_inside: bool  # at the bases or the `__dict__`, or to compare the `forward`


Looks = list[tuple[FunctionType, Look]]


def looks_of(kind: Any) -> Looks:
    codes = ((f, code) for f in _functions_of(kind) for code in nested_codes(f.__code__))
    takers = ((f, code) for f, code in codes if {"type", "__class__"} & {*code.co_names})
    expected = wrapping_hook(kind) and kind.forward.__code__
    return [(f, look) for f, code in takers if code is not expected and (look := _look(code))]


def wrapping_hook(kind: Any) -> FunctionType | None:
    """The `__init_subclass__` that has wrapped the class's forward, and expects to wrap each one.

    transformers' layers checkpoint in such a wrapper, and only if it is that of the exact class.
    """
    code = getattr(kind.forward, "__code__", None)
    hooks = (
        getattr(vars(base).get("__init_subclass__"), "__func__", None) for base in kind.__mro__
    )
    return next((f for f in hooks if f and code in [*nested_codes(f.__code__)]), None)


def obstacle(kind: type, looks: Looks) -> str:
    """Why a subclass of it would behave in another way, if it would."""
    for _, look in looks:
        if look.calls_super:
            return "it calls super(type(self), self), which a subclass would repeat forever"
        written = (getattr(kind, name) for name in look.written if hasattr(kind, name))
        if not all(isinstance(x, property) for x in written):
            return "it sets an attribute of its class, which a subclass would get in its place"
        if look.looks_inside:
            return "it looks at the bases, the __dict__ or the forward of its exact class"
    return ""


def compared_by(module: nn.Module, looks: Looks) -> Iterator[str]:
    """The names of the classes that its code may compare with: as written, or in a table."""
    for function, look in looks:
        yield from look.names
        values = [*_read_by(function), *(getattr_static(module, n, None) for n in look.names)]
        owners = [getattr(x, "__dict__", {}) for x in values]  # as for `config.table`
        values += (owner[name] for owner in owners for name in look.names if name in owner)
        yield from (x.__name__ for x in values if isinstance(x, type))
        # A function that it calls may have the table.
        values += [x for callee in values if type(callee) is FunctionType for x in _read_by(callee)]
        tables = (x for x in values if issubclass(type(x), _TABLES))
        yield from (x.__name__ for table in tables for x in table if issubclass(type(x), type))


def _functions_of(kind: type) -> Iterator[FunctionType]:
    """Its methods, their decorators' wrappers, and the helpers that they name in their own file."""
    bases = (base for base in kind.__mro__ if not base.__module__.startswith("torch."))
    pending: list[Any] = [m for b in bases for name, m in vars(b).items() if name != "__init__"]
    seen = set()
    for member in pending:
        if isinstance(member, property):
            pending.append(member.fget)
        elif isinstance(member, functools.cached_property):
            pending.append(member.func)
        elif isinstance(member, (staticmethod, classmethod)):
            pending.append(member.__func__)
        elif type(member) is FunctionType and member not in seen:
            seen.add(member)
            yield member
            helpers = (x for x in _read_by(member) if type(x) is FunctionType)
            pending += (helper for helper in helpers if helper.__globals__ is member.__globals__)
            pending += map(contents, member.__closure__ or ())


def _read_by(function: FunctionType) -> Iterator[Any]:
    """The values of its globals and its closure, but for the class that `super()` is given."""
    code = function.__code__
    yield from (function.__globals__.get(n) for each in nested_codes(code) for n in each.co_names)
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    yield from (contents(cell) for name, cell in cells if name != "__class__")


@functools.lru_cache(4096)
def _look(code: CodeType) -> Look | None:
    every = [*dis.get_instructions(code)]
    pairs = [*itertools.pairwise(every)]
    takes = sum((i.opname, i.argval) in _TAKES for i in every)
    # The attributes that are read at once from `x.__class__`, or from a call such as `type(x)`.
    loads = ((a, b.argval) for a, b in pairs if b.opname == "LOAD_ATTR")
    read = [name for a, name in loads if a.argval == "__class__" or a.opname.startswith("CALL")]
    if takes <= read.count("__name__"):  # as for a message
        return None
    stores = (b.argval for a, b in pairs if b.opname == "STORE_ATTR" and not _loads_self(a))
    return Look(
        names=frozenset(code.co_names),
        written=frozenset(stores),
        calls_super=any(
            a.argval == "super" and (b.argval == "type" or "LOAD_FAST" in b.opname)
            for a, b in pairs
        ),
        looks_inside=any(name in read for name in ("__bases__", "__base__", "__dict__"))
        or ("forward" in read and any(i.opname in ("IS_OP", "COMPARE_OP") for i in every)),
    )


def _loads_self(instruction: dis.Instruction) -> bool:
    """From Python 3.13 on, one instruction may load two variables."""
    names = instruction.argval
    return bool((names[-1] if type(names) is tuple and names else names) == "self")
