"""Writes small functions that check that values are like the ones seen before.

A training step usually makes the same choices as the last one, and checking that is quicker than
making them again. A guard is straight-line code, with only the tests that its own case needs. Its
text has only names that are made here, and never the user's.
"""

import functools
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor

from torchops._python import inner_codes
from torchops._torch_private import test_for_tensors_like

_SINGLETONS = (type(None), bool, torch.dtype)


class Guard:
    """The conditions of one function, and the values that they name."""

    def __init__(self) -> None:
        self.conditions: list[str] = []
        self._values: dict[str, Any] = {}

    def name(self, value: Any) -> str:
        self._values[name := f"g{len(self._values)}"] = value
        return name

    def require(self, *conditions: str) -> None:
        self.conditions += conditions

    def require_type(self, x: str, kind: type) -> None:
        self.require(f"type({x}) is {self.name(kind)}")

    def require_constant(self, x: str, value: Any) -> None:
        """1, 1.0 and True are three different constants."""
        if type(value) not in _SINGLETONS:
            self.require_type(x, type(value))
        self.require(f"{x} {'is' if type(value) in _SINGLETONS else '=='} {self.name(value)}")

    def require_tensors_like(self, tensors: dict[str, Tensor]) -> None:
        """That the values of these names are distinct, and differ from these only in their data."""
        strided = self.name(torch.strided)
        for x, tensor in tensors.items():
            self.require_type(x, type(tensor))
            self.require(f"{x}.layout is {strided}", f"not {x}.is_nested")
        self.require(f"{self.name(test_for_tensors_like(*tensors.values()))}({', '.join(tensors)})")

    @property
    def holds(self) -> str:
        """All of the conditions, as one expression."""
        return " and ".join(self.conditions)

    def function(self, parameters: str, *body: str) -> Any:
        """The values are its last arguments' defaults, so that like guards share all their code."""
        head = f"def guard({', '.join((parameters, *self._values))}):"
        code = _code("\n    ".join((head, *body)))
        return FunctionType(code, globals(), None, (*self._values.values(),))


def unpacking(count: int, values: str) -> str:
    """A statement that names the items of `values` x0, x1 and so on."""
    return f"[{', '.join(f'x{i}' for i in range(count))}] = {values}"


@functools.lru_cache(1024)
def _code(text: str) -> CodeType:
    return inner_codes(compile(text, "<torchops.fuse>", "exec"))[0]
