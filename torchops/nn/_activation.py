"""The modules that have no counterpart in torch.nn."""

from typing import Any

import torch
from torch import Tensor

from torchops._ops import activation
from torchops._ops.catalogue import PARAMETERS, Params, as_tuple, with_defaults
from torchops.nn._owner import Device, Owner


def _check_channels(module: torch.nn.Module, channels: Any, dim: Any) -> tuple[int, int]:
    name = f"torchops.nn.{type(module).__name__}"
    for label, value in (("channels", channels), ("dim", dim)):
        if not hasattr(value, "__index__"):
            raise TypeError(f"{name}: {label} must be an integer, but is {value!r}")
    if channels < 0:
        raise ValueError(f"{name}: channels must not be negative, but is {channels}")
    return int(channels), int(dim)


class _Applying(Owner):
    """Has `act`, and each of that function's parameters under its name in the catalogue."""

    act: str

    def _take(self, act: str, params: Params) -> dict[str, float | Tensor]:
        """Checks both here, not at the first forward. Returns every parameter by its name."""
        given = as_tuple(f"torchops.nn.{type(self).__name__}", params)
        empty = torch.empty(0, device="cpu")
        activation.activation(empty, act, [empty if isinstance(p, Tensor) else p for p in given])
        self.act = act
        return dict(zip((p.name for p in PARAMETERS[act]), with_defaults(act, given), strict=True))

    @property
    def params(self) -> tuple[float | Tensor, ...]:
        return tuple([getattr(self, p.name) for p in PARAMETERS[self.act]])

    def extra_repr(self) -> str:
        return ", ".join([f"act={self.act!r}", *(self._show(p.name) for p in PARAMETERS[self.act])])


class Activation(_Applying):
    """act(x), for any function of `torchops.functions()`.

    With `channels` and `dim`, each parameter is one value per channel along that axis, and starts
    from the number or the vector in `params`. Tensors are stored under the names of the function's
    parameters: as Parameters if `learnable`, else as buffers.
    """

    def __init__(
        self,
        act: str,
        params: Params = (),
        channels: int | None = None,
        dim: int | None = None,
        learnable: bool = False,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if channels is not None:
            channels, dim = _check_channels(self, channels, dim)
        self.channels, self.dim = channels, dim
        for name, value in self._take(act, params).items():
            if isinstance(value, Tensor):
                self._own(
                    name,
                    self._per_channel(name, value),
                    learnable=learnable,
                    device=device,
                    dtype=dtype,
                )
            elif learnable or channels is not None:
                shape = () if channels is None else (channels,)
                filled = torch.full(shape, value, device=device, dtype=dtype)
                self._own(name, filled, learnable=learnable, device=None, dtype=None)
                self._initial[name] = torch.tensor(value, dtype=torch.float64, device="cpu")
            else:
                setattr(self, name, value)

    def _per_channel(self, name: str, value: Tensor) -> Tensor:
        if self.channels is None or value.shape == (self.channels,):
            return value
        if value.numel() not in (1, self.channels) or value.squeeze().dim() > 1:
            raise RuntimeError(
                f"torchops.nn.Activation: {name} has {value.numel()} elements, in shape "
                f"{list(value.shape)}, but must be a vector of 1 or of {self.channels} channels"
            )
        if isinstance(value, torch.nn.Parameter):
            return value
        return value.reshape(-1).expand(self.channels)

    def forward(self, x: Tensor) -> Tensor:
        return activation.activation(x, self.act, self.params, self.dim)

    def extra_repr(self) -> str:
        return super().extra_repr() + ("" if self.dim is None else f", dim={self.dim}")


class Gated(_Applying):
    """act(gate) * up. Without `up`, the gate is the first half of the last axis.

    A Parameter among `params` is the module's, and another tensor becomes a buffer.
    """

    def __init__(
        self,
        act: str = "silu",
        params: Params = (),
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        for name, value in self._take(act, params).items():
            self._own(name, value, learnable=False, device=device, dtype=dtype)

    def forward(self, gate: Tensor, up: Tensor | None = None) -> Tensor:
        return activation.gated(gate, up, self.act, self.params)


class _Biased(Owner):
    """Owns `bias`, one value for each of the `channels` along axis `dim`, initially zero."""

    def __init__(
        self, channels: int, dim: int, *, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        self.channels, self.dim = _check_channels(self, channels, dim)
        self.bias = torch.nn.Parameter(torch.zeros(self.channels, device=device, dtype=dtype))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        torch.nn.init.zeros_(self.bias)


class AddBias(_Biased):
    """x + bias, where `bias` has one value for each of the `channels` along axis `dim`."""

    def forward(self, x: Tensor) -> Tensor:
        return activation.add_bias(x, self.bias, self.dim)

    def extra_repr(self) -> str:
        return f"{self.channels}, dim={self.dim}"


class BiasAct(_Biased, _Applying):
    """act(x + bias + residual), where `bias` has one value for each of the `channels` along `dim`.

    Put it after a convolution or a Linear that has `bias=False`. `act` and `params` are those of
    `torchops.bias_act`. A Parameter among `params` is the module's, and another tensor becomes a
    buffer.
    """

    def __init__(
        self,
        channels: int,
        dim: int,
        act: str = "relu",
        params: Params = (),
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(channels, dim, device=device, dtype=dtype)
        for name, value in self._take(act, params).items():
            self._own(name, value, learnable=False, device=device, dtype=dtype)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return activation.bias_act(x, self.bias, self.act, self.params, self.dim, residual=residual)

    def extra_repr(self) -> str:
        return f"{self.channels}, dim={self.dim}, {super().extra_repr()}"
