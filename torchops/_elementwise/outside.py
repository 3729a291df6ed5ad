"""What a formula names outside itself: found in its bytecode, and refused unless it can be guarded.

Constants and functions that it names directly can be. The formula is copied with those fixed, so a
backward that runs it again sees what the forward saw.
"""

import builtins
import dis
import enum
import functools
import inspect
import itertools
import math
import re
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from torchops._elementwise.constants import is_constant, key_of, state_of, strings_in
from torchops._elementwise.numbers import MATH
from torchops._elementwise.refusal import Place, refusal
from torchops._python import inner_codes, instructions
from torchops._torch_private import BUFFER_MARK, OperatorBase, OpOverloadPacket

Function = Callable[..., Any]

# Dotted names of what is taken to be the same on every call, and the exceptions among them.
_STEADY = re.compile(r"(torch|torchops|math|_?operator|_?functools|itertools|builtins|numpy)(\.|$)")
_UNSTEADY = re.compile(
    r"torch\.(cuda|backends|distributed|random)|numpy\.random"
    r"|torch\.(.*\.)?(\w+_enabled|get_(?!default_dtype)\w+)$"
    r"|builtins\.(globals|eval|exec|open|input|__import__)$"
)
# What is taken from a local import cannot be followed.
_STATELESS = ("math", "torch.nn", "torch.nn.functional")
# Names by which code can learn more of an argument than its value. The first two see through a
# stand-in number.
_ASKS_TYPE = {"type", "id"}
_INSPECTS = {
    *_ASKS_TYPE, "isinstance", "__class__", "is_", "is_not", "hasattr", "getattr", "vars", "dir",
    "__dict__", "AttributeError", "set", "dict",
}  # fmt: skip
_REMEDY = (
    "Pass it as an argument. Outside itself, a formula may name only numbers, other constants, "
    "functions, and what is in torch or math"
)


def _is_steady(name: str) -> bool:
    return bool(_STEADY.match(name)) and not _UNSTEADY.match(name)


class _Use(NamedTuple):
    opcode: str
    names: list[str]  # a variable, and the attributes that are then taken of it
    place: Place | None


def _is_plain_class(value: object, use: _Use) -> bool:
    """An enum, or a named tuple or an exception that is only being made."""
    made = isinstance(value, type) and issubclass(value, (tuple, Exception)) and len(use.names) == 1
    return made or isinstance(value, enum.EnumMeta)


def _uses(code: types.CodeType, free: set[str]) -> Iterator[_Use]:
    """Of globals, imports and the `free` variables, in `code` and in what it defines."""
    starts, line = dict(dis.findlinestarts(code)), code.co_firstlineno
    use = None
    for instruction in dis.get_instructions(code):
        opcode, name = instruction.opname, instruction.argval
        line = starts.get(instruction.offset) or line
        if opcode == "EXTENDED_ARG":
            continue
        if use and opcode in ("LOAD_ATTR", "LOAD_METHOD"):
            use.names.append(name)
            continue
        if use:
            yield use
        outside = opcode.endswith(("_GLOBAL", "_NAME")) or (
            opcode.endswith("_DEREF") and name in free
        )
        use = _Use(opcode, [name], Place(code.co_filename, line)) if outside else None
    for inner in inner_codes(code):
        yield from _uses(inner, free & set(inner.co_freevars))


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for inner in inner_codes(code):
        yield from _codes(inner)


def _tests_identity(code: types.CodeType) -> bool:
    """Whether it has an `is` other than `is None`, a `case` of a class, a set or a dict."""
    return any(
        (this.opname == "IS_OP" and (before.opname, before.argval) != ("LOAD_CONST", None))
        or this.opname in ("MATCH_CLASS", "BUILD_SET", "BUILD_MAP")
        for before, this in itertools.pairwise(instructions(code))
    )


class Snapshot:
    """`function` is a copy of the formula that holds while each of `guards` reads as it did."""

    def __init__(self, name: str, formula: Function, unwrap: Callable[[Any], Any]) -> None:
        self._name, self._unwrap = name, unwrap
        self._copies: dict[object, Any] = {}
        self._guards: dict[tuple[int, str], tuple[Callable[[], object], object]] = {}
        self._codes: list[types.CodeType] = []
        self._builtins: set[str] = set()
        self._constants: list[object] = []  # with the enums and named tuples that it names
        self.function: Function = self._fix(formula, _Use("", ["the formula"], None))
        self.guards = list(self._guards.values())
        # Equal for snapshots that compute the same.
        self.key = tuple(key_of(value) for _, value in self.guards)

        # Each name or string that the user's code has, and so each attribute that it can take.
        words = [(code.co_names, code.co_consts) for code in self._codes]
        self.names = strings_in((*words, *(value for _, value in self.guards)))
        if "Buffer" in self.names:
            self.names.add(BUFFER_MARK)
        self.asks_type = bool(self._builtins & _ASKS_TYPE)
        # Whether it can tell an argument from another of the same value. See arguments.py.
        self.inspects = bool(self.names & _INSPECTS) or any(map(_tests_identity, self._codes))
        self.numbers = [value for _, value in self.guards if type(value) in (int, float)]
        self.check_constants(tuple(self._constants))

    def refusal(self, reason: str) -> RuntimeError:
        """One that points at the formula's definition."""
        places = (Place(code.co_filename, code.co_firstlineno) for code in self._codes)
        return refusal(self._name, reason, next(places, None))

    def check_constants(self, values: tuple[object, ...]) -> None:
        names = self.names | strings_in(values)
        for value in values:
            for name in state_of(value, names):
                raise self.refusal(
                    f"`{name}` is outside state, which could change unnoticed. Pass what it gives "
                    "as an argument"
                )

    def _guard(self, owner: object, name: str, read: Callable[[], Any] | None = None) -> Any:
        """Returns the attribute of this name, or what `read` gives."""
        read = read or functools.partial(getattr, owner, name, None)
        self._guards[id(owner), name] = (read, value := read())
        return value

    def _refuse(self, use: _Use, what: str) -> RuntimeError:
        return refusal(self._name, f"`{'.'.join(use.names)}` {what}. {_REMEDY}", use.place)

    def _fix(self, value: Any, use: _Use) -> Any:
        """`value`, or a copy of it that nothing outside can change."""
        value = self._unwrap(value)
        if is_constant(value) or _is_plain_class(value, use):
            self._constants.append(value)
            return value
        if isinstance(value, (OperatorBase, OpOverloadPacket)):
            return value
        if isinstance(value, torch.Tensor):
            raise self._refuse(use, "is a captured tensor")
        if isinstance(value, torch.jit.ScriptFunction):
            raise refusal(
                self._name, f"`{value.name}` is TorchScript. Remove torch.jit.script", use.place
            )
        if type(value) is tuple:
            return tuple(self._fix(item, use) for item in value)
        if isinstance(value, functools.partial):
            given = value.keywords
            keywords = {
                name: self._fix(self._guard(given, name, functools.partial(given.get, name)), use)
                for name in given
            }
            return functools.partial(*self._fix((value.func, *value.args), use), **keywords)
        if isinstance(value, types.FunctionType):
            return self._fix_function(value, use)
        if isinstance(value, torch.autograd.function.FunctionMeta):
            return self._fix_custom_function(value, use)
        owner = getattr(value, "__self__", None)
        if isinstance(owner, torch.autograd.function.FunctionMeta) and value.__name__ == "apply":
            return self._fix(owner, use).apply
        if type(value).__name__ == "ufunc":
            return value
        if inspect.isbuiltin(value) or inspect.isclass(value) or inspect.ismethoddescriptor(value):
            module = getattr(value, "__objclass__", value).__module__
            if _is_steady(f"{module}.{value.__name__}"):
                return getattr(MATH, value.__name__) if module == "math" else value
        raise self._refuse(use, f"is outside state (a {type(value).__name__})")

    def _fix_custom_function(self, original: Any, use: _Use) -> Any:
        if original not in self._copies:
            copy = self._copies[original] = type(original)(original.__name__, (original,), {})
            for name in ("forward", "setup_context", "backward", "vjp"):
                method = self._guard(original, name)
                if method is not getattr(torch.autograd.Function, name):
                    setattr(copy, name, staticmethod(self._fix(method, use)))
        return self._copies[original]

    def _fix_function(self, original: types.FunctionType, use: _Use) -> Any:
        if original in self._copies:
            return self._copies[original]
        code, module = original.__code__, original.__globals__.get("__name__", "")
        in_library = bool(_STEADY.match(module))
        if in_library and not _is_steady(f"{module}.{original.__name__}"):
            raise self._refuse(use, "reads outside state")
        wrapped = getattr(original, "__wrapped__", None)
        if in_library and wrapped is None:
            return original

        cells = dict(zip(code.co_freevars, original.__closure__ or (), strict=True))
        own_cells = {name: types.CellType() for name in cells}
        own_globals = (
            original.__globals__ if in_library else {"__builtins__": builtins, "__name__": module}
        )
        copy = types.FunctionType(
            code, own_globals, original.__name__, None, (*own_cells.values(),)
        )
        self._copies[original] = copy
        if in_library:
            # A decorator such as torch.no_grad(): only the function in it is the user's.
            copy.__defaults__, copy.__kwdefaults__ = original.__defaults__, original.__kwdefaults__
            for name, cell in cells.items():
                inside = cell.cell_contents
                own_cells[name].cell_contents = (
                    self._fix(inside, use) if inside is wrapped else inside
                )
            return copy

        # A notebook's %autoreload replaces these three in a function that has been edited.
        for part in ("__code__", "__defaults__", "__kwdefaults__"):
            self._guard(original, part)
        self._codes += _codes(code)
        default = _Use(
            "", [f"a default of {code.co_name}"], Place(code.co_filename, code.co_firstlineno)
        )
        copy.__defaults__ = self._fix(original.__defaults__, default)
        copy.__kwdefaults__ = {
            name: self._fix(value, default)
            for name, value in (original.__kwdefaults__ or {}).items()
        }
        fixed: dict[str, Any] = {}
        for inner in _uses(code, set(cells)):
            name = inner.names[0]
            if inner.opcode == "IMPORT_NAME":
                if name not in _STATELESS:
                    raise self._refuse(inner, "is imported inside the formula")
            elif not inner.opcode.startswith("LOAD"):
                raise self._refuse(inner, "is outside state, and is written to")
            elif inner.opcode.endswith("_DEREF"):
                read = functools.partial(getattr, cells[name], "cell_contents")
                own_cells[name].cell_contents = self._follow(cells[name], read, inner, 0, fixed)
            elif name in original.__globals__ or not hasattr(builtins, name):
                own_globals[name] = self._follow_name(original.__globals__, inner, 0, fixed)
            elif name == "super":
                reason = "`super` is not supported. Give the shared code a method of another name"
                raise refusal(self._name, reason, inner.place)
            elif not _is_steady(f"builtins.{name}"):
                raise self._refuse(inner, "reads outside state")
            else:  # a global of that name may yet be defined
                names = original.__globals__
                self._guard(names, name, functools.partial(names.get, name))
                self._builtins.add(name)
        return copy

    def _follow_name(self, names: dict[str, Any], use: _Use, at: int, fixed: dict[str, Any]) -> Any:
        name = use.names[at]
        if name not in names:
            raise refusal(self._name, f"`{'.'.join(use.names)}` is not defined", use.place)
        return self._follow(names, functools.partial(names.get, name), use, at, fixed)

    def _follow(
        self, owner: object, read: Callable[[], Any], use: _Use, at: int, fixed: dict[str, Any]
    ) -> Any:
        """Guards and fixes `use.names[at]`. `fixed` has the copies of modules made so far."""
        value, rest = self._guard(owner, use.names[at], read), use.names[at + 1 :]
        if not inspect.ismodule(value):
            own_class = isinstance(value, torch.autograd.function.FunctionMeta)
            has_state = (own_class or inspect.isfunction(value)) and rest not in ([], ["apply"])
            if has_state or (at > 0 and is_constant(value)):
                raise self._refuse(use, "is outside state")
            return self._fix(value, use)
        if _STEADY.match(value.__name__):
            if not _is_steady(".".join([value.__name__, *rest])):
                raise self._refuse(use, "reads outside state")
            if rest and type(vars(value).get(rest[0])) is float:  # for `p is math.inf`
                self._guard(value, rest[0])
            return MATH if value is math else value
        if not rest:
            raise self._refuse(use, "is outside state (a module)")
        result = fixed.setdefault(value.__name__, types.SimpleNamespace())
        setattr(result, rest[0], self._follow_name(vars(value), use, at + 1, fixed))
        return result
