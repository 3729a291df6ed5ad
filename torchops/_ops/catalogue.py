"""The built-in functions' names and parameters, as csrc/functions/ defines them."""

from numbers import Real
from typing import NamedTuple, cast

import torch
from torch import Tensor

from torchops._native import constants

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


def functions() -> tuple[str, ...]:
    """The names that `act` takes."""
    return tuple(name for name in PARAMETERS if not name.startswith("_"))


def as_number(op: str, name: str, value: object) -> float:
    if isinstance(value, (torch.SymFloat, torch.SymInt)):
        return cast(float, torch.sym_float(value))
    if not isinstance(value, (float, int, Real)):
        raise TypeError(
            f"{op}: {name} must be a number or a tensor, but is a {type(value).__name__}"
        )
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
