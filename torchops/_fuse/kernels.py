"""What runs at a site. Each looks at its tensors, and does as the stock forward if it must."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn

from torchops._elementwise.graph import FLOATS
from torchops._elementwise.op import elementwise
from torchops._fuse.program import Activation, Step
from torchops._ops.activation import BIAS_ACT, Keep, activation, bias_act, gated
from torchops._torch_private import base_of, convolution_of, is_cudnn_enabled, runs_only_forward

# These need only a mask or their output for the backward, and not their input.
TWO_SLOPES = ("relu", "relu6", "leaky_relu", "hardtanh")


def is_dense(x: Any) -> bool:
    """Whether `x` is a float tensor such as the kernels take."""
    return (
        type(x) in (Tensor, nn.Parameter)
        and x.dtype in FLOATS
        and (x.is_cuda or x.is_cpu)
        and x.layout is torch.strided
        and not x.is_nested
    )


def _are_alike(x: Any, y: Any) -> bool:
    return (
        is_dense(x)
        and is_dense(y)
        and x.dtype is y.dtype
        and x.shape == y.shape
        and x.get_device() == y.get_device()
    )


def adds_bias_apart(x: Tensor) -> bool:
    """Whether a convolution of `x` spends a pass on its bias. cuDNN's does, oneDNN's does not."""
    return x.is_cuda and is_cudnn_enabled()


@dataclass(frozen=True)
class Builtin:
    name: str
    formula: Callable[[Tensor], Tensor]

    def __call__(self, x: Tensor) -> Tensor:
        return activation(x, self.name) if is_dense(x) else self.formula(x)


_as_op = functools.cache(elementwise)


@dataclass(frozen=True)
class UserDefined:
    formula: Callable[..., Tensor]

    def __call__(self, *operands: Any) -> Tensor:
        tensors = [x for x in operands if not isinstance(x, (int, float))]
        if tensors and all(map(is_dense, tensors)):
            return cast(Tensor, _as_op(self.formula)(*operands))
        return self.formula(*operands)


class Activated:
    """A site that takes in the step of an activation."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self.act = act = cast(Activation, step.act)
        # The output where the stock op holds it, as the next layer does. Elsewhere a mask is less
        # than the stock op's input, and the model may yet write to the output.
        holds_output = act.name == "relu" or (act.name == "leaky_relu" and act.inplace)
        self.keep: Keep = "output" if holds_output else "mask"

    def stock(self, x: Tensor) -> Tensor:
        return cast(Tensor, self._step.target(x, *self._step.args[1:], **self._step.kwargs))


class ConvBias(Activated):
    def __call__(self, conv: nn.Conv1d | nn.Conv2d | nn.Conv3d, x: Tensor) -> Tensor:
        weight, bias = conv.weight, cast(Tensor, conv.bias)
        fits = is_dense(x) and is_dense(weight) and is_dense(bias) and bias.dtype == weight.dtype
        if not (fits and adds_bias_apart(x)):
            return self.stock(conv(x))
        y = convolution_of(conv)(x, weight, None)
        if y.dtype == torch.float16:
            bias = bias.half()  # as autocast does. With a wider bias the op would hold a mask.
        name, params = self.act[:2]
        # In place, a function that holds its input would copy it.
        inplace = name in TWO_SLOPES
        return bias_act(y, bias, name, params, 1 - weight.dim(), keep=self.keep, inplace=inplace)


class Residual(Activated):
    def __init__(self, step: Step, add: Callable[[Any, Any], Any], inplace: bool) -> None:
        super().__init__(step)
        self._add = add
        # This site gains little, so it skips the Python function's checks: its callers made them.
        self._op = BIAS_ACT.in_place if inplace else BIAS_ACT.new
        self._between = (None, self.act.name, list(self.act.params) or None, None)

    def __call__(self, x: Tensor, y: Tensor, source: Any = None, *others: Tensor) -> Tensor:
        """A `source` is the child that made `x`, if only the stock forward leaves the sum there.

        That would show through a hook in the child, or through one of `others` that is `x`.
        """
        if _are_alike(x, y) and (source is None or _is_private(x, source, (y, *others))):
            return self._op(x, *self._between, y, self.keep)
        return self.stock(self._add(x, y))


def _is_private(x: Tensor, source: nn.Module, others: tuple[Tensor, ...]) -> bool:
    return (
        base_of(x) is None
        and type(x) is Tensor
        and all(x is not other and x is not base_of(other) for other in others)
        and all(map(runs_only_forward, source.modules()))
    )


class Gate(Activated):
    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        # For the gradient of `up` alone, the stock ops hold one tensor and not two.
        if _are_alike(gate, up) and (gate.requires_grad or not up.requires_grad):
            return gated(gate, up, self.act.name, self.act.params)
        return self.stock(gate) * up


class PackedGate(Activated):
    def __call__(self, both: Tensor) -> Tensor:
        if is_dense(both) and both.dim() and both.shape[-1] % 2 == 0:
            return gated(both, None, self.act.name, self.act.params)
        gate, up = both.chunk(2, -1)
        return self.stock(gate) * up
