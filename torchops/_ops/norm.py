"""batch_norm and group_norm, with the residual and the activation after them.

csrc/ops/norm/ has their checks, kernels and backward.
"""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from torchops._interop import route
from torchops._interop.description import Arguments, Op, Role
from torchops._interop.route import is_ordinary
from torchops._ops.catalogue import as_number, numbers_for_checks, with_defaults
from torchops._ops.norm_reference import apply
from torchops._torch_private import suggest_memory_format

Numbers = float | tuple[float, ...] | list[float]
_RUNNING = ("running_mean", "running_var")
# By rank.
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class _Norm(Op):
    """Describes both. They differ only in the arguments that they have."""

    roles: ClassVar = {
        **dict.fromkeys(("input", "residual"), Role.FULL),
        **dict.fromkeys(("weight", "bias", *_RUNNING), Role.WHOLE),
    }

    def reference(self, *args: Any) -> Tensor:
        x, get = args[0], self.named(args).get
        residual, groups, act = get("residual"), get("num_groups"), get("act", "identity")
        params = with_defaults(act, get("params") or ())
        dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
        if groups is not None and x.is_cuda and torch.is_autocast_enabled("cuda"):
            dtype = torch.promote_types(dtype, torch.float32)
        tensors = get("weight"), get("bias"), residual, get("running_mean"), get("running_var")
        options = groups, get("training", False), get("momentum", 0.1), get("eps", 1e-5)
        return apply(x, *tensors, *options, act, params, get("dtype") or dtype)

    def reduced_axes(self, named: Arguments) -> tuple[int, ...]:
        """The channels always count, since a shard of them would need its own parameters."""
        rank = named["input"].dim()
        if "num_groups" in named:
            return (*range(1, rank),)
        return (*range(rank),) if named.get("training") else (1,)

    def updated(self, named: Arguments) -> tuple[str, ...]:
        return _RUNNING if named.get("training") else ()

    def for_checks(self, args: tuple[Any, ...]) -> list[Any]:
        return numbers_for_checks(args)

    def as_keywords(self, named: Arguments) -> Arguments:
        named.pop("prefers_output", None)
        return named | {"params": (*(named.get("params") or ()),)}


BATCH_NORM, GROUP_NORM = _Norm("batch_norm"), _Norm("group_norm")


def as_numbers(op: str, params: Numbers) -> list[float] | None:
    """What a norm's op takes as `params`. A bare number counts as a tuple of one."""
    values = params if isinstance(params, (tuple, list)) else (params,)
    return [as_number(op, "each of params", value, or_tensor=False) for value in values] or None


def stock_layout(x: Tensor) -> torch.memory_format:
    """That of the result of PyTorch's norms, on which the code after them may count."""
    channels_last = CHANNELS_LAST.get(x.dim())
    if channels_last is None or x.is_contiguous():
        return torch.contiguous_format
    is_plain = x.is_contiguous(memory_format=channels_last) and 1 not in x.shape
    return channels_last if is_plain else suggest_memory_format(x)


def _fits_stock_group_norm(input: Tensor, weight: Tensor | None) -> bool:
    """PyTorch's takes float32 parameters beside 16 bits only on a CPU, or under autocast."""
    is_mixed = weight is not None and weight.dtype != input.dtype
    return not (is_mixed and input.is_cuda) or torch.is_autocast_enabled("cuda")


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    act: str = "identity",
    params: Numbers = (),
) -> Tensor:
    """act(F.batch_norm(input, ...) + residual), for an `input` of shape [N, C, ...].

    Args:
        training: Normalise by the batch's own statistics, and update any running ones.
        residual: Of the shape of `input`. The two dtypes promote to the result's.
        act: One of `torchops.functions()`.
        params: The function's parameters, as numbers. Those that are left out take their defaults.
    """
    args = input, running_mean, running_var, weight, bias, training, momentum, eps
    if residual is not None or act != "identity" or type(params) is not tuple or params:
        numbers = as_numbers("torchops.batch_norm", params)
        return route.call(BATCH_NORM, (*args, residual, act, numbers))
    if is_ordinary(args):
        # PyTorch lets an empty tensor have no channel axis.
        return BATCH_NORM.new(*args) if input.dim() > 1 or input.numel() else input.clone()
    if route.wants_stock("batch_norm", args):
        return F.batch_norm(*args)
    return route.call(BATCH_NORM, args)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    act: str = "identity",
    params: Numbers = (),
    dtype: torch.dtype | None = None,
) -> Tensor:
    """act(F.group_norm(input, ...) + residual), for an `input` of shape [N, C, ...].

    Args:
        residual, act, params: As in `batch_norm`.
        dtype: The result's. Without it, CUDA's autocast gives float32, as with PyTorch's.
    """
    args = input, num_groups, weight, bias, eps
    is_plain = residual is None and act == "identity" and dtype is None
    if not is_plain or type(params) is not tuple or params:
        numbers = as_numbers("torchops.group_norm", params)
        return route.call(GROUP_NORM, (*args, residual, act, numbers, False, dtype))
    if is_ordinary(args):
        return GROUP_NORM.new(*args)
    if route.wants_stock("group_norm", args) and _fits_stock_group_norm(input, weight):
        return F.group_norm(*args)
    return route.call(GROUP_NORM, args)
