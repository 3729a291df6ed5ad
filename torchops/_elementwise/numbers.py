"""Number arguments, which stay run-time values for as long as the formula lets them.

What the formula computes from them in Python is recorded, and repeated in Python on each call, so
it keeps Python's precision. Only the results reach the kernel.
"""

import contextlib
import inspect
import math
import operator
import types
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

from torchops._elementwise.refusal import Place, current_place
from torchops._native import constants

MAX_PARAMS: int = constants.max_params()

Step = Callable[[list[Any]], Any]


class Tape:
    def __init__(self, arguments: Sequence[float]) -> None:
        self.values: list[Any] = list(arguments)
        self.params: list[int] = []  # the values that the kernel takes
        self.pinned_at: list[Place | None] = []  # each line that needed a number's value
        # Each step adds a value, of one type. Where the trace relied on the value, it has that too.
        self._steps: list[tuple[Step, type, object]] = []

    def record(self, step: Step, *, relied_on: bool = False) -> "Number":
        self.values.append(step(self.values))
        self._steps.append((step, type(self.values[-1]), self.values[-1] if relied_on else None))
        return Number(self, len(self.values) - 1)

    def replay(self, arguments: list[float]) -> list[float] | None:
        """The kernel's parameters and then the arguments, or None if the trace does not hold."""
        values = self.evaluate(arguments) if self._steps else arguments
        return None if values is None else [values[i] for i in self.params] + arguments

    def evaluate(self, arguments: list[float]) -> list[Any] | None:
        """Every value for these arguments, or None if the trace does not hold."""
        values = arguments.copy()
        for step, kind, relied_on in self._steps:
            try:
                values.append(step(values))
            except (ArithmeticError, ValueError):  # which the formula may catch
                return None
            if type(values[-1]) is not kind or (relied_on is not None and values[-1] != relied_on):
                return None
        return values


def _step(function: Callable[..., Any], *operands: Any) -> Step:
    # Without the Numbers themselves, which would tie the tape in a cycle.
    sources = [(o.index, None) if type(o) is Number else (None, o) for o in operands]
    return lambda values: function(*[value if i is None else values[i] for i, value in sources])


def _recorded(
    tape: Tape, function: Callable[..., Any], operands: tuple[Any, ...], *, test: bool = False
) -> Any:
    """The result as a Number. That of a `test` is a bool, on which the trace then relies."""
    try:
        result = tape.record(_step(function, *operands), relied_on=test)
    except (ArithmeticError, ValueError):
        # If the formula catches this, it goes a way that other values may not.
        tape.record(_step(lambda *values: repr(values), *operands), relied_on=True)
        raise
    return result.value if test else result


def _taking_numbers(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function of `math` or NumPy that leaves a Number a run-time value, where it can."""

    def call(*args: Any, **kwargs: Any) -> Any:
        tapes = [arg.tape for arg in args if type(arg) is Number]
        plain = [arg.value if type(arg) is Number else arg for arg in args]
        if tapes and not kwargs and all(isinstance(arg, Real) for arg in plain):
            with contextlib.suppress(ArithmeticError, ValueError):  # the second call raises it
                kind = type(function(*plain))
                if issubclass(kind, Real):
                    return _recorded(tapes[0], function, args, test=issubclass(kind, bool))
        return function(*[arg.pin() if type(arg) is Number else arg for arg in args], **kwargs)

    return call


# What a formula is given in place of the module `math`.
MATH = types.SimpleNamespace(
    **{name: _taking_numbers(x) if inspect.isbuiltin(x) else x for name, x in vars(math).items()}
)


def _binary(function: Callable[..., Any], *, swap: bool = False, test: bool = False) -> Any:
    def method(self: "Number", other: object) -> Any:
        if not isinstance(other, Real):
            return NotImplemented
        return _recorded(self.tape, function, (other, self) if swap else (self, other), test=test)

    return method


def _unary(function: Callable[..., Any]) -> Any:
    return lambda self: self.tape.record(_step(function, self))


def _pinned(function: Callable[..., Any]) -> Any:
    return lambda self, *args: function(self.pin(), *args)


class Number:
    """Stands for an int or a float while a formula is traced."""

    def __init__(self, tape: Tape, index: int) -> None:
        self.tape, self.index = tape, index

    @property
    def value(self) -> Any:
        return self.tape.values[self.index]

    def pin(self) -> Any:
        """The value, for a trace that holds for no other."""
        self.tape.record(_step(repr, self), relied_on=True)
        self.tape.pinned_at.append(current_place())
        return self.value

    def as_param(self) -> int | None:
        """Its place among the kernel's parameters, if it can be one."""
        params = self.tape.params
        if self.index not in params:
            if len(params) == MAX_PARAMS or not math.isfinite(self.value):
                return None
            params.append(self.index)
        return params.index(self.index)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)  # for isinstance

    @classmethod
    def __torch_function__(cls, *_: object) -> Any:
        """Lets it through torch's argument parser, to the tracer."""
        return NotImplemented

    def __array_ufunc__(self, function: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        call = function if method == "__call__" else getattr(function, method)
        return _taking_numbers(call)(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        getattr(self.value, name)  # a failed probe pins nothing
        return getattr(self.pin(), name)

    def __bool__(self) -> bool:
        return bool(self.tape.record(_step(bool, self), relied_on=True).value)

    __neg__, __pos__, __abs__ = _unary(operator.neg), _unary(operator.pos), _unary(abs)
    __float__, __int__, __index__ = _pinned(float), _pinned(int), _pinned(operator.index)
    __round__, __trunc__, __hash__ = _pinned(round), _pinned(math.trunc), _pinned(hash)
    __repr__, __format__ = _pinned(repr), _pinned(format)


for _name in [
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "lshift",
    "rshift",
    "and",
    "or",
    "xor",
]:
    setattr(Number, f"__{_name}__", _binary(getattr(operator, f"__{_name}__")))
    setattr(Number, f"__r{_name}__", _binary(getattr(operator, f"__{_name}__"), swap=True))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Number, f"__{_name}__", _binary(getattr(operator, _name), test=True))
