from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from torchops._interop import dtensor

Device = torch.device | str | int | None


class Owner(torch.nn.Module):
    """A module whose tensors start from values that its constructor was given."""

    def __init__(self) -> None:
        super().__init__()
        self._initial: dict[str, Tensor] = {}

    def _own(
        self, name: str, value: Any, *, learnable: bool, device: Device, dtype: torch.dtype | None
    ) -> None:
        """A Parameter is taken as it is. Another tensor is copied into a Parameter or a buffer."""
        if not isinstance(value, Tensor):
            setattr(self, name, value)
            return
        self._initial[name] = value.detach().to("meta" if value.is_meta else "cpu", copy=True)
        moved = value.to(device=device, dtype=dtype)
        if isinstance(value, Parameter):
            kept = value if moved is value else Parameter(moved.detach(), value.requires_grad)
            self.register_parameter(name, kept)
        elif learnable:
            self.register_parameter(name, Parameter(moved.detach().clone()))
        else:
            self.register_buffer(name, moved.detach().clone())

    def reset_parameters(self) -> None:
        """Back to the initial values."""
        for name, value in self._initial.items():
            if value.is_meta and not getattr(self, name).is_meta:
                raise RuntimeError(
                    f"torchops.nn.{type(self).__name__}: {name!r} was given as a meta tensor, "
                    "which has no values to go back to. Give one on the CPU, with device='meta'"
                )
        with torch.no_grad():
            for name, value in self._initial.items():
                tensor = getattr(self, name)
                tensor.copy_(dtensor.spread_like(tensor, value))

    def _show(self, name: str) -> str:
        value = getattr(self, name)
        return f"{name}={list(value.shape) if isinstance(value, Tensor) else repr(value)}"
