"""A batch, group or instance norm, with the residual add and the activation after it."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from torchops._elementwise.graph import FLOATS
from torchops._fuse import report, sizes
from torchops._fuse.graph import Match, Value, picker
from torchops._fuse.ops import NORMS, Product
from torchops._fuse.sites.activation import TWO_SLOPES, Activation, ending_in
from torchops._ops.catalogue import FROM_OUTPUT
from torchops._ops.instance_norm import instance_norm
from torchops._ops.norm import BATCH_NORM, CHANNELS_LAST, GROUP_NORM, stock_layout
from torchops._torch_private import can_add_saved_tensors_hooks

# Stock relu saves its output, which the next layer saves too. A mask would add to that.
_PREFERS_OUTPUT = True
# A group norm with its channels fastest needs so many positions to be quicker than PyTorch's.
_FEWEST_POSITIONS = 16


def matches(last: Value, taken: set[Value]) -> Iterator[Match]:
    act = ending_in(last, taken)
    if not (act and act.x.is_inside(act.steps)):
        act = Activation("identity", last, [], [])
    if act.x.name in NORMS:
        yield _match(act.x, None, act)
    elif act.x.name == "add" and len(act.x.args) == 2:
        for norm, residual in (act.x.args, act.x.args[::-1]):
            if norm.name in NORMS and norm.is_inside([act.x]) and _can_join(residual, norm):
                yield _match(norm, residual, act)


def _can_join(x: Value, norm: Value) -> bool:
    is_alike = (x.shape, x.layout, x.device) == (norm.shape, norm.layout, norm.device)
    return is_alike and x is not norm and x.dtype in FLOATS


def _match(norm: Value, residual: Value | None, act: Activation) -> Match:
    assert norm.op
    joined = [residual] if residual else []
    steps = [norm, *[act.x] * len(joined), *act.steps]
    last, given = steps[-1], norm.op.named(norm.args, norm.names)
    x = given["input"]

    # A sigmoid's or a tanh's backward reads its result, so that must keep all its bits.
    dtype = last.narrow if last.narrow and act.name not in FROM_OUTPUT else last.dtype
    promoted = (
        torch.promote_types(x.dtype, residual.dtype) if residual and residual.dtype else x.dtype
    )
    layout, reason = _layout(x, norm, None if residual else last.product), ""
    if layout is None or (last.shape, last.layout) != (norm.shape, norm.layout):
        reason = report.LAYOUT
    elif norm.name != "group_norm" and promoted not in (dtype, last.dtype):
        reason = report.APART

    # See kept_for() in csrc/ops/norm/norm.h. A copy of x is the kernel's own.
    saves = [x if layout is torch.preserve_format else None, given.get("weight")]
    is_masked = residual and act.name in (*TWO_SLOPES, "hardsigmoid")
    if act.steps and act.name not in FROM_OUTPUT and not is_masked:
        saves += given.get("bias"), residual
    return Match(
        " + ".join(
            [
                norm.name.replace("_", " "),
                *["residual"] * len(joined),
                *[act.name] * bool(act.steps),
            ]
        ),
        steps,
        [*norm.args, *joined, *act.params],
        _kernel(norm, residual is not None, act.name, layout, dtype),
        [each for each in saves if each and each.dtype],
        # On a CPU, PyTorch's instance norm mistakes the channels_last gradient of a single sample.
        any_size=len(steps) > 1 or norm.name == "instance_norm",
        reason=reason,
    )


def _layout(x: Value, norm: Value, product: Product | None) -> torch.memory_format | None:
    """What x is copied to first, since the kernel's result has x's layout. None if nothing fits."""
    channels_last = CHANNELS_LAST.get(len(x.shape))
    if product is Product.CHANNELS_LAST_CONVOLUTION and channels_last:
        return torch.preserve_format if x.layout[-1] else channels_last
    if x.layout == norm.layout:
        return torch.preserve_format
    *axes, is_channels_last = norm.layout
    if is_channels_last:
        return channels_last
    return torch.contiguous_format if axes == sorted(axes, reverse=True) else None


def _kernel(
    norm: Value, adds: bool, act: str, layout: Any, dtype: Any
) -> Callable[..., Tensor | None]:
    """It takes the norm's arguments as they were given, then any residual, and then the params."""
    assert norm.op
    name, count = norm.name, len(norm.args)
    parameters = inspect.signature(norm.op.function).parameters
    defaults = tuple(each.default for each in parameters.values())
    # Each stock parameter's place among the values or, counted from the end, among the defaults.
    places = norm.op.named(range(count), norm.names)
    order = [places.get(each, i) for i, each in enumerate(parameters, -len(parameters))]
    arguments_of = picker(order)

    def kernel(*values: Any) -> Tensor | None:
        x, *args = arguments_of(values + defaults)
        residual, params = values[count] if adds else None, values[count + adds :] or None
        if not args[-1] > 0:  # an eps that releases of PyTorch refuse in different ways
            return None
        if layout is not torch.preserve_format:
            x = x.clone(memory_format=layout)
        elif x.dim() > 3 and not x.is_contiguous(memory_format=stock_layout(x)):
            return None  # the stock layout may depend on gaps that the tiny tensors lack
        if name == "batch_norm":
            return BATCH_NORM.new(x, *args, residual, act, params, _PREFERS_OUTPUT)
        if name == "instance_norm":
            # Its update comes after the op, where checkpointing may have ended its second run.
            if args[0] is not None and not can_add_saved_tensors_hooks():
                return None
            return instance_norm(x, *args, residual=residual, act=act, params=params or ())  # type: ignore[misc]
        if (
            x.stride(1) == 1
            and sizes.LONE_NORM.cpu <= x.numel() < _FEWEST_POSITIONS * x.shape[:2].numel()
        ):
            return None
        return GROUP_NORM.new(x, *args, residual, act, params, _PREFERS_OUTPUT, dtype)

    return kernel
