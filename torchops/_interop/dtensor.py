"""Runs the fused kernels on each rank's shard of DTensors.

Along each axis of the mesh, the result is cut where its first sharded operand is, and the others
are cut to match. An operand that is sharded along a reduced axis is gathered, and partial sums are
added first, since the functions are not linear. An operand that is broadcast across a cut stays
whole, and each rank finds a partial sum of its gradient.
"""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchops._interop.description import Arguments, Op, Role
from torchops._interop.local_tensor import FromLocal, Spread, ToLocal
from torchops._torch_private import is_transformed, is_view

# For each axis of the result that an operand runs along, that axis in the operand.
Axes = dict[int, int]


def _module() -> Any:
    return sys.modules.get("torch.distributed.tensor")


def is_distributed(value: object) -> bool:
    return isinstance(value, getattr(_module(), "DTensor", ()))


def can_take(tensors: Sequence[Any]) -> bool:
    """Whether these are DTensors of one mesh, with placements that this file knows.

    Any other call goes by DTensor's rules for stock ops, which also raise where they must.
    """
    if not tensors or not is_distributed(tensors[0]) or is_transformed():
        return False
    known = (_module().Shard, _module().Replicate, _module().Partial)
    return all(
        x.device_mesh == tensors[0].device_mesh and all(type(p) in known for p in x.placements)
        if is_distributed(x)
        else x.dim() == 0 and not x.requires_grad
        for x in tensors
    ) and (tensors[0].device_mesh.get_coordinate() is not None)


def spread_like(like: Any, value: Tensor) -> Tensor:
    """`value`, which every rank has, in a form that can be copied to `like`."""
    if not is_distributed(like) or is_distributed(value):
        return value
    whole = value.expand(like.shape).contiguous()
    return _module().distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)  # type: ignore[no-any-return]


def replicated(value: Any) -> Tensor:
    """A DTensor with all of its values on every rank."""
    return value.redistribute(placements=[_module().Replicate()] * value.device_mesh.ndim)  # type: ignore[no-any-return]


def broadcast_axes(operand: Tensor, shape: torch.Size) -> Axes:
    lead = len(shape) - operand.dim()
    return {lead + own: own for own, size in enumerate(operand.shape) if size == shape[lead + own]}


class Cuts:
    """Along which axis of the result, if any, each axis of the mesh cuts it."""

    def __init__(self, operands: Sequence[tuple[Any, Axes]]) -> None:
        self._mesh, self._operands = operands[0][0].device_mesh, [x for x, _ in operands]
        self._cuts = [
            next(
                (
                    axis
                    for x, axes in operands
                    if is_distributed(x)
                    for axis, own in axes.items()
                    if x.placements[i].is_shard(own)
                ),
                None,
            )
            for i in range(self._mesh.ndim)
        ]

    def _spread(self, shape: torch.Size, axes: Axes, like: Tensor | None) -> Spread:
        dt = _module()
        placements = [dt.Shard(axes[cut]) if cut in axes else dt.Replicate() for cut in self._cuts]
        of_gradient = [
            placement if cut is None or cut in axes else dt.Partial()
            for cut, placement in zip(self._cuts, placements, strict=True)
        ]
        order = list(range(len(shape)))
        if like is not None and 0 not in (strides := like.stride()):
            order.sort(key=lambda axis: -strides[axis])
        return Spread(self._mesh, shape, order, tuple(placements), tuple(of_gradient))

    def local(self, operand: Tensor, axes: Axes) -> Any:
        if not is_distributed(operand):
            return operand
        return ToLocal.apply(operand, self._spread(operand.shape, axes, operand))

    def whole(self, local: Tensor, shape: torch.Size, written: Tensor | None = None) -> Any:
        full = (x for x in self._operands if x.dim() == len(shape) and x.numel() >= shape.numel())
        axes = {axis: axis for axis in range(len(shape))}
        return FromLocal.apply(local, self._spread(shape, axes, next(full, None)), written)


def _axes_of(op: Op, named: Arguments, shape: torch.Size) -> dict[str, Axes]:
    """For each tensor argument, the axes of the result along which it may be cut."""
    reduced = {axis % named[op.arguments[0]].dim() for axis in op.reduced_axes(named)}
    found = {}
    for name, x in named.items():
        if not isinstance(x, Tensor):
            continue
        if op.roles[name] is Role.ALONG_DIM and named.get("dim") is not None:
            axes = {named["dim"] % len(shape): own for own, size in enumerate(x.shape) if size != 1}
        elif op.roles[name] is Role.FULL:
            axes = {axis: axis for axis in range(len(shape))}
        else:
            axes = {} if op.roles[name] is Role.WHOLE else broadcast_axes(x, shape)
        found[name] = {axis: own for axis, own in axes.items() if axis not in reduced}
    return found


def call(
    op: Op, args: tuple[Any, ...], inplace: bool, out: Tensor | None, accumulate: bool
) -> Tensor:
    op.check.decompose(*args)  # on the global shapes, so that every rank raises alike
    named = op.named(args)
    shape = op.result_shape(named)
    axes = _axes_of(op, named, shape)
    for name in (name for name in op.updated(named) if name in axes):
        if not all(placement.is_replicate() for placement in named[name].placements):
            raise RuntimeError(
                f"torchops.{op.name}: {name} is updated, so every rank must have all of it, but it "
                f"is {named[name].placements}"
            )
    destination: Any = args[0] if inplace else out
    if destination is None:
        cuts = Cuts([(named[name], axes[name]) for name in axes])
    elif not is_distributed(destination) or destination.shape != shape:
        raise RuntimeError(f"torchops.{op.name}: out must be a DTensor of shape {list(shape)}")
    elif any(placement.is_partial() for placement in destination.placements):
        raise RuntimeError(
            f"torchops.{op.name}: a DTensor of partial sums cannot be written to, and this one is "
            f"{destination.placements}. Let the op return a new tensor"
        )
    elif any(
        p.is_shard(a % len(shape)) for p in destination.placements for a in op.reduced_axes(named)
    ):
        raise RuntimeError(f"torchops.{op.name}: cannot write to shards of an axis that it reduces")
    else:
        cuts = Cuts([(destination, broadcast_axes(destination, shape))])

    needs_grad = torch.is_grad_enabled() and any(named[name].requires_grad for name in axes)
    named.update({name: cuts.local(named[name], axes[name]) for name in axes})
    if inplace and needs_grad:
        # mark_dirty would make a saved output look stale, and does not know which views and leaves
        # may be written. So those calls write to a copy, and leave the rest to copy_.
        is_leaf = destination.is_leaf and destination.requires_grad
        if op.saves_result(named) or is_leaf or is_view(destination):
            copies = tuple(x.clone() if isinstance(x, Tensor) else x for x in named.values())
            return destination.copy_(cuts.whole(op.dispatch(copies, True, None, False), shape))  # type: ignore[no-any-return]

    if out is not None:
        op.dispatch(
            tuple(named.values()), False, cuts.local(out, broadcast_axes(out, shape)), accumulate
        )
        return out
    result = op.dispatch(tuple(named.values()), inplace, None, False)
    if inplace and not needs_grad:
        return destination  # type: ignore[no-any-return]
    if isinstance(result, tuple):
        return (*(cuts.whole(each, shape) for each in result),)
    return cuts.whole(result, shape, destination)  # type: ignore[no-any-return]
