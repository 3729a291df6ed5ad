"""Lets a Linear hold the way to make its input, in place of the input."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from torchops._fuse.kernels import is_dense
from torchops._torch_private import can_add_saved_tensors_hooks, version_of


class _Held:
    """Autograd does not check the version of what a hook packs, so this does."""

    def __init__(self, x: Tensor) -> None:
        self._x, self._expected = x.detach(), version_of(x)

    def __call__(self) -> Tensor:
        if version_of(self._x) != self._expected:
            raise RuntimeError(
                "torchops.fuse: one of the variables needed for gradient computation has been "
                f"modified by an inplace operation: a tensor of shape {list(self._x.shape)} is at "
                f"version {version_of(self._x)}; expected version {self._expected} instead"
            )
        return self._x


class Recipe:
    """How `output` was made. The backward of `make` holds the inputs anyway."""

    def __init__(self, make: Callable[..., Tensor], output: Tensor, inputs: list[Tensor]) -> None:
        self._make, self._inputs = make, [_Held(x) for x in inputs]
        self._storage = weakref.ref(output.untyped_storage())
        self._state = (version_of(output), output.dtype)

    def gives(self, x: Tensor) -> bool:
        """Whether `x` is the output, or a view of it, and still as it was made."""
        return (
            is_dense(x)
            and x.untyped_storage() is self._storage()
            and (version_of(x), x.dtype) == self._state
        )

    def pack(self, x: Tensor) -> Callable[[], Tensor]:
        if not self.gives(x):
            return _Held(x)
        view = (x.size(), x.stride(), x.storage_offset())
        return lambda: self._make(*[held() for held in self._inputs]).as_strided(*view)


def remember(make: Callable[..., Tensor], output: Tensor, *inputs: Tensor) -> Recipe | None:
    # Only the innermost hooks apply, and ours would hide those of checkpointing or offloading.
    if (
        all(is_dense(x) and x.dtype == output.dtype and x.requires_grad for x in (output, *inputs))
        and can_add_saved_tensors_hooks()
        and torch.is_grad_enabled()
    ):
        return Recipe(make, output, list(inputs))
    return None


def consume(recipe: Recipe | None, linear: nn.Module, x: Tensor) -> Any:
    if recipe is None or not recipe.gives(x):
        return linear(x)
    with saved_tensors_hooks(recipe.pack, lambda packed: packed()):
        return linear(x)
