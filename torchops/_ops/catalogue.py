"""The built-in functions' names and parameters, as csrc/functions/ defines them."""

from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from torchops._native import constants
from torchops._torch_private import is_exporting

Params = float | Tensor | tuple[float | Tensor, ...] | list[float | Tensor]
# What is passed on as a tensor. A proxy of torch.fx may yet turn out to be a number.
TENSORS = (Tensor, torch.fx.Proxy)


class Parameter(NamedTuple):
    name: str
    default: float | None


_FUNCTIONS = constants.functions()
PARAMETERS: dict[str, tuple[Parameter, ...]] = {
    name: tuple(map(Parameter, params, defaults)) for name, params, defaults, _ in _FUNCTIONS
}
# Those that are differentiated from their stored output. See Note [Derivatives from the output].
FROM_OUTPUT = tuple(name for name, *_, from_output in _FUNCTIONS if from_output)

# Functions whose checks look at their numbers.
_WITH_RULES_FOR_NUMBERS = ("hardtanh", "celu", "softshrink")
# Functions that both compare a number and select it. Left symbolic, such a number goes stale:
# AOTAutograd fixes it in the graph, and its cache forgets the guard.
_FIXED_WHEN_COMPILED = ("clamp", "threshold")


def functions() -> tuple[str, ...]:
    """The names that `act` takes."""
    return tuple(name for name in PARAMETERS if not name.startswith("_"))


def with_defaults(act: str, params: Sequence[Any]) -> list[Any]:
    """All of a function's parameters: those that are given, and then the defaults of the rest."""
    return [*params, *(p.default or 0.0 for p in PARAMETERS[act][len(params) :])]


def numbers_for_checks(args: tuple[Any, ...]) -> list[Any]:
    """An op's `for_checks`: its `params` are replaced, unless a check needs their values."""
    compiled = torch.compiler.is_dynamo_compiling() and not is_exporting()
    fixed = _WITH_RULES_FOR_NUMBERS + (_FIXED_WHEN_COMPILED if compiled else ())
    if any(type(arg) is str and arg in fixed for arg in args):
        return list(args)
    return [[1.0] * len(arg) if type(arg) is list else arg for arg in args]


def as_number(op: str, name: str, value: object, or_tensor: bool = True) -> float:
    if isinstance(value, (torch.SymFloat, torch.SymInt)):
        return cast(float, torch.sym_float(value))
    if not isinstance(value, (float, int, Real)):
        expected = "a number or a tensor" if or_tensor else "a number"
        raise TypeError(f"{op}: {name} must be {expected}, but is a {type(value).__name__}")
    return float(value)


def as_tuple(op: str, params: Params) -> tuple[float | Tensor, ...]:
    """A bare number or tensor counts as a tuple of one."""
    values = params if isinstance(params, (tuple, list)) else (params,)
    return tuple(
        [v if isinstance(v, TENSORS) else as_number(op, "each of params", v) for v in values]
    )


def as_arguments(op: str, params: Params) -> tuple[list[float] | None, tuple[Tensor | None, ...]]:
    """What an op takes as `params`, and, if any is a tensor, as `first` and `second`."""
    values = as_tuple(op, params)
    tensors = [value if isinstance(value, TENSORS) else None for value in values[:2]]
    numbers = [0.0 if isinstance(value, TENSORS) else value for value in values]
    return numbers or None, tuple(tensors) if any(t is not None for t in tensors) else ()
