"""A batch, group or instance norm, with the residual add and the activation after it."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from torchops._fuse import report
from torchops._fuse.graph import Match, Value
from torchops._fuse.ops import NORMS, Product
from torchops._fuse.sites.activation import TWO_SLOPES, Activation, ending_in
from torchops._ops.catalogue import FROM_OUTPUT
from torchops._ops.norm import BATCH_NORM, CHANNELS_LAST, GROUP_NORM, instance_norm

# Each takes the stock function's arguments, and then (residual, act, params, prefers_output, dtype).
_KERNELS: dict[str, Callable[..., Tensor]] = {
    "batch_norm": lambda *args: BATCH_NORM.new(*args[:-1]),
    "group_norm": GROUP_NORM.new,
    "instance_norm": lambda *args: instance_norm(
        *args[:8], residual=args[8], act=args[9], params=args[10] or ()
    ),
}
_NO_ACTIVATION = "identity"


def matches(last: Value, taken: set[Value]) -> Iterator[Match]:
    act = ending_in(last, taken)
    if not (act and act.x.is_inside(act.steps)):
        act = Activation(_NO_ACTIVATION, last, [], [])
    if act.x.name in NORMS:
        yield _match(act.x, None, act)
    elif act.x.name == "add" and len(act.x.args) == 2:
        for norm, residual in (act.x.args, act.x.args[::-1]):
            is_alike = (norm.shape, norm.layout, norm.device) == (
                residual.shape,
                residual.layout,
                residual.device,
            )
            is_float = residual.dtype and residual.dtype.is_floating_point
            if (
                norm.name in NORMS
                and norm.is_inside([act.x])
                and norm is not residual
                and is_alike
                and is_float
            ):
                yield _match(norm, residual, act)


def _match(norm: Value, residual: Value | None, act: Activation) -> Match:
    assert norm.op
    steps = [norm, *([act.x] if residual else []), *act.steps]
    last, given = steps[-1], norm.op.named(norm.args, norm.names)
    x, name = given["input"], act.name
    inputs = [*norm.args, *([residual] if residual else []), *act.params]

    # A sigmoid's or a tanh's backward reads its result, so that must keep all its bits.
    dtype = last.narrow if last.narrow and name not in FROM_OUTPUT else last.dtype
    promoted = (
        torch.promote_types(x.dtype, residual.dtype) if residual and residual.dtype else x.dtype
    )
    layout = _layout(x, norm, last, has_residual=residual is not None)
    reason = ""
    if last.layout != norm.layout or last.shape != norm.shape or layout is None:
        reason = report.LAYOUT
    elif norm.name != "group_norm" and promoted not in (dtype, last.dtype):
        reason = report.APART

    # Where each argument of the stock function is among the inputs, followed by the defaults.
    parameters = inspect.signature(norm.op.function).parameters
    places = norm.op.named(range(len(norm.args)), norm.names)
    defaults = [p.default for p in parameters.values()]
    order = [places.get(p, len(inputs) + i) for i, p in enumerate(parameters)]
    run, count, first_param = _KERNELS[norm.name], len(norm.args), len(inputs) - len(act.params)

    def kernel(*values: Any) -> Tensor | None:
        known = *values, *defaults
        x, *args = [known[i] for i in order]
        if not args[-1] > 0:  # an eps that releases of PyTorch refuse in different ways
            return None
        x = x if layout is torch.preserve_format else x.clone(memory_format=layout)
        return run(
            x,
            *args,
            values[count] if residual else None,
            name,
            [*values[first_param:]] or None,
            True,
            dtype,
        )

    # A copy of x is the kernel's own, and takes the place of the stock norm's.
    saves = [
        each
        for each in _saved(given, residual, act)
        if each is not x or layout is torch.preserve_format
    ]
    parts = [norm.name.replace("_", " "), *["residual"] * bool(residual), *[name] * bool(act.steps)]
    return Match(
        " + ".join(parts), steps, inputs, kernel, saves, any_size=len(steps) > 1, reason=reason
    )


def _layout(x: Value, norm: Value, last: Value, has_residual: bool) -> torch.memory_format | None:
    """What x must be copied to first, since the kernel's result has x's layout. None if nothing fits."""
    channels_last = CHANNELS_LAST.get(len(x.shape))
    if last.product is Product.CHANNELS_LAST_CONVOLUTION and channels_last and not has_residual:
        return torch.preserve_format if x.layout[-1] else channels_last
    if x.layout == norm.layout:
        return torch.preserve_format
    *axes, is_last = norm.layout
    return (
        channels_last
        if is_last
        else torch.contiguous_format
        if axes == sorted(axes, reverse=True)
        else None
    )


def _saved(given: dict[str, Any], residual: Value | None, act: Activation) -> list[Value]:
    """The inputs that the backward reads: see kept_for() in csrc/ops/norm/norm.h."""
    is_masked = residual is not None and act.name in (*TWO_SLOPES, "hardsigmoid")
    reads_z = bool(act.steps) and act.name not in FROM_OUTPUT and not is_masked
    saved = [
        given["input"],
        given.get("weight"),
        *([given.get("bias"), residual] if reads_z else []),
    ]
    return [x for x in saved if x and x.dtype]
