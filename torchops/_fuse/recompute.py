"""Lets a Linear save the way to make its input, in place of the input."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchops._elementwise.trace import autocast_like_now
from torchops._torch_private import runs_only_forward, version_of

# Forwards that are a matrix product and nothing else, and those that add only LoRA's to it.
_PRODUCTS = {("torch.nn.modules.linear", "Linear"), ("transformers.pytorch_utils", "Conv1D")}
_ADAPTERS = {("peft.tuners.lora.layer", "Linear")}


def is_product(callee: Any, with_adapters: bool) -> bool:
    """Whether a call only multiplies its input. Other code might write to it, or keep it."""
    if not isinstance(callee, nn.Module):
        return callee is F.linear
    kind = type(callee).forward
    home = getattr(kind, "__module__", ""), getattr(kind, "__qualname__", "").partition(".")[0]
    if with_adapters and home in _ADAPTERS:
        inner = [m for m in callee.modules() if not isinstance(m, nn.ParameterDict)]
        plain = (
            type(m).__module__.startswith("torch.nn.") or is_product(m, False) for m in inner[1:]
        )
        return all(map(runs_only_forward, inner)) and all(plain)
    return home in _PRODUCTS and runs_only_forward(callee)


def _checked(x: Any) -> Callable[[], Any]:
    """Autograd does not check the version of what a hook packs, so this does."""
    if not isinstance(x, Tensor):
        return lambda: x
    x, expected = x.detach(), version_of(x)

    def unpack() -> Any:
        if version_of(x) != expected:
            raise RuntimeError(
                "torchops.fuse: one of the variables needed for gradient computation has been "
                f"modified by an inplace operation: a tensor of shape {list(x.shape)} is at "
                f"version {version_of(x)}; expected version {expected} instead"
            )
        return x

    return unpack


class Recipe(torch.autograd.graph.saved_tensors_hooks):
    """Saves `make(inputs)` in place of `output`. The backward of `make` holds the inputs anyway."""

    def __init__(
        self, make: Callable[[list[Any]], Any], inputs: Sequence[Any], output: Tensor
    ) -> None:
        held, autocast = [*map(_checked, inputs)], autocast_like_now(output.device)
        storage, version = weakref.ref(output.untyped_storage()), version_of(output)
        uses: list[object] = []
        self.uses = uses  # the views of `output` that have been saved

        def pack(x: Tensor) -> Callable[[], Tensor]:
            is_plain = type(x) is Tensor and x.layout is torch.strided
            if not (is_plain and x.untyped_storage() is storage() and version_of(x) == version):
                return _checked(x)
            uses.append(view := (x.size(), x.stride(), x.storage_offset()))
            return lambda: autocast()(make)([each() for each in held]).as_strided(*view)

        super().__init__(pack, lambda packed: packed())
