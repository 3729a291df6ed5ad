"""Quicker ways to run a convolution or a Linear, and to take a packed result apart."""

import inspect
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchops._fuse import report, sizes
from torchops._fuse.ops import TENSORS, is_dense
from torchops._ops.activation import ACTIVATION
from torchops._torch_private import is_cudnn_enabled

PADDED, UNBIND = "Linear of an odd width", "unbind, with a packed gradient"
# A GPU's fastest products need rows of whole packets of 16 bytes, and are best at a multiple of 64
# elements. Padding costs a copy of the result each way, which pays if the rows of x are long.
_PACKET, _TILE, _FEWEST_INPUTS, _FEWEST_OUTPUTS = 8, 64, 256, 1024


def adds_bias_apart(x: Tensor) -> bool:
    """Whether a convolution of `x` spends a pass on its bias. cuDNN's does, oneDNN's does not."""
    return x.is_cuda and is_cudnn_enabled()


def obstacle(x: Any, weight: Any, bias: Any, least: sizes.Least, options: dict[str, Any]) -> str:
    """Why a layer's bias cannot be a step of its own, if it cannot. A Linear has no `options`."""
    groups, stride = options.get("groups", 1), options.get("stride", 1)
    is_plain = TENSORS.issuperset((type(x), type(weight), type(bias))) and weight.dim() > 1
    if not (is_plain and type(groups) is int and type(stride) in (int, tuple, list)):
        return report.UNUSUAL
    outputs, inputs, *window = weight.shape
    strides = [stride] * len(window) if type(stride) is int else stride
    # The result has more elements than x by its channels, and fewer by its strides.
    if x.numel() * outputs < least[x.is_cuda] * inputs * groups * math.prod(strides):
        return report.TOO_SMALL
    # The layer would raise its own error for any other bias.
    is_usual = (bias.dtype, bias.device, bias.shape) == (weight.dtype, weight.device, (outputs,))
    if not (is_usual and is_dense(x) and is_dense(weight)):
        return report.UNUSUAL
    # A depthwise convolution goes to cuDNN only in channels_last.
    is_own = groups > 1 and inputs == 1 and not (x.dim() > 3 and x.stride(1) == 1)
    return report.DEPTHWISE if is_own else ""


def is_stock_linear(layer: Any) -> bool:
    """Whether its class's forward is PyTorch's own product of its input, `weight` and `bias`."""
    home = getattr(getattr(type(layer), "forward", None), "__globals__", None)
    is_linear = isinstance(layer, nn.Linear) and home is vars(nn.modules.linear)
    return is_linear and inspect.isbuiltin(F.linear)


def has_odd_width(outputs: int, inputs: int) -> bool:
    """Whether a Linear of these sizes may gain by padding, as one with a vocabulary often does."""
    return bool(outputs % _PACKET) and outputs >= _FEWEST_OUTPUTS and inputs >= _FEWEST_INPUTS


def obstacle_on_device(x: Tensor, weight: Tensor) -> str:
    """Why a product of these is no slower at an odd width, if it is not."""
    if not x.is_cuda:
        return report.NOT_ON_GPU
    return "" if _dtype_of_product(weight) in (torch.float16, torch.bfloat16) else report.NOT_HALF


def obstacle_to_padding(x: Any, weight: Any, bias: Any) -> str:
    """Why a Linear is better run at its own width, if it is."""
    tensors = (x, weight) if bias is None else (x, weight, bias)
    if not all(type(each) in TENSORS and is_dense(each) for each in tensors) or weight.dim() != 2:
        return report.UNUSUAL
    outputs, inputs = weight.shape
    fits = x.shape[-1:] == (inputs,) and (bias is None or bias.shape == (outputs,))
    if not (fits and has_odd_width(outputs, inputs)):
        return report.UNUSUAL
    # With fewer rows than inputs, the copy of the weight would cost more than the result's.
    rows = x.numel() // inputs
    is_large = rows >= inputs and rows * outputs >= sizes.BUILT_IN[x.is_cuda]
    return obstacle_on_device(x, weight) if is_large else report.TOO_SMALL


def _dtype_of_product(weight: Tensor) -> torch.dtype:
    is_cast = weight.is_cuda and weight.dtype is torch.float32 and torch.is_autocast_enabled("cuda")
    return torch.get_autocast_dtype("cuda") if is_cast else weight.dtype


def padded_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """F.linear, with rows of zeros after the weight's. The result is contiguous all the same."""
    width = len(weight)
    extra = -width % _TILE
    weight = F.pad(weight.to(_dtype_of_product(weight)), (0, 0, 0, extra))
    wide = F.linear(x, weight, None if bias is None else F.pad(bias, (0, extra)))
    # The backward of a split pads the gradient in one pass, and that of a slice in two.
    return ACTIVATION.new(wide.split([width, extra], -1)[0], "identity")


def unbind_as_stored(x: Tensor, axis: int) -> tuple[Tensor, ...] | None:
    """The views of `x.unbind(axis)`, for a permuted x, as an attention's packed q, k and v are.

    The stock backward stacks their gradients in the order of x's axes, and must then copy that to
    the order in memory. These are stacked in the second order at once. None if nothing is gained.
    """
    rank = x.dim()
    if x.is_contiguous() or not (
        x.requires_grad and torch.is_grad_enabled() and -rank <= axis < rank
    ):
        return None
    if any(getattr(x, "names", ())):  # `permute` refuses named axes
        return None
    order = sorted(range(rank), key=x.stride, reverse=True)
    if not (stored := x.permute(order)).is_contiguous():
        return None
    place = order.index(axis % rank)
    del order[place]
    back = sorted(range(rank - 1), key=order.__getitem__)
    return (*[part.permute(back) for part in stored.unbind(place)],)
