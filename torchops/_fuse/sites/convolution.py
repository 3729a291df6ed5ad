"""A convolution's bias, and the activation after it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchops._fuse import report
from torchops._fuse.graph import Match, Value
from torchops._fuse.ops import CONVOLUTIONS
from torchops._fuse.sites.activation import SMOOTH, TWO_SLOPES, ending_in
from torchops._fuse.sizes import Least
from torchops._ops.activation import BIAS_ACT
from torchops._torch_private import is_cudnn_enabled

# The activations that it takes. After a sigmoid or a tanh, the op would save more than they do.
FOLLOWERS = (*TWO_SLOPES, *SMOOTH)


def adds_bias_apart(x: Tensor) -> bool:
    """Whether a convolution of `x` spends a pass on its bias. cuDNN's does, oneDNN's does not."""
    return x.is_cuda and is_cudnn_enabled()


def has_bias_pass(given: dict[str, Any]) -> bool:
    """Given a convolution's arguments. A depthwise one adds its bias as it computes."""
    shape, groups = getattr(given.get("weight"), "shape", ()), given.get("groups", 1)
    return given.get("bias") is not None and not (groups != 1 and shape[1:2] == (1,))


def obstacle(given: dict[str, Any], least: Least) -> str:
    """Why a call of a convolution cannot start a site, if it cannot."""
    x, weight = given.get("input"), given.get("weight")
    if not (isinstance(x, Tensor) and isinstance(weight, Tensor) and weight.dim() > 2):
        return report.UNUSUAL
    if not (has_bias_pass(given) and adds_bias_apart(x)):
        return report.OWN_BIAS
    outputs, inputs = weight.shape[:2]  # channels, by which the result is larger or smaller
    return "" if x.numel() * outputs >= least[x.is_cuda] * inputs else report.TOO_SMALL


def matches(last: Value, taken: set[Value]) -> Iterator[Match]:
    act = ending_in(last, taken)
    if not (act and act.name in FOLLOWERS and act.x.name in CONVOLUTIONS and act.x.op):
        return
    conv, op, count = act.x, act.x.op, len(act.x.args)
    given = op.named(conv.args, conv.names)
    at, name, keep = conv.args.index(given["bias"]), act.name, act.keep
    # In place, a function that saves its input would have to copy it.
    bias_act = BIAS_ACT.in_place if last.writes and name in TWO_SLOPES else BIAS_ACT.new

    def kernel(*inputs: Any) -> Tensor:
        y, bias = op((*inputs[:at], None, *inputs[at + 1 : count]), conv.names), inputs[at]
        if y.dtype == torch.float16:
            bias = bias.half()  # as autocast does. With a wider bias the op would save a mask.
        return bias_act(y, bias, name, [*inputs[count:]] or None, 1 - inputs[1].dim(), None, keep)

    is_alike = given["bias"].dtype == given["weight"].dtype and conv.is_like(last)
    if is_alike and conv.is_inside(act.steps):
        pattern = f"conv bias + {name}, on cuDNN"
        yield Match(pattern, [conv, *act.steps], [*conv.args, *act.params], kernel)
