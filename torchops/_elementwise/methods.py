"""Formulas that are methods. What one reads of `self` becomes more arguments of a plain formula.

The method is traced with a stand-in for `self`. Whenever that is asked for something new, the trace
is abandoned, the *read* is made on the real object, and the trace starts again. What is left is a
*plan*: the reads, what they found, and a plain formula that takes their values as keywords. A later
call makes a plan's reads, and follows it if they find the same.
"""

import functools
import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from types import MethodType
from typing import Any, NamedTuple, NoReturn

from torch import Tensor, nn

from torchops._elementwise.arguments import is_number
from torchops._elementwise.constants import is_constant, key_of
from torchops._elementwise.outside import Snapshot
from torchops._elementwise.refusal import current_place, refusal
from torchops._elementwise.variants import Selection
from torchops._torch_private import runs_only_forward

Function = Callable[..., Any]
# Takes a call's arguments and keywords, and whether a new trace may be made.
Select = Callable[[tuple[Any, ...], dict[str, Any], bool], Selection | None]

_MOST_READS = 256  # of one trace
_PLANS_KEPT = 64  # for each class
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
        # Dynamo would take an attribute that has a `__get__`, as the op does, for one of the class.
        self._op, self.owner = (op,), owner

    @property
    def op(self) -> Any:
        return self._op[0]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._op[0](self.owner, *args, **kwargs)

    def foreach(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.op.foreach(self.owner, *args, **kwargs)

    @property
    def __wrapped__(self) -> MethodType:
        return MethodType(self.op.__wrapped__, self.owner)

    def __getattr__(self, name: str) -> Any:
        if name in ("_op", "owner"):  # which only a half-made copy lacks
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Bound) and self.op is other.op and self.owner is other.owner

    def __hash__(self) -> int:
        return hash((id(self.op), id(self.owner)))

    def __repr__(self) -> str:
        return f"<bound {self.op!r} of a {type(self.owner).__name__}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles name this class, so its path and its arguments are a stored format."""
        return Bound, (self.op, self.owner)


class _Read(NamedTuple):
    """`function(parent, *args)`."""

    parent: str  # the text of the read that found it, or "self"
    function: Function
    args: tuple[Any, ...]
    text: str  # as the user would write it


class _Found(NamedTuple):
    """All that a plan relies on of what a read found."""

    kind: str  # argument, constant, object, function, method (of the read's parent) or error
    value: Any = None  # a constant's key, an object's class, a function, or an error's class
    detail: Any = None  # the first read that found the same object, or an error's message


_ARGUMENT = _Found("argument")  # a tensor or a number, which the plain formula checks
_FALSE = _Found("constant", key_of(False))


class _Unread(BaseException):
    """Abandons a trace. It is no Exception, or the formula might catch it."""


def _is_function(value: Any) -> bool:
    """Whether a Snapshot is the judge of it, as of a function that a formula names."""
    owner = getattr(value, "__self__", None) if inspect.isroutine(value) else None
    if inspect.isroutine(value) and not isinstance(value, Bound):
        return owner is None or inspect.ismodule(owner) or inspect.isclass(owner)
    is_formula = hasattr(type(value), "foreach") and not isinstance(value, Bound)
    return is_formula or isinstance(value, (type, functools.partial))


class _Reader:
    """The real `self` in one call. It makes each read once, however many plans ask."""

    def __init__(self, owner: object) -> None:
        self.values: dict[str, Any] = {"self": owner}
        self._found: dict[str, _Found] = {}
        self._objects = {id(owner): "self"}

    def read(self, read: _Read) -> _Found:
        if read.text not in self._found:
            parent = self.values[read.parent]
            try:
                value = self.values[read.text] = read.function(parent, *read.args)
            except Exception as error:  # which the method may expect
                self._found[read.text] = _Found("error", type(error), str(error))
            else:
                self._found[read.text] = self._classify(value, parent, read.text)
        return self._found[read.text]

    def _classify(self, value: Any, parent: object, text: str) -> _Found:
        if isinstance(value, Tensor) or is_number(value):
            return _ARGUMENT
        if is_constant(value):
            return _Found("constant", key_of(value))
        if isinstance(value, MethodType) and value.__self__ is parent:
            return _Found("method", value.__func__)
        if isinstance(value, Bound) and value.owner is parent:
            return _Found("method", value.op)
        if _is_function(value):
            return _Found("function", value)
        return _Found("object", type(value), self._objects.setdefault(id(value), text))


_Findings = dict[_Read, _Found]  # in the order of the reads


class _Plan(NamedTuple):
    findings: _Findings
    keywords: list[str]  # the reads whose values the plain formula takes
    select: Select | None  # None if the plain method must run


class Method:
    """`make` turns a plain function into a formula, and returns that one's `select`."""

    def __init__(
        self, name: str, fn: Function, make: Callable[[Function], Select], unwrap: Function
    ) -> None:
        self._name, self._fn, self._make, self._unwrap = name, fn, make, unwrap
        self._plan: Callable[..., _Plan] = functools.lru_cache(4 * _PLANS_KEPT)(self._new_plan)
        self._traces_properties = False  # until it is seen to write
        self._finished: dict[type, list[_Plan]] = {}  # by the class of `self`, the newest first

    def select(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Selection | None:
        kind, reader, args = type(args[0]), _Reader(args[0]), (None, *args[1:])

        def follow(plan: _Plan, may_trace: bool) -> Selection | None:
            keywords = kwargs | {text: reader.values[text] for text in plan.keywords}
            return plan.select and plan.select(args, keywords, may_trace)

        for plan in self._finished.get(kind, ()):
            holds = all(reader.read(read) == found for read, found in plan.findings.items())
            if holds and ((selection := follow(plan, False)) or not plan.select):
                return selection

        findings: _Findings = {}
        traces_properties = self._traces_properties
        while True:
            plan = self._plan(kind, (*findings.items(),), traces_properties)
            try:
                selection = follow(plan, True)
                break
            except _Unread as unread:
                findings[unread.args[0]] = reader.read(unread.args[0])
        # A property that is computed before the kernel would miss a write, or take one itself.
        if selection and selection[0].trace.written and not traces_properties:
            self._traces_properties, self._finished = True, {}
            return self.select((reader.values["self"], *args[1:]), kwargs)
        if selection or not plan.select:
            others = [each for each in self._finished.get(kind, ()) if each is not plan]
            self._finished[kind] = [plan, *others[:_PLANS_KEPT]]
        return selection

    def _new_plan(
        self, kind: type, items: tuple[tuple[_Read, _Found], ...], traces_properties: bool
    ) -> _Plan:
        findings = dict(items)
        if any(read.function is _is_plain_call and found == _FALSE for read, found in items):
            return _Plan(findings, [], None)
        keywords = [read.text for read, found in items if found.kind in ("argument", "constant")]
        called = {
            read.text: found.value for read, found in items if found.kind in ("function", "method")
        }

        # The functions are arguments, so that a Snapshot guards them and hands over its copies.
        def run(fn: Function, functions: tuple[Any, ...], _: None, /, *args: Any, **kw: Any) -> Any:
            values = dict(zip(called, functions, strict=True)) | {
                text: kw.pop(text) for text in keywords
            }
            return fn(
                _State(self._name, findings, values, traces_properties).stand_in("self", kind),
                *args,
                **kw,
            )

        function = functools.partial(run, self._fn, (*called.values(),))
        snapshot = Snapshot(self._name, function, self._unwrap)
        if snapshot.asks_type or "__class__" in snapshot.names:
            raise snapshot.refusal(
                "a method may not use `type`, `id` or `__class__`. Use isinstance, or an attribute"
            )
        return _Plan(
            findings, keywords, self._make(functools.update_wrapper(function, self._fn, updated=()))
        )


class _State:
    """What one run of the method may read."""

    def __init__(
        self, name: str, findings: _Findings, values: dict[str, Any], traces_properties: bool
    ) -> None:
        self._name, self._findings, self._values = name, findings, values
        self.traces_properties = traces_properties
        self._bound = functools.cache(
            lambda function, parent: functools.partial(function, values[parent])
        )

    def refuse(self, reason: str) -> NoReturn:
        raise refusal(self._name, reason, current_place())

    def stand_in(self, text: str, kind: type) -> Any:
        if text not in self._values:
            self._values[text] = _stand_in(self, text, kind)
        return self._values[text]

    def read(self, read: _Read) -> Any:
        if read not in self._findings:
            if len(self._findings) >= _MOST_READS:
                self.refuse(
                    f"it reads over {_MOST_READS} things of `self`; `{read.text}` is the next. "
                    "Split it into several formulas"
                )
            raise _Unread(read)
        kind, value, detail = self._findings[read]
        if kind == "error":
            raise value(detail)
        if kind == "method":
            return self._bound(self._values[read.text], read.parent)
        return self.stand_in(detail, value) if kind == "object" else self._values[read.text]


def _stand_in(state: _State, text: str, kind: type) -> object:
    """For the object that a read found. Its class is its own, as the object needs every name."""

    def attribute(name: str) -> Any:
        if state.traces_properties and isinstance(getattr(kind, name, None), property):
            return state.read(_Read(text, _getter, (name,), f"{text}.{name}.fget"))()
        return state.read(_Read(text, getattr, (name,), f"{text}.{name}"))

    def ask(function: Function) -> Any:
        return state.read(_Read(text, function, (), f"{function.__name__}({text})"))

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
            is_same = isinstance(value, Tensor) and getattr(self, name, None) is value
            if not is_same or isinstance(getattr(kind, name, None), property):
                state.refuse(
                    f"it assigns to `{text}.{name}`. Write to a tensor in place, as with "
                    f"`{text}.{name}.copy_(...)`, or assign after the call"
                )

        def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
            if issubclass(kind, nn.Module):
                ask(_is_plain_call)
                return attribute("forward")(*args, **kwargs)
            if kind is Bound or not inspect.isfunction(inspect.unwrap(kind.__call__)):
                state.refuse(
                    f"`{text}` is a {kind.__name__} of another object, which cannot be followed. "
                    "Keep that object in an attribute, and call its method there"
                )
            return attribute("__call__")(*args, **kwargs)

        def __getitem__(self, key: Any) -> Any:
            if not is_constant(key):
                refuse()
            key = operator.index(key) if isinstance(key, int) else key
            return state.read(_Read(text, operator.getitem, (key,), f"{text}[{key!r}]"))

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

    if not any("__call__" in vars(base) for base in kind.__mro__):
        del StandIn.__call__
    StandIn.__name__ = kind.__name__  # for Python's own errors
    return StandIn()


def _getter(owner: object, name: str) -> MethodType:
    return MethodType(getattr(type(owner), name).fget, owner)


def _is_plain_call(module: nn.Module) -> bool:
    """Whether a call of it runs its own forward alone: it has no hook, and `fuse` has left it."""
    home = getattr(type(module).forward, "__globals__", {}).get("__name__", "")
    return runs_only_forward(module) and not home.startswith("torchops._fuse")
