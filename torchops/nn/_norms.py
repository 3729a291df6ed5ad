"""torch.nn's norms as drop-ins, and NormAct, which joins one to an activation."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torchops._interop import route, tracers
from torchops._interop.route import Route, is_ordinary
from torchops._interop.stock_class import DropIn
from torchops._ops import activation, norm, row_norm
from torchops._ops.catalogue import PARAMETERS, with_defaults
from torchops._ops.instance_norm import instance_norm
from torchops._ops.norm import Numbers, as_numbers, stock_layout
from torchops._torch_private import check_input_rank, is_unbatched, runs_only_forward

_BATCH = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_INSTANCE = (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)


def _in_stock_layout(x: Tensor) -> Tensor:
    """x, or a copy if the stock module's result would have another order of axes than x has."""
    return x.contiguous(memory_format=stock_layout(x))


def _batch_norm(module: Any, x: Tensor, **joined: Any) -> Tensor:
    """What a stock batch norm's forward does, with the fused op."""
    check_input_rank(module, x)
    training, momentum = module.training, module.momentum
    mean, var = module.running_mean, module.running_var
    batches = module.num_batches_tracked if training and module.track_running_stats else None
    if training and not module.track_running_stats:
        mean = var = None
    # The batch is counted first, since checkpointing may end its second run within the op.
    if batches is not None:
        batches.add_(1)
    if momentum is None:  # a plain average of all batches so far
        momentum = 0.0 if batches is None else 1 / float(batches)
    training = training or (mean is None and var is None)
    try:
        return norm.batch_norm(
            x, mean, var, module.weight, module.bias, training, momentum, module.eps, **joined
        )
    except (RuntimeError, TypeError, ValueError):
        if batches is not None:
            batches.sub_(1)
        raise


def _group_norm(module: Any, x: Tensor, **joined: Any) -> Tensor:
    return norm.group_norm(x, module.num_groups, module.weight, module.bias, module.eps, **joined)


def _instance_norm(module: Any, x: Tensor, residual: Tensor | None = None, **joined: Any) -> Tensor:
    check_input_rank(module, x)
    if is_unbatched(module, x):
        return _instance_norm(
            module, x[None], None if residual is None else residual[None], **joined
        )[0]
    tensors = module.running_mean, module.running_var, module.weight, module.bias
    uses_input = module.training or not module.track_running_stats
    return instance_norm(
        x, *tensors, uses_input, module.momentum or 0.0, module.eps, residual=residual, **joined
    )


def _batch_norm_drop_in(module: Any, x: Tensor) -> Tensor:
    """A tracer is shown the stock forward, and torch.fx keeps the module whole."""
    if is_ordinary((x,)):
        if x.is_mkldnn:  # whose layout only oneDNN knows
            return nn.BatchNorm2d.forward(module, x)
        return _batch_norm(module, _in_stock_layout(x))
    way = route.choose((x,))
    if way is Route.PROXY and (node := tracers.call_of_drop_in(x)) is not None:
        return node
    return nn.BatchNorm2d.forward(module, x) if way is Route.TRACER else _batch_norm(module, x)


class BatchNorm1d(nn.BatchNorm1d, metaclass=DropIn):
    def forward(self, input: Tensor) -> Tensor:
        return _batch_norm_drop_in(self, input)


class BatchNorm2d(nn.BatchNorm2d, metaclass=DropIn):
    def forward(self, input: Tensor) -> Tensor:
        return _batch_norm_drop_in(self, input)


class BatchNorm3d(nn.BatchNorm3d, metaclass=DropIn):
    def forward(self, input: Tensor) -> Tensor:
        return _batch_norm_drop_in(self, input)


class GroupNorm(nn.GroupNorm, metaclass=DropIn):
    def forward(self, input: Tensor) -> Tensor:
        return _group_norm(self, _in_stock_layout(input) if is_ordinary((input,)) else input)


class LayerNorm(nn.LayerNorm, metaclass=DropIn):
    def forward(self, input: Tensor) -> Tensor:
        if type(input) is Tensor and input.is_nested:  # strided, as nn.TransformerEncoder makes it
            return super().forward(input)
        return row_norm.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(nn.RMSNorm, metaclass=DropIn):
    def forward(self, x: Tensor) -> Tensor:
        if type(x) is Tensor and x.is_complex():
            return super().forward(x)
        return row_norm.rms_norm(x, self.normalized_shape, self.weight, self.eps)


_FUSED: dict[type, Callable[..., Tensor]] = {
    **dict.fromkeys(_BATCH, _batch_norm),
    **dict.fromkeys(_INSTANCE, _instance_norm),
    nn.GroupNorm: _group_norm,
}


class NormAct(nn.Module):
    """act(norm(x) + residual), in the passes of the norm alone.

    `norm` is a batch, group or instance norm of torch.nn, and stays a child of this module. If it
    is of another class or has a hook, it is called, and `bias_act` does the rest. `act` and
    `params` are those of `torchops.batch_norm`.
    """

    def __init__(self, norm: nn.Module, act: str, params: Numbers = ()) -> None:
        super().__init__()
        if not isinstance(norm, nn.Module):
            raise TypeError(f"torchops.nn.NormAct: norm must be a module, but is {norm!r}")
        if not isinstance(act, str):
            raise TypeError(
                f"torchops.nn.NormAct: act must be a name such as 'relu', but is {act!r}"
            )
        given = as_numbers("torchops.nn.NormAct", params) or []
        activation.activation(torch.empty(0, device="cpu"), act, (*given,))  # checks both
        self.norm, self.act = norm, act
        self.params = (*with_defaults(act, given),)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        child = self.norm
        # A tracer is shown the child's call, which graph passes such as quantisation look for.
        is_traced = route.is_traced() or isinstance(x, torch.fx.Proxy)
        fused = None if is_traced else _FUSED.get(type(child))
        if fused is None or not runs_only_forward(child):
            return activation.bias_act(child(x), None, self.act, self.params, residual=residual)
        return fused(child, x, residual=residual, act=self.act, params=self.params)

    def extra_repr(self) -> str:
        names = (p.name for p in PARAMETERS[self.act])
        shown = (f"{name}={value!r}" for name, value in zip(names, self.params, strict=True))
        return ", ".join([f"act={self.act!r}", *shown])
