"""Operations on two operands: `binary` and `fill_`. csrc/ops/binary/ has their kernels."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from torchops._interop import route
from torchops._interop.description import Arguments, Op, Role
from torchops._native import define
from torchops._ops.catalogue import TENSORS, as_number
from torchops._ops.stock_functions import Param, cast


def _of_tensors(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Param], Tensor]:
    return lambda x, y: function(x, y if isinstance(y, Tensor) else x.new_full((), y))


_OPERATIONS: dict[str, Callable[[Tensor, Param], Tensor]] = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "maximum": _of_tensors(torch.maximum),
    "minimum": _of_tensors(torch.minimum),
    "pow": torch.pow,
    "_fill": lambda x, y: x.clone().fill_(y),
}


@define("_binary_reference(Tensor x, Tensor? y, float number, str op) -> Tensor")
def _reference(x: Tensor, y: Tensor | None, number: float, op: str) -> Tensor:
    """`number` stands for a y that is None. Neither it nor a 0-d operand widens one with axes."""
    if y is None or (y.dim() == 0) != (x.dim() == 0):
        result = x.dtype if y is None or x.dim() > 0 else y.dtype
    else:
        result = torch.promote_types(x.dtype, y.dtype)
    compute = torch.promote_types(result, torch.float32)
    second = number if y is None else cast(y, compute)
    return cast(_OPERATIONS[op](cast(x, compute), second), result)


class _Binary(Op):
    roles: ClassVar = {"x": Role.BROADCAST, "y": Role.BROADCAST}

    def reference(
        self, x: Tensor, y: Param, op: str = "_fill", onto: Tensor | None = None
    ) -> Tensor:
        result = _reference(x, y, 0.0, op) if isinstance(y, Tensor) else _reference(x, None, y, op)
        return result if onto is None else onto + result

    def reduced_axes(self, named: Arguments) -> tuple[int, ...]:
        return ()

    def result_shape(self, named: Arguments) -> torch.Size:
        shapes = (x.shape for x in named.values() if isinstance(x, Tensor))
        return torch.broadcast_shapes(*shapes)  # type: ignore[no-any-return]

    def for_checks(self, args: tuple[Any, ...]) -> list[Any]:
        return [args[0], 1.0, *args[2:]] if self in _WITH_A_NUMBER else list(args)


class _Fill(_Binary):
    roles: ClassVar = {"x": Role.FULL, "value": Role.BROADCAST}

    def reference_in_place(self, x: Tensor, value: Param) -> Tensor:
        return x.fill_(value)


_BINARY, _FILL = _Binary("binary"), _Fill("fill_", "Tensor")
_BINARY_NUMBER = _Binary("binary", "Scalar", "Scalar_out", "binary_number")
_FILL_NUMBER = _Fill("fill_", check="fill_number")
_WITH_A_NUMBER = (_BINARY_NUMBER, _FILL_NUMBER)


def binary(
    x: Tensor, y: Tensor | float, op: str, *, out: Tensor | None = None, accumulate: bool = False
) -> Tensor:
    """op(x, y). The two broadcast together, and promote, as in PyTorch.

    Args:
        op: add, sub, mul, div, maximum, minimum or pow.
        out, accumulate: As in `add_bias`.
    """
    if isinstance(y, TENSORS):
        return route.call(_BINARY, (x, y, op), False, out, accumulate)
    number = as_number("torchops.binary", "y", y)
    return route.call(_BINARY_NUMBER, (x, number, op), False, out, accumulate)


def fill_(x: Tensor, value: Tensor | float) -> Tensor:
    """Writes a number, or a 0-d tensor, to each element of `x`, and returns `x`."""
    if isinstance(value, TENSORS):
        return route.call(_FILL, (x, value), True)
    return route.call(_FILL_NUMBER, (x, as_number("torchops.fill_", "value", value)), True)
