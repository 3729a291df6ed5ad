"""Runs a formula's kernels on each rank's shards of DTensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchops._elementwise.shapes import Description, View
from torchops._elementwise.traced import Trace
from torchops._interop import dtensor
from torchops._native import ops
from torchops._torch_private import is_transformed, local_shard


def can_fuse(tensors: Sequence[Tensor]) -> bool:
    """Whether the kernels take these tensors, or the shards of those that are DTensors."""
    if any(map(dtensor.is_distributed, tensors)):
        if is_transformed():
            return False
        tensors = [
            (local_shard(x) if dtensor.is_distributed(x) else x).new_empty(0) for x in tensors
        ]
    return not tensors or bool(ops._can_fuse.default(tensors))


def _cuttable_axes(
    trace: Trace, tensors: list[Tensor], views: list[View], shape: torch.Size
) -> list[dtensor.Axes]:
    """For each argument, the axes of the result along which its shards can stand in for it.

    Those are the axes that every input either runs along from end to end, or is broadcast along.
    """
    found: list[dtensor.Axes] = [{} for _ in tensors]
    for axis in range(len(shape)):
        along: dict[int, set[int]] = {}  # by argument
        fits = shape[axis] > 1
        for x, view in zip(trace.inputs, views, strict=True):
            own = axis - len(shape) + len(view.axes)
            size, source, _ = view.axes[own] if own >= 0 else (1, -1, 0)
            fits &= size == 1 or (source >= 0 and size == tensors[x.argument].size(source))
            along.setdefault(x.argument, set()).add(source if size == shape[axis] else -1)
        if fits and all(len(sources) == 1 for sources in along.values()):
            for argument, (source,) in along.items():
                found[argument] |= {axis: source} if source >= 0 else {}
    return found


def results(
    trace: Trace, handle: Tensor, tensors: list[Tensor], numbers: object, given: Description | None
) -> list[Tensor]:
    """A call that writes to no argument. Empty unless each result is full-size, and each rank can
    sum its own gradients."""
    if not dtensor.can_take(tensors) or not can_fuse(tensors):
        return []
    described = given.views if given else [None] * len(trace.inputs)
    views = [
        view or View([(size, axis, 1) for axis, size in enumerate(tensors[x.argument].shape)], [])
        for x, view in zip(trace.inputs, described, strict=True)
    ]
    shapes = [tuple(size for size, _, _ in view.axes) for view in views]
    shape = torch.broadcast_shapes(*shapes)
    for output in trace.outputs:
        own = [s for i, s in enumerate(shapes) if output.shaped_by >> i & 1]
        if torch.broadcast_shapes(*own) != shape:
            return []
    if trace.has_custom_backward and len(set(shapes)) > 1:
        return []

    operands = [*zip(tensors, _cuttable_axes(trace, tensors, views, shape), strict=True)]
    cuts = dtensor.Cuts(operands)
    shards = [cuts.local(*each) for each in operands]

    def on_shard(view: View, argument: int) -> View:
        whole, shard = tensors[argument].shape, shards[argument].shape
        cut = {axis: size for axis, size in enumerate(shard) if size != whole[axis]}
        return View(
            [(cut.get(along, size), along, step) for size, along, step in view.axes], view.starts
        )

    local = [v and on_shard(v, x.argument) for x, v in zip(trace.inputs, described, strict=True)]
    found = ops._elementwise.default(handle, shards, numbers, Description(local))
    return [cuts.whole(result, shape) for result in found]


def shards_to_write(name: str, trace: Trace, tensors: Sequence[Any]) -> list[Tensor] | None:
    """The plain tensors for a call that only writes to its arguments.

    Those that are written must lie alike on the mesh, and the others are cut to match. None if the
    call is for the plain function.
    """
    spread = [dtensor.is_distributed(x) for x in tensors]
    for x, given, is_spread in zip(trace.arguments, tensors, spread, strict=True):
        if not is_spread and given.dim():
            raise RuntimeError(
                f"{name}: `{x.name}` is a plain tensor beside a DTensor. Distribute it, or make it "
                "0-d"
            )
    written = trace.written_arguments
    lead = next((tensors[i] for i in written if spread[i]), None)
    if lead is None or (trace.shaping and trace.shaping.has_views) or trace.results.outputs:
        return None
    mesh, placements, shape = lead.device_mesh, lead.placements, lead.shape
    if any(placement.is_partial() for placement in placements) or mesh.get_coordinate() is None:
        return None

    shards = []
    for i, x in enumerate(tensors):
        if not spread[i]:
            shards.append(x)
        elif x.placements == placements and x.shape == shape and x.device_mesh == mesh:
            shards.append(local_shard(x))
        elif i in written or x.dim() > lead.dim() or not dtensor.can_take([lead, x]):
            return None
        else:
            if torch.broadcast_shapes(x.shape, shape) != shape:
                return None
            cuts = dtensor.Cuts([(lead, dtensor.broadcast_axes(lead, shape))])
            shards.append(cuts.local(x, dtensor.broadcast_axes(x, shape)))
    return shards
