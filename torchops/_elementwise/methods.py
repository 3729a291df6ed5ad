"""Formulas that are methods. What one reads of `self` becomes more arguments of a plain formula.

The method is traced with a stand-in for `self`. Whenever that is asked for something new, the trace
is abandoned and the read is noted. Each call then makes the noted reads on the real object.
Tensors, numbers and constants are passed on as keywords. What else they find is the call's
*structure*, and each structure has a plain formula of its own.
"""

import functools
import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from types import MethodType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from torchops._elementwise.arguments import is_number
from torchops._elementwise.constants import is_constant
from torchops._elementwise.outside import Snapshot
from torchops._elementwise.refusal import current_place, refusal
from torchops._elementwise.variants import Selection
from torchops._torch_private import runs_only_forward

Function = Callable[..., Any]
Select = Callable[[tuple[Any, ...], dict[str, Any]], Selection | None]

_MOST_READS = 256
_SEQUENCES = (Sequence, nn.ModuleList, nn.ParameterList, nn.Sequential)


def is_method(fn: object) -> bool:
    """Whether it was defined in a class, or calls its first parameter `self` or `cls`."""
    code = getattr(inspect.unwrap(fn), "__code__", None)  # type: ignore[arg-type]
    if code is None or not code.co_argcount or not inspect.isfunction(fn):
        return False
    *outer, name = fn.__qualname__.split(".")
    in_class = bool(outer) and not outer[-1].startswith("<") and name != "<lambda>"
    return in_class or code.co_varnames[0] in ("self", "cls")


class Bound:
    """A formula that is a method, with its object. A bound method would not bind `foreach`."""

    def __init__(self, op: Any, owner: object) -> None:
        self.__func__, self.__self__ = op, owner

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self.__self__, *args, **kwargs)

    def foreach(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__func__.foreach(self.__self__, *args, **kwargs)

    @property
    def __wrapped__(self) -> MethodType:
        return MethodType(self.__func__.__wrapped__, self.__self__)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles name this class, so its path and its arguments are a stored format."""
        return Bound, (self.__func__, self.__self__)


class _Read(NamedTuple):
    """`function(parent, *args)`. The parent is `self` if 0, and otherwise what that read found."""

    parent: int
    function: Function
    args: tuple[Any, ...]
    text: str  # as the user would write it


class _Found(NamedTuple):
    """What a read found, if that was no tensor, number or constant."""

    kind: str  # object, function, method (of the read's parent), error, or nothing
    value: Any = None  # an object's class, a function, or an error's class
    detail: Any = None  # the first read that found the same object, or an error's message


_NOTHING = _Found("nothing")  # as the read's parent was no object


class _Unread(BaseException):
    """Abandons a trace. It is no Exception, or the formula might catch it."""


def _classify(value: Any, parent: object, objects: dict[int, Any], index: int) -> _Found:
    if isinstance(value, (MethodType, Bound)) and value.__self__ is parent:
        return _Found("method", value.__func__)
    owner = getattr(value, "__self__", None) if inspect.isroutine(value) else None
    is_function = inspect.isroutine(value) and (owner is None or inspect.ismodule(owner))
    is_custom = any(isinstance(each, type(torch.autograd.Function)) for each in (value, owner))
    is_wrapper = isinstance(value, functools.partial) or hasattr(type(value), "foreach")
    if is_function or is_custom or (is_wrapper and not isinstance(value, Bound)):
        return _Found("function", value)
    objects[index] = value
    return _Found("object", type(value), next(i for i, x in objects.items() if x is value))


class Method:
    """`make` turns a plain function into a formula, and returns that one's `select`."""

    def __init__(
        self, name: str, fn: Function, make: Callable[[Function], Select], unwrap: Function
    ) -> None:
        self._name, self._fn, self._make, self._unwrap = name, fn, make, unwrap
        self._reads: dict[type, tuple[_Read, ...]] = {}  # by the class of `self`
        self._formulas: dict[object, Select] = {}

    def select(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Selection | None:
        owner, kind = args[0], type(args[0])
        while True:
            reads = self._reads.get(kind, ())
            objects, keywords = {0: owner}, kwargs.copy()
            structure: list[_Found | None] = [_Found("object", kind, 0)]
            for index, (parent, function, given, text) in enumerate(reads, 1):
                try:
                    value = function(objects[parent], *given) if parent in objects else _NOTHING
                except Exception as error:  # the method may expect it, or not make this read
                    value = _Found("error", type(error), str(error))
                if isinstance(value, Tensor) or type(value) is float:
                    keywords[text], value = value, None
                elif value is False and function is runs_only_forward:
                    return None  # a child's hooks must see real tensors
                elif type(value) is _Found:
                    pass
                elif is_number(value) or is_constant(value):
                    keywords[text], value = value, None
                else:
                    value = _classify(value, objects[parent], objects, index)
                structure.append(value)

            key = tuple(structure)
            if key not in self._formulas:
                self._formulas[key] = self._make(self._as_function(reads, structure))
            try:
                return self._formulas[key]((None, *args[1:]), keywords)
            except _Unread as unread:
                now = self._reads.get(kind, ())  # another thread may have added some
                self._reads[kind] = now if unread.args[0] in now else (*now, unread.args[0])

    def _as_function(self, reads: tuple[_Read, ...], structure: list[_Found | None]) -> Function:
        """The method as a function of None, its other arguments, and the keywords of its reads."""
        called = {
            i: found.value
            for i, found in enumerate(structure)
            if found and found.kind in ("function", "method")
        }

        # The functions are arguments, so that a Snapshot guards them and hands over its copies.
        def run(fn: Function, functions: tuple[Any, ...], _: None, /, *args: Any, **kw: Any) -> Any:
            values = dict(zip(called, functions, strict=True))
            for i, read in enumerate(reads, 1):
                if structure[i] is None:
                    values[i] = kw.pop(read.text)
            return fn(_State(self._name, reads, structure, values).stand_in(0), *args, **kw)

        function = functools.partial(run, self._fn, (*called.values(),))
        snapshot = Snapshot(self._name, function, self._unwrap)
        if snapshot.asks_type or "__class__" in snapshot.names:
            raise snapshot.refusal(
                "a method may not use `type`, `id` or `__class__`. Use isinstance, or an attribute"
            )
        return functools.update_wrapper(function, self._fn, updated=())


class _State:
    """What one run of the method may read."""

    def __init__(
        self,
        name: str,
        reads: tuple[_Read, ...],
        structure: list[_Found | None],
        values: dict[int, Any],
    ) -> None:
        self._name, self._reads, self.structure, self._values = name, reads, structure, values

    def text(self, index: int) -> str:
        return self._reads[index - 1].text if index else "self"

    def refuse(self, reason: str) -> NoReturn:
        raise refusal(self._name, reason, current_place())

    def stand_in(self, index: int) -> Any:
        if index not in self._values:
            self._values[index] = _stand_in(self, index)
        return self._values[index]

    def read(self, parent: int, function: Function, args: tuple[Any, ...], text: str) -> Any:
        read = _Read(parent, function, args, text)
        if read not in self._reads:
            if len(self._reads) >= _MOST_READS:
                self.refuse(f"it reads over {_MOST_READS} things of `self`; `{text}` is the next")
            raise _Unread(read)
        index = self._reads.index(read) + 1
        found = self.structure[index]
        if found is None or found.kind == "function":
            return self._values[index]
        if found.kind == "error":
            raise found.value(found.detail)
        if found.kind == "method":
            return functools.partial(self._values[index], self.stand_in(parent))
        return self.stand_in(found.detail)


def _stand_in(state: _State, index: int) -> object:
    """For the object that a read found. Its class is its own, as the object needs every name."""
    found, text = state.structure[index], state.text(index)
    assert found is not None
    kind = found.value

    def attribute(name: str) -> Any:
        return state.read(index, getattr, (name,), f"{text}.{name}")

    def ask(function: Function) -> Any:
        return state.read(index, function, (), f"{function.__name__}({text})")

    def refuse(*_: object) -> NoReturn:
        state.refuse(
            f"`{text}` is a {kind.__name__}, which a method may only call, index or take "
            "attributes of. Keep the tensor or the number that is needed in an attribute"
        )

    class StandIn:
        def __getattribute__(self, name: str) -> Any:
            return kind if name == "__class__" else attribute(name)

        def __setattr__(self, name: str, value: object) -> None:
            # `self.total += x` writes to a tensor, and then assigns it to where it already is.
            if not isinstance(value, Tensor) or getattr(self, name, None) is not value:
                state.refuse(
                    f"it assigns to `{text}.{name}`. Write to a tensor in place, as with "
                    f"`{text}.{name}.copy_(...)`, or assign after the call"
                )

        def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
            if not issubclass(kind, nn.Module):
                method = state.read(index, _call_of, (), f"{text}.__call__")
                return refuse() if method is None else method(*args, **kwargs)
            ask(runs_only_forward)
            return attribute("forward")(*args, **kwargs)

        def __getitem__(self, key: Any) -> Any:
            if not is_constant(key):
                refuse()
            key = operator.index(key) if isinstance(key, int) else key
            return state.read(index, operator.getitem, (key,), f"{text}[{key!r}]")

        def __len__(self) -> int:
            return operator.index(ask(len))

        def __bool__(self) -> bool:
            return bool(ask(bool))

        def __iter__(self) -> Iterator[Any]:
            if not issubclass(kind, _SEQUENCES):
                refuse()
            return (self[i] for i in range(len(self)))

        __eq__ = __hash__ = __str__ = __format__ = __array__ = refuse
        __setitem__ = __delattr__ = __delitem__ = __contains__ = refuse

    StandIn.__name__ = kind.__name__  # for Python's own errors
    return StandIn()


def _call_of(value: Any) -> Any:
    """The `__call__` of an object, if it is written in Python."""
    method = value.__call__
    return method if isinstance(method, MethodType) else None
