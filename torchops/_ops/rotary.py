"""rotary, the rotary position embedding. csrc/ops/rotary/ has its checks, kernels and backward."""

from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from torchops._interop import route
from torchops._interop.description import Arguments, Op, Role
from torchops._native import define
from torchops._ops.stock_functions import cast


def _turn(x: Tensor, interleaved: bool) -> Tensor:
    """Maps each pair (a, b) of the last axis to (-b, a)."""
    if interleaved:
        a, b = x.unflatten(-1, (x.size(-1) // 2, 2)).unbind(-1)
        return torch.stack((-b, a), -1).flatten(-2)
    a, b = x.chunk(2, -1)
    return torch.cat((-b, a), -1)


@define(
    "_rotary_reference(Tensor x, Tensor cos, Tensor sin, bool interleaved, ScalarType dtype)"
    " -> Tensor"
)
def _reference(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, dtype: torch.dtype
) -> Tensor:
    wide, turned = cast(x, torch.promote_types(x.dtype, torch.float32)), cos.size(-1)
    across = _turn(wide.narrow(-1, 0, turned), interleaved) * sin
    # The other elements pass as x * 1 + -0.0. Elementwise ops give a dense result in x's axis
    # order. `cat` would lose that order, and `slice_scatter` would keep the overlaps of a view.
    rest = 0, x.size(-1) - turned
    return cast(wide * F.pad(cos, rest, value=1.0) + F.pad(across, rest, value=-0.0), dtype)


class _Rotary(Op):
    roles: ClassVar = {"x": Role.FULL, "cos": Role.BROADCAST, "sin": Role.BROADCAST}

    def reference(
        self,
        x: Tensor,
        cos: Tensor,
        sin: Tensor,
        interleaved: bool = False,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        return _reference(x, cos, sin, interleaved, dtype or x.dtype)

    def reduced_axes(self, named: Arguments) -> tuple[int, ...]:
        return (-1,)


ROTARY = _Rotary("rotary")


def rotary(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
    """x * cos + turn(x) * sin, on the first `cos.size(-1)` elements of x's last axis.

    The other elements are passed on. The result has x's dtype and layout.

    Args:
        cos, sin: They broadcast to x along its other axes.
        interleaved: `turn` maps each two neighbours (a, b) to (-b, a). Otherwise it does so to the
            two halves of the turned elements.
    """
    return route.call(ROTARY, (x, cos, sin, interleaved))
