"""Remembers the call that made each tensor of a trace, so that a computed value can be viewed.

A view of an elementwise result is the same computation on views of its operands. So
`(gates + bias).chunk(4, 1)` is traced as the sums of the parts of `gates` and of `bias`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchops._elementwise.shapes import mapped, tensors_in
from torchops._torch_private import version_of


def _state(tensor: Tensor) -> tuple[object, ...]:
    """It changes with a write, or when a custom Function gives the tensor another history."""
    return version_of(tensor), tensor.grad_fn


class _Recipe(NamedTuple):
    call: Callable[..., Tensor]
    arguments: tuple[Any, ...]
    grad_mode: bool
    states: list[tuple[Tensor, tuple[object, ...]]]  # of the result and the operands, at the time


class Recipes:
    def __init__(self) -> None:
        self._by_result: dict[int, _Recipe] = {}
        self.repeated: list[Tensor] = []  # whose gradients miss what passes through their views

    def add(self, result: Tensor, call: Callable[..., Tensor], *arguments: Any) -> None:
        operands = tensors_in(arguments)
        if all(result is not x for x in operands):
            states = [(x, _state(x)) for x in (result, *operands)]
            self._by_result[id(result)] = _Recipe(call, arguments, torch.is_grad_enabled(), states)

    def steps(self, root: Tensor, is_leaf: Callable[[Tensor], bool]) -> list[Tensor] | None:
        """The tensors from the leaves to `root`, each after its operands. None if one of them
        cannot be made again."""
        ordered: dict[int, Tensor] = {}
        pending = [(root, False)]
        while pending:
            tensor, is_ready = pending.pop()
            if is_ready or is_leaf(tensor):
                ordered.setdefault(id(tensor), tensor)
            elif id(tensor) not in ordered:
                recipe = self._by_result.get(id(tensor))
                if not recipe or any(_state(x) != state for x, state in recipe.states):
                    return None
                pending += [(tensor, True), *((x, False) for x, _ in recipe.states[1:])]
        return [*ordered.values()]

    def repeat(self, steps: list[Tensor], leaves: dict[int, Tensor]) -> Tensor:
        """The last of `steps`, as computed from other leaves, which are given by the old ids."""
        new = leaves.copy()
        for tensor in steps:
            if id(tensor) not in new:
                call, arguments, grad_mode, _ = self._by_result[id(tensor)]
                with torch.set_grad_enabled(grad_mode):
                    new[id(tensor)] = call(*mapped(arguments, lambda x: new.get(id(x), x)))
                self.repeated.append(tensor)
        return new[id(steps[-1])]
