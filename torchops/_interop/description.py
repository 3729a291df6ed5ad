"""The public dispatcher ops, each with its forms."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from torchops._native import ops
from torchops._torch_private import function_of, schema_of


class Op:
    """An overload for each place where a result can go, and one that only checks the arguments."""

    def __init__(
        self, name: str, new: Any, check: Any, in_place: Any = None, out: Any = None
    ) -> None:
        self.name, self.check = name, check
        self.arguments: tuple[str, ...] = tuple(
            a.name for a in schema_of(new or in_place).arguments
        )
        self.new: Callable[..., Tensor] = new and function_of(new)
        self.in_place: Callable[..., Tensor] = in_place and function_of(in_place)
        self.out: Callable[..., Tensor] = out and function_of(out)

    def __call__(
        self, args: tuple[Any, ...], inplace: bool, out: Tensor | None, accumulate: bool
    ) -> Tensor:
        if out is not None:
            return self.out(*args, accumulate=accumulate, out=out)
        return self.in_place(*args) if inplace else self.new(*args)


def _of(name: str) -> Op:
    packet, twin = getattr(ops, name), getattr(ops, name + "_", None)
    check = getattr(ops._check, name)
    return Op(name, packet.default, check, twin and twin.default, getattr(packet, "out", None))


RELU, ADD_BIAS, ACTIVATION, BIAS_ACT, GATED = map(
    _of, ("relu", "add_bias", "activation", "bias_act", "gated")
)
BINARY = Op("binary", ops.binary.default, ops._check.binary, out=ops.binary.out)
BINARY_NUMBER = Op("binary", ops.binary.Scalar, ops._check.binary_number, out=ops.binary.Scalar_out)
FILL = Op("fill", None, ops._check.fill, ops.fill_.Tensor)
FILL_NUMBER = Op("fill", None, ops._check.fill_number, ops.fill_.default)

# The arguments that are laid along `dim`, where there is one.
SIDES = ("bias", "first", "second")

# The values of `keep` that are not for users: see Keep in csrc/ops/activation/op.h.
ROUNDED_OUTPUT: Any = "_rounded_output"
COPY: Any = "_copy"
