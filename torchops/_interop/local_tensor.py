"""Steps between a distributed tensor and the plain one inside it, differentiable to any order.

DTensor's own `to_local` and `from_local` are not, and give the two tensors separate version
counters, so that a backward would not notice a write to what it saved.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from torchops._native import define, ops
from torchops._torch_private import is_pending, is_transformed, is_zero_tensor, local_shard

# (a, b) gives an alias of b that has the version counter of a.
_counting_with = ops._unwrapped.default.decompose


class _Await(Function):
    @staticmethod
    def forward(ctx: Any, pending: Any) -> Any:
        return _counting_with(pending, pending.trigger_wait())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


@define("_awaited(Tensor(a) x) -> Tensor(a)")
def awaited(value: Any) -> Any:
    """The plain tensor, if `value` is the pending result of a collective. Otherwise `value`."""
    return _Await.apply(value) if is_pending(value) and not is_transformed() else value


class Spread(NamedTuple):
    """How a tensor of this global shape lies on a mesh, and how its gradient does."""

    mesh: Any
    shape: torch.Size
    order: list[int]  # of the axes in memory, outermost first, and the same on every rank
    placements: tuple[Any, ...]
    of_gradient: tuple[Any, ...]

    def adjoint(self) -> "Spread":
        return self._replace(placements=self.of_gradient, of_gradient=self.placements)


class ToLocal(Function):
    @staticmethod
    def forward(ctx: Any, whole: Any, spread: Spread) -> Any:
        ctx.spread = spread
        ctx.set_materialize_grads(False)
        moved = whole
        if whole.placements != spread.placements:
            # In inference mode, a DTensor that was made outside it cannot be detached or moved.
            with torch.inference_mode(whole.is_inference()):
                moved = whole.detach().redistribute(spread.mesh, spread.placements)
        local = local_shard(moved)
        return _counting_with(whole, local.trigger_wait() if is_pending(local) else local)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Any, None]:
        return grad if grad is None else FromLocal.apply(grad, ctx.spread.adjoint(), None), None


class FromLocal(Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, spread: Spread, written: Tensor | None) -> Any:
        """`written` is the DTensor that contains `local` already, after an op in place."""
        ctx.spread = spread
        ctx.set_materialize_grads(False)
        if written is not None:
            ctx.mark_dirty(written)
            return written
        from torch.distributed.tensor import DTensor

        # A DTensor decides by its global strides whether its shard can be viewed, so the shard
        # must agree with them. It must also have memory, which autograd's lazy zeros do not.
        if is_zero_tensor(local) or not local.permute(spread.order).is_contiguous():
            like = {"dtype": local.dtype, "device": local.device}
            local = torch.empty_permuted(local.shape, spread.order, **like).copy_(local)  # type: ignore[arg-type]
        stride = torch.empty_permuted(spread.shape, spread.order, device="meta").stride()
        whole = DTensor.from_local(
            local.detach(), spread.mesh, spread.placements, shape=spread.shape, stride=stride
        )
        return _counting_with(local, whole)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Any, None, None]:
        return grad if grad is None else ToLocal.apply(grad, ctx.spread.adjoint()), None, None
