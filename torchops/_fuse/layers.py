"""The stock layers around a norm's site: a shortcut beside it, and a convolution after it."""

from typing import Any

from torch import nn

from torchops._fuse.ops import TENSORS, Product
from torchops._fuse.twins import stock_class
from torchops._ops.norm import CHANNELS_LAST
from torchops._torch_private import children_of, runs_only_forward

_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d
# These run none of the model's code, and write to nothing but their own buffers.
_HARMLESS = {nn.Sequential, nn.Identity, nn.GroupNorm, *_CONVOLUTIONS} | {
    getattr(nn, f"{name}{rank}d")
    for name in ("BatchNorm", "InstanceNorm", "AvgPool", "MaxPool")
    for rank in (1, 2, 3)
}


def is_shortcut(layer: Any, operands: set[int]) -> bool:
    """Whether a queued norm may wait for this layer, as for a ResNet's `downsample`.

    `operands` has the ids of the queued steps' arguments. None may be a buffer of the layer.
    """
    if stock_class(type(layer)) not in _HARMLESS or not runs_only_forward(layer):
        return False
    if not operands.isdisjoint(map(id, layer.buffers(recurse=False))):
        return False
    return all(is_shortcut(child, operands) for child in children_of(layer).values())


def as_convolution(layer: Any) -> Product | None:
    """What kind of product the layer is, if it is a convolution and nothing else."""
    if type(layer) not in _CONVOLUTIONS or layer.padding_mode != "zeros":
        return None
    weight = layer.weight
    if type(weight) not in TENSORS or not runs_only_forward(layer):
        return None
    layout = CHANNELS_LAST.get(weight.dim())
    is_last = (
        layout
        and weight.stride(1) < weight.stride(-1)
        and weight.is_contiguous(memory_format=layout)
    )
    return Product.CHANNELS_LAST_CONVOLUTION if is_last else Product.CONVOLUTION
