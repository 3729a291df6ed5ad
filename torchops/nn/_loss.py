"""torch.nn's cross-entropy as a drop-in."""

from torch import Tensor, nn
from torch.fx import Proxy

from torchops._interop import tracers
from torchops._interop.stock_class import DropIn
from torchops._ops.cross_entropy import cross_entropy


class CrossEntropyLoss(nn.CrossEntropyLoss, metaclass=DropIn):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        if (
            isinstance(input, Proxy)
            and (node := tracers.call_of_drop_in(input, target)) is not None
        ):
            return node
        return cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )
