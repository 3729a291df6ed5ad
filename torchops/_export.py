"""What the Python functions do under torch.export.

It keeps even a composite op in its graph, which would then need torchops to load. So the functions
take the reference path themselves.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torchops import _reference


def is_active() -> bool:
    # Dynamo 2.11 takes is_exporting() to be true under torch.compile too, so read its flag.
    return torch.compiler._is_exporting_flag


def check(op: Callable[..., Tensor], *args: object) -> None:
    """Calls `op` outside the graph, for its checks. With `strict=True` there is no outside."""
    if not torch.compiler.is_dynamo_compiling():
        with torch.fx.experimental.proxy_tensor.disable_proxy_modes_tracing():
            op(*args)


def bias_act(
    inplace: bool,
    x: Tensor,
    bias: Tensor | None,
    act: str,
    params: Sequence[float] | None = None,
    dim: int | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    dim = None if dim is None else range(x.dim())[dim]
    result = _reference.bias_act(
        x.clone() if inplace else x, bias, residual, act, params or (), dim
    )
    # What broadcasting would let through where `check` could not run.
    if result.shape != x.shape or (residual is not None and residual.shape != x.shape):
        raise RuntimeError("torchops: bias must broadcast to x, and residual have the shape of x")
    return x.copy_(result) if inplace else result
