"""The ops as modules."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchops import _functional
from torchops._elementwise.named import resolve
from torchops._elementwise.op import ElementwiseOp, elementwise

__all__ = ["AddBias", "BiasAct", "Elementwise", "ReLU"]


class ReLU(torch.nn.ReLU):
    """max(input, 0). A `torch.nn.ReLU` that holds one bit per element for its backward."""

    def forward(self, input: Tensor) -> Tensor:
        return _functional.relu(input, self.inplace)


class _Biased(torch.nn.Module):
    """Owns `bias`, one value for each of the `channels` along axis `dim`, initially zero."""

    def __init__(
        self,
        channels: int,
        dim: int,
        *,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        name = f"torchops.nn.{type(self).__name__}"
        for label, value in (("channels", channels), ("dim", dim)):
            if not hasattr(value, "__index__"):
                raise TypeError(f"{name}: {label} must be an integer, but is {value!r}")
        if channels < 0:
            raise ValueError(f"{name}: channels must not be negative, but is {channels}")
        self.channels = int(channels)
        self.dim = int(dim)
        self.bias = torch.nn.Parameter(torch.empty(self.channels, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        torch.nn.init.zeros_(self.bias)

    def extra_repr(self) -> str:
        return f"{self.channels}, dim={self.dim}"


class AddBias(_Biased):
    """x + bias, where `bias` has one value for each of the `channels` along axis `dim`."""

    def forward(self, x: Tensor) -> Tensor:
        return _functional.add_bias(x, self.bias, self.dim)


class BiasAct(_Biased):
    """act(x + bias + residual), where `bias` has one value for each of the `channels` along `dim`.

    Put it after a convolution or a Linear that has `bias=False`. `act` and `params` are those of
    `torchops.bias_act`.
    """

    def __init__(
        self,
        channels: int,
        dim: int,
        act: str = "relu",
        params: _functional.Params = (),
        *,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(channels, dim, device=device, dtype=dtype)
        self.act = act
        self.params = _functional.as_numbers("torchops.nn.BiasAct", params)
        # A wrong name is refused here, not at the first forward.
        _functional.bias_act(torch.empty(0, device="cpu"), None, self.act, self.params)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return _functional.bias_act(
            x, self.bias, self.act, self.params, self.dim, residual=residual
        )

    def extra_repr(self) -> str:
        params = f", params={self.params}" if self.params else ""
        return f"{super().extra_repr()}, act={self.act!r}{params}"


class Elementwise(torch.nn.Module):
    """A user-defined op whose named arguments are the module's parameters.

    `Elementwise(snake, alpha=torch.ones(64, 1))(x)` is `snake(x, alpha=self.alpha)`. A Parameter is
    taken as it is, and another tensor is the initial value of a new one. A number is an attribute.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        /,
        *,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        **parameters: Any,
    ) -> None:
        super().__init__()
        fn = resolve(fn)
        self._op = fn if isinstance(fn, ElementwiseOp) else elementwise(fn)
        self._names = tuple(parameters)
        self._initial: dict[str, Tensor] = {}
        if parameters:
            try:
                inspect.signature(fn).bind_partial(**parameters)
            except TypeError as error:
                raise TypeError(f"torchops.nn.Elementwise: {self._op!r} {error}") from None
        for name, value in parameters.items():
            if hasattr(self, name):
                raise ValueError(
                    f"torchops.nn.Elementwise: a module has its own attribute {name!r}"
                )
            if isinstance(value, Tensor):
                self._initial[name] = value.detach().to(
                    "meta" if value.is_meta else "cpu", copy=True
                )
                moved = value.to(device=device, dtype=dtype)
                if not isinstance(value, torch.nn.Parameter):
                    value = torch.nn.Parameter(moved.detach().clone())
                elif moved is not value:
                    value = torch.nn.Parameter(moved.detach(), value.requires_grad)
            setattr(self, name, value)

    def reset_parameters(self) -> None:
        """Back to the values that the constructor was given."""
        for name, value in self._initial.items():
            if value.is_meta and not getattr(self, name).is_meta:
                raise RuntimeError(
                    f"torchops.nn.Elementwise: {name!r} was given as a meta tensor, which has no "
                    "values to go back to. Give one on the CPU, with device='meta'"
                )
        with torch.no_grad():
            for name, value in self._initial.items():
                getattr(self, name).copy_(value)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._op(*args, **kwargs, **{name: getattr(self, name) for name in self._names})

    def extra_repr(self) -> str:
        values = {name: getattr(self, name) for name in self._names}
        shown = (
            f"{k}={list(v.shape) if isinstance(v, Tensor) else repr(v)}" for k, v in values.items()
        )
        return ", ".join([getattr(self._op, "__name__", "formula"), *shown])
