"""Remembers the call that made each tensor of a trace, so that a computed value can be viewed.

A view of an elementwise result is the same computation on views of its operands. So
`(gates + bias).chunk(4, 1)` is traced as the sums of the parts of `gates` and of `bias`.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchops._elementwise.recorder import Recorder
from torchops._elementwise.shapes import mapped, tensors_in


class _Recipe(NamedTuple):
    call: Callable[..., Tensor]
    arguments: tuple[Any, ...]
    grad_mode: bool
    tensors: list[Tensor]  # the result, and then the operands
    state: object  # at the time of the call


def _dtypes(result: Tensor, operands: list[Tensor]) -> list[torch.dtype]:
    """Those that a step computes in. They can change when a view makes an operand 0-d, or not."""
    pairs = itertools.combinations(operands, 2)
    return [result.dtype, *itertools.starmap(torch.result_type, pairs)]


class Recipes:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._by_result: dict[int, _Recipe] = {}
        self.bypassed: list[Tensor] = []  # whose gradients miss what passes through their views

    def _state(self, tensors: list[Tensor]) -> object:
        """It changes with a write, with autocast, or if a custom Function gives another history."""
        device = self._recorder.device.type
        autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        return autocast, [(self._recorder.value(x), x.grad_fn) for x in tensors]

    def add(self, result: Tensor, call: Callable[..., Tensor], *arguments: Any) -> None:
        tensors = [result, *tensors_in(arguments)]
        if all(result is not x for x in tensors[1:]):
            recipe = _Recipe(
                call, arguments, torch.is_grad_enabled(), tensors, self._state(tensors)
            )
            self._by_result[id(result)] = recipe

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
                if not recipe or self._state(recipe.tensors) != recipe.state:
                    return None
                pending += [(tensor, True), *((x, False) for x in recipe.tensors[1:])]
        return [*ordered.values()]

    def repeat(self, steps: list[Tensor], leaves: dict[int, Tensor]) -> Tensor | None:
        """The last of `steps`, as computed from other leaves, which are given by the old ids.

        None if a step would compute in another dtype.
        """
        new = leaves.copy()
        for tensor in steps:
            if id(tensor) in new:
                continue
            call, arguments, grad_mode, (_, *operands), _ = self._by_result[id(tensor)]
            arguments = mapped(arguments, lambda x: new.get(id(x), x))
            with torch.set_grad_enabled(grad_mode):
                new[id(tensor)] = call(*arguments)
            if _dtypes(new[id(tensor)], tensors_in(arguments)) != _dtypes(tensor, operands):
                return None
        if steps[-1].requires_grad:
            self.bypassed += [x for x in steps if id(x) not in leaves]
        return new[id(steps[-1])]
