"""A user's formula as a module."""

from collections.abc import Callable
from typing import Any

import torch

from torchops._elementwise.named import resolve
from torchops._elementwise.op import ElementwiseOp, elementwise
from torchops._python import signature_of
from torchops.nn._owner import Device, Owner


class Elementwise(Owner):
    """A user-defined op whose named arguments are the module's parameters.

    `Elementwise(snake, alpha=torch.ones(64, 1))(x)` is `snake(x, alpha=self.alpha)`. A Parameter is
    taken as it is, and another tensor is the initial value of a new one. A number is an attribute.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        /,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **parameters: Any,
    ) -> None:
        super().__init__()
        fn = resolve(fn)
        self._op = fn if isinstance(fn, ElementwiseOp) else elementwise(fn)
        self._names = tuple(parameters)
        if parameters:
            try:
                signature_of(fn).bind_partial(**parameters)
            except TypeError as error:
                raise TypeError(f"torchops.nn.Elementwise: {self._op!r} {error}") from None
        for name, value in parameters.items():
            if hasattr(self, name):
                raise ValueError(
                    f"torchops.nn.Elementwise: a module has its own attribute {name!r}"
                )
            self._own(name, value, learnable=True, device=device, dtype=dtype)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._op(*args, **kwargs, **{name: getattr(self, name) for name in self._names})

    def extra_repr(self) -> str:
        return ", ".join([getattr(self._op, "__name__", "formula"), *map(self._show, self._names)])
