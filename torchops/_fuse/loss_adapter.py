"""The losses that a transformers model reaches through its `loss_function`, which is a registry.

Each casts the logits to float32, flattens them, and calls F.cross_entropy, with other code in
between. So it is called as it is, on a stand-in for the logits that puts the cast off.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx.node import map_aggregate

from torchops._fuse.execute import is_refusal
from torchops._fuse.ops import FUNCTIONS, TENSORS
from torchops._fuse.sites import loss
from torchops._torch_private import DisableTorchFunction

_LOSSES = {
    ("transformers.loss.loss_utils", name) for name in ("ForCausalLMLoss", "ForMaskedLMLoss")
}
# These give the same for the logits as for their float32 copy.
_LOOKS = (Tensor.device.__get__, Tensor.shape.__get__, Tensor.size, Tensor.dim)  # type: ignore[attr-defined]


def is_registry(owner: Any, name: str) -> bool:
    """Whether it is the attribute that gives a model's loss function."""
    if not (isinstance(owner, nn.Module) and name == "loss_function"):
        return False
    getter = getattr(inspect.getattr_static(owner, name, None), "fget", None)
    return getattr(getter, "__module__", "") == "transformers.modeling_utils"


def takes(callee: Any, logits: Any) -> bool:
    """Not if some library has patched F.cross_entropy, with code that may not see a stand-in."""
    home = getattr(callee, "__module__", ""), getattr(callee, "__qualname__", "")
    is_plain = type(logits) in TENSORS and logits.layout is torch.strided and not logits.is_nested
    return (
        home in _LOSSES and id(F.cross_entropy) in FUNCTIONS and is_plain and logits.is_contiguous()
    )


class Logits(Tensor):
    """Stands for `plain.to(wide)`. Any use but the expected ones makes that tensor."""

    plain: Tensor
    wide: torch.dtype
    on_fused: Callable[[], None]
    _made: Tensor | None = None

    @staticmethod
    def of(plain: Tensor, wide: torch.dtype, on_fused: Callable[[], None]) -> "Logits":
        logits = plain.as_subclass(Logits)
        logits.plain, logits.wide, logits.on_fused = plain, wide, on_fused
        return logits

    def _real(self) -> Tensor:
        if self._made is None:
            self._made = self.plain.to(self.wide)
        return self._made

    def _loss(self, given: dict[str, Any]) -> Tensor | None:
        target, plain = given["target"], self.plain
        is_usual = all(given.get(name) is None for name in ("weight", "size_average", "reduce"))
        if not (is_usual and type(target) is Tensor and (plain.dim(), target.dim()) == (2, 1)):
            return None
        # The model may yet write to its logits, which the stock loss does not save.
        is_saved = plain.requires_grad and torch.is_grad_enabled()
        try:
            result = loss.fused(plain.clone() if is_saved else plain, given, self.wide)
        except (IndexError, RuntimeError, TypeError, ValueError) as error:
            if is_refusal(error):
                return None
            raise
        self.on_fused()
        return result

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, x = kwargs or {}, args[0] if args else None
        with DisableTorchFunction():
            if type(x) is Logits and x._made is None:
                if func in _LOOKS:
                    return func(x.plain, *args[1:], **kwargs)
                if func is Tensor.float and not kwargs and x.wide.itemsize <= 4:
                    return Logits.of(x.plain, torch.float32, x.on_fused)
                if func is Tensor.view and all(type(size) is int for size in args[1:]):
                    return Logits.of(x.plain.view(*args[1:], **kwargs), x.wide, x.on_fused)
                if func is F.cross_entropy and x.wide is torch.float32:
                    result = x._loss(FUNCTIONS[id(func)].named(args, ()) | kwargs)
                    if result is not None:
                        return result
            args, kwargs = map_aggregate(
                (args, kwargs), lambda y: y._real() if type(y) is Logits else y
            )
        return func(*args, **kwargs)
