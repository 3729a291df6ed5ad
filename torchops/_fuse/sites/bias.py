"""The bias of a convolution or a Linear, with any residual and activation after it.

roles.py runs the layer without its bias, and queues that as a step of its own.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchops._fuse.graph import Match, Value
from torchops._fuse.ops import BIAS
from torchops._fuse.sites.activation import SMOOTH, TWO_SLOPES, Activation, ending_in
from torchops._ops.activation import BIAS_ACT
from torchops._torch_private import count_dispatch_modes

# The activations that it takes. After a sigmoid or a tanh, the op would save more than they do.
FOLLOWERS = (*TWO_SLOPES, *SMOOTH)


def matches(last: Value, taken: set[Value]) -> Iterator[Match]:
    act = ending_in(last, taken)
    if not (act and act.name in FOLLOWERS and act.x.is_inside(act.steps)):
        act = Activation("identity", last, [], [])
    total = act.x
    if total in taken:
        return
    if total.op is BIAS and total.args[0].is_like(last):
        yield _match([total], None, act)
    elif total.name == "add" and len(total.args) == 2 and act.name not in SMOOTH:
        for x, other in (total.args, total.args[::-1]):
            if not (x.is_like(last) and (other.dtype, other.device) == (x.dtype, x.device)):
                continue
            is_own = x.op is BIAS and x.is_private and x not in taken
            is_own &= x is total.args[0] or not total.writes
            if is_own and other.is_like(last) and x.args[0].is_like(last):
                yield _match([x, total], other, act)
            # PyTorch's add is slow where it broadcasts, and so is the sum in its backward.
            elif other.shape != x.shape and other.needs_grad and not (act.steps or total.writes):
                yield Match("add that broadcasts", [total], [x, other], _add, any_size=False)


def _add(x: Tensor, other: Tensor) -> Tensor:
    return BIAS_ACT.new(x, other, "identity")


def _match(steps: list[Value], residual: Any, act: Activation) -> Match:
    x, bias = steps[0].args
    name, adds, is_half = act.name, residual is not None, x.dtype is torch.float16
    keep = act.keep if act.steps else "mask"
    # In place, a function that saves its input would have to copy it.
    is_in_place = name in TWO_SLOPES and act.steps[-1].writes

    def kernel(x: Tensor, bias: Tensor, *rest: Any) -> Tensor:
        # A dispatch mode may have kept x, as selective checkpointing does.
        bias_act = BIAS_ACT.in_place if is_in_place and not count_dispatch_modes() else BIAS_ACT.new
        if is_half:
            bias = bias.half()  # as autocast does. With a wider bias the op would save a mask.
        return bias_act(
            x, bias, name, [*rest[adds:]] or None, None, rest[0] if adds else None, keep
        )

    return Match(
        " + ".join(["bias", *["residual"] * adds, *[name] * bool(act.steps)]),
        [*steps, *act.steps],
        [x, bias, *[residual] * adds, *act.params],
        kernel,
        [x, bias] if name in SMOOTH else [],
    )
