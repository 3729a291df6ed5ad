"""Finds code that could tell a fused class from its stock class. Such a module is not fused.

The two are equal. What is left is `is`, `super`, a write to the class, and a look at its bases, its
`__dict__` or its `forward`. Bytecode is read, since a method may have no source.
"""

import dis
import functools
import inspect
import itertools
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from torch import nn

from torchops._fuse.lookup import contents
from torchops._fuse.source import nested_codes

# The instructions with which `type(x)` and `x.__class__` take a class.
_TAKES = (("LOAD_GLOBAL", "type"), ("LOAD_ATTR", "__class__"), ("LOAD_METHOD", "__class__"))


class Look(NamedTuple):
    """What a function does, if it takes an object's class for more than its name."""

    compared: frozenset[str]  # the names that it uses, if it has an `is`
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
    """The names of the classes with which its code may compare a module's, by `is`."""
    for function, look in looks:
        yield from look.compared
        values = [inspect.getattr_static(module, name, None) for name in look.compared]
        values += map(function.__globals__.get, look.compared)
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        values += (contents(cell) for name, cell in cells if name in look.compared)
        yield from (x.__name__ for x in values if isinstance(x, type))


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
            scope = member.__globals__
            names = (name for code in nested_codes(member.__code__) for name in code.co_names)
            helpers = (x for x in map(scope.get, names) if type(x) is FunctionType)
            pending += (helper for helper in helpers if helper.__globals__ is scope)
            pending += map(contents, member.__closure__ or ())


@functools.lru_cache(4096)
def _look(code: CodeType) -> Look | None:
    every = [*dis.get_instructions(code)]
    pairs = [*itertools.pairwise(every)]
    takes = sum((i.opname, i.argval) in _TAKES for i in every)
    # The attributes that are read at once from `x.__class__`, or from a call such as `type(x)`.
    read = [b.argval for a, b in pairs if a.argval == "__class__" or a.opname.startswith("CALL")]
    if takes <= read.count("__name__"):  # as for a message
        return None
    has_is = any(i.opname == "IS_OP" for i in every)
    free = {*code.co_freevars} - {"__class__"}  # which is there for `super()`
    stores = (b.argval for a, b in pairs if b.opname == "STORE_ATTR" and not _loads_self(a))
    return Look(
        compared=frozenset((*code.co_names, *free) if has_is else ()),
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
