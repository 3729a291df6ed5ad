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
_PRODUCTS = {
    ("torch.nn.modules.linear", "Linear.forward"),
    ("transformers.pytorch_utils", "Conv1D.forward"),
}
_ADAPTERS = {("peft.tuners.lora.layer", "Linear.forward")}


def is_product(callee: Any, with_adapters: bool) -> bool:
    """Whether its forward only multiplies its input. Other code might write to it, or keep it."""
    if not isinstance(callee, nn.Module):
        return callee is F.linear
    forward: Any = type(callee).forward
    home = getattr(forward, "__module__", ""), getattr(forward, "__qualname__", "")
    if with_adapters and home in _ADAPTERS:
        inner = [m for m in callee.modules() if not type(m).__module__.startswith("torch.nn.")]
        return all(is_product(m, with_adapters=False) for m in inner[1:])
    return home in _PRODUCTS


def is_unhooked(callee: Any) -> bool:
    layers = callee.modules() if isinstance(callee, nn.Module) else ()
    return all(runs_only_forward(m) or isinstance(m, nn.ParameterDict) for m in layers)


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

    def __init__(self, pattern: str, make: Any, inputs: Sequence[Any], output: Tensor) -> None:
        self.pattern = f"{pattern}, recomputed"
        held, autocast = [*map(_checked, inputs)], autocast_like_now(output.device)
        storage, version = weakref.ref(output.untyped_storage()), version_of(output)
        uses: list[object] = []
        self.uses = uses  # the views of `output` that have been saved

        def pack(x: Tensor) -> Callable[[], Tensor]:
            is_plain = type(x) is Tensor and x.layout is torch.strided
            if not (is_plain and x.untyped_storage() is storage() and version_of(x) == version):
                return _checked(x)
            uses.append(view := (x.size(), x.stride(), x.storage_offset()))
            return lambda: autocast()(make)(*[each() for each in held]).as_strided(*view)

        super().__init__(pack, _unpack)


def _unpack(packed: Callable[[], Tensor]) -> Tensor:
    """Compiled autograd traces such a hook, and cannot follow a site, so it is made to call one."""
    return (torch.compiler.disable(packed) if torch.compiler.is_dynamo_compiling() else packed)()
