"""The reference path: each op once in stock PyTorch ops, for autograd to differentiate.

It serves what the fused kernels do not: higher orders, forward mode, torch.func, compilers, export,
tensor subclasses and other devices. The caller has checked the arguments.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from torchops._interop import inductor
from torchops._ops.stock_functions import FROM_OUTPUT, FUNCTIONS, OPERATIONS
from torchops._torch_private import run_backward


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A tracer would record even a cast that does nothing."""
    return x if x.dtype == dtype else x.to(dtype)


def apply(
    x: Tensor,
    bias: Tensor | None,
    other: Tensor | None,
    first: Tensor | None,
    second: Tensor | None,
    dim: int | None,
    gated: bool,
    act: str,
    params: Sequence[float],
    onto: Tensor | None,
) -> Tensor:
    """onto + act(x + bias + other), or act(x) * other, as a new tensor.

    `dim` counts from 0. `params` is complete, and `first` and `second` replace its entries.
    """
    if gated and other is None:
        x, other = x.chunk(2, -1)
    alone = bias is None and other is None and onto is None and not params
    if alone and (x.is_floating_point() or act in ("relu", "_relu_dropping_nan")):
        # Autocast would widen some, such as exp.
        return x.clone() if act == "identity" else _cast(FUNCTIONS[act](x), x.dtype)

    result = x.dtype if other is None else torch.promote_types(x.dtype, other.dtype)
    compute = torch.promote_types(result, torch.float32)

    def laid(side: Tensor) -> Tensor:
        if dim is not None:
            side = side.reshape(-1, *[1] * (x.dim() - 1 - dim))
        return _cast(side, compute)

    # An expanded x would leave the order of the result's axes to the other terms.
    expanded = x.layout == torch.strided and not x.is_nested and 0 in x.stride()
    total = x.to(compute, copy=True) if expanded else _cast(x, compute)
    if bias is not None:
        bias = laid(bias)
        hinted = None if expanded else inductor.add_bias(x, bias)
        total = total + bias if hinted is None else hinted
    if other is not None and not gated:
        total = total + other
    given = [n if t is None else laid(t) for n, t in zip(params, (first, second), strict=False)]
    if act in FROM_OUTPUT and not gated and onto is None and result.is_floating_point:
        total = _cast(total, result)  # so that the output which autograd saves is the result
    total = FUNCTIONS[act](total, *given)
    if other is not None and gated:
        total = total * other
    if onto is not None:
        total = total + onto
    if not result.is_floating_point:
        limits = torch.iinfo(result)
        total = total.nan_to_num(0).round().clamp(limits.min, limits.max)
    return _cast(total, result)


def binary(x: Tensor, y: Tensor | None, number: float, op: str) -> Tensor:
    """`number` stands for a y that is None. Neither it nor a 0-d operand widens one with axes."""
    if y is None or (y.dim() == 0) != (x.dim() == 0):
        result = x.dtype if y is None or x.dim() > 0 else y.dtype
    else:
        result = torch.promote_types(x.dtype, y.dtype)
    compute = torch.promote_types(result, torch.float32)
    second = number if y is None else _cast(y, compute)
    return _cast(OPERATIONS[op](_cast(x, compute), second), result)


def gradients(
    roots: Sequence[Tensor | GradientEdge],
    leaves: Sequence[Tensor],
    incoming: Sequence[Tensor],
    create_graph: bool,
) -> list[Tensor | None]:
    if not leaves:  # as in y.backward(inputs=[y]), which runs the node of y
        return []
    return run_backward(
        roots, incoming, leaves, retain_graph=create_graph, create_graph=create_graph
    )


_library = torch.library.Library("torchops", "FRAGMENT")
_library.define(
    "_reference(Tensor x, Tensor? bias, Tensor? other, Tensor? first, Tensor? second, int? dim,"
    " bool gated, str act, float[] params, Tensor? onto) -> Tensor"
)
_library.impl("_reference", apply, "CompositeImplicitAutograd")
_library.define("_binary_reference(Tensor x, Tensor? y, float number, str op) -> Tensor")
_library.impl("_binary_reference", binary, "CompositeImplicitAutograd")
_library.define(
    "_gradients(Tensor[] roots, Tensor[] leaves, Tensor[] incoming, bool create_graph) -> Tensor?[]"
)
_library.impl("_gradients", gradients, "CompositeImplicitAutograd")
