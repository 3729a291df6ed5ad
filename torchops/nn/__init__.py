"""The ops as modules."""

import torch
from torch import Tensor

from torchops import _functional

__all__ = ["AddBias", "BiasAct", "ReLU"]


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
