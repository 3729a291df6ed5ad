"""The values that a trace may depend on, and so is made again for: strings, enums and the like."""

import enum
import numbers
import sys
from collections.abc import Iterator, Set
from types import FunctionType
from typing import Any

import torch

_CONSTANTS = (
    numbers.Number,
    str,
    bytes,
    type(None),
    enum.Enum,
    torch.dtype,
    torch.device,
    torch.finfo,
)
_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy"}
# Members that a named tuple is given, and that read nothing but its fields.
_OF_NAMED_TUPLES = ("_make", "_replace", "_asdict", "_fields")
# Special methods that a computation does not reach, unlike `__float__` or `__eq__`.
_NO_ARITHMETIC = ("__new__", "__init__", "__repr__", "__str__", "__format__")


def is_constant(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(is_constant, value))
    return isinstance(value, _CONSTANTS)


def key_of(value: Any) -> object:
    """Equal for values that a formula cannot tell apart. == takes 1 for 1.0, and 0.0 for -0.0."""
    if isinstance(value, tuple):
        return type(value), *map(key_of, value)
    if isinstance(value, dict):
        return key_of((*value.items(),))
    if isinstance(value, enum.Enum):
        return type(value), id(value)
    return (type(value), repr(value)) if isinstance(value, _CONSTANTS) else value


def strings_in(value: object) -> set[str]:
    """Those in a constant, any of which may be given to getattr."""
    if isinstance(value, dict):
        value = (*value.values(),)
    if isinstance(value, tuple):
        return set().union(*map(strings_in, value))
    return {value} if type(value) is str else set()


def _reads_outside(member: object, module: str) -> bool:
    """Whether it is a function of this module that names a global, or has a closure."""
    if not isinstance(member, FunctionType) or member.__module__ != module:
        return False
    return bool(member.__closure__ or member.__globals__.keys() & member.__code__.co_names)


def state_of(value: Any, names: Set[str]) -> Iterator[str]:
    """What could change in a constant, or in its class, of all that code with `names` can reach.

    That is a method, a property or an attribute which the user's own class adds.
    """
    kind = value if isinstance(value, type) else type(value)
    fixed = {*_OF_NAMED_TUPLES, *getattr(kind, "_fields", ()), *getattr(kind, "__members__", ())}
    for base in kind.__mro__:
        if base.__module__.partition(".")[0] in _LIBRARIES:
            continue
        for name, member in vars(base).items():
            is_operator = name.startswith("__") and name not in _NO_ARITHMETIC
            is_reached = name in names or (is_operator and _reads_outside(member, base.__module__))
            if is_reached and name not in fixed:
                yield f"{kind.__name__}.{name}"

    members = [*getattr(kind, "__members__", {}).values()]
    for each in members or ([] if value is kind else [value]):
        found = names & getattr(each, "__dict__", {}).keys()
        if members and "value" in names and not is_constant(each.value):
            found = {"value"}
        yield from (f"{kind.__name__}.{name}" for name in sorted(found))
    for item in value if isinstance(value, tuple) else ():
        yield from state_of(item, names)
