"""Tensors that lie in memory in awkward ways, and shapes at the edges of each loop."""

import pytest
import torch

# name: shape, dim, and how x lies in memory
AWKWARD = {
    "one element": ((1,), 0, {}),
    "flat with a tail": ((1, 70_003), 0, {}),
    "wide rows": ((37, 8200), 1, {}),
    "odd width": ((131, 1027), 1, {}),
    "odd width, folded": ((259, 520), 1, {}),
    "tall": ((65_537, 2), 1, {}),
    "wide and short": ((2, 65_537), 1, {}),
    "three channels": ((9, 33, 35, 3), 3, {}),
    "many splits": ((2100, 72), 1, {}),
    "small planes": ((21, 24, 7, 7), 1, {}),
    "even planes": ((3, 5, 56, 56), 1, {}),
    "odd planes": ((3, 5, 55, 55), 1, {}),
    "half-packet planes": ((2, 3, 1028), 1, {}),
    "long planes": ((2, 3, 20_011), 1, {}),
    "channels last": ((3, 40, 9, 11), 1, {"permutation": [0, 2, 3, 1]}),
    "HWCN": ((6, 10, 5, 7), 1, {"permutation": [2, 3, 1, 0]}),
    "NDHWC": ((2, 6, 3, 5, 7), 1, {"permutation": [0, 2, 3, 4, 1]}),
    "offset rows": ((70, 512), 1, {"offset": 1}),
    "offset planes": ((2, 3, 2048), 1, {"offset": 3}),
    "chunk": ((70, 640), 1, {"pads": [0, 640]}),
    "odd chunk": ((70, 643), 1, {"pads": [0, 643], "offset": 643}),
    "narrow chunk": ((700, 6), 1, {"pads": [0, 6]}),
    "cropped planes": ((2, 3, 9, 601), 1, {"pads": [0, 0, 2, 7]}),
    "every other": ((33, 5, 130), 1, {"steps": [1, 1, 2]}),
    "every other, rows": ((330, 130), 1, {"steps": [1, 2]}),
    "rank 12": ((2,) * 12, 5, {"pads": [1] * 12}),
}
each_awkward = pytest.mark.parametrize("name", AWKWARD)


def operands(name, device, dtype):
    shape, dim, layout = AWKWARD[name]
    x = strided_like(torch.randn(shape).to(dtype), device, **layout)
    return x, torch.randn(shape[dim], device=device), dim


def strided_like(values, device, permutation=None, steps=None, pads=None, offset=0):
    """`values` as a view with these axes in memory, slowest first, among NaNs or ones."""
    rank = values.dim()
    strides, span = [0] * rank, 1
    for axis in reversed(permutation or range(rank)):
        strides[axis] = span * (steps[axis] if steps else 1)
        span = strides[axis] * max(values.size(axis), 1) + (pads[axis] if pads else 0)
    filler = torch.nan if values.is_floating_point() else 1
    storage = torch.full((offset + span,), filler, dtype=values.dtype, device=device)
    return storage.as_strided(values.shape, strides, offset).copy_(values)
