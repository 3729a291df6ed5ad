"""torch.nn's cross-entropy as a drop-in."""

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from torchops._interop import tracers
from torchops._interop.route import is_ordinary
from torchops._interop.stock_class import DropIn
from torchops._ops.cross_entropy import REDUCTIONS, cross_entropy


class CrossEntropyLoss(nn.CrossEntropyLoss, metaclass=DropIn):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        if (
            isinstance(input, Proxy)
            and (node := tracers.call_of_drop_in(input, target)) is not None
        ):
            return node
        if self.reduction not in REDUCTIONS:  # a deprecated name, or an error
            return super().forward(input, target)
        # The stock module does not save the logits, so a program may write to them.
        if (
            is_ordinary((input,))
            and input.dim() == 2
            and input.requires_grad
            and torch.is_grad_enabled()
        ):
            input = input.clone()
        return cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )
