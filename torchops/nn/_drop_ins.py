"""torch.nn's elementwise activations. Each is a subclass that changes only `forward`."""

from torch import Tensor, nn

from torchops._interop.stock_class import DropIn
from torchops._ops import activation, drop_ins


class CELU(nn.CELU, metaclass=DropIn):
    def forward(self, input: Tensor) -> Tensor:
        return drop_ins.celu(input, self.alpha, self.inplace)


class ELU(nn.ELU, metaclass=DropIn):
    def forward(self, input: Tensor) -> Tensor:
        return drop_ins.elu(input, self.alpha, self.inplace)


class GELU(nn.GELU, metaclass=DropIn):
    def forward(self, input: Tensor) -> Tensor:
        return drop_ins.gelu(input, self.approximate)


class Hardshrink(nn.Hardshrink, metaclass=DropIn):
    def forward(self, input: Tensor) -> Tensor:
        return drop_ins.hardshrink(input, self.lambd)


class Hardsigmoid(nn.Hardsigmoid, metaclass=DropIn):
    def forward(self, input: Tensor) -> Tensor:
        return drop_ins.hardsigmoid(input, self.inplace)


class Hardswish(nn.Hardswish, metaclass=DropIn):
    def forward(self, input: Tensor) -> Tensor:
        return drop_ins.hardswish(input, self.inplace)


class Hardtanh(nn.Hardtanh, metaclass=DropIn):
    def forward(self, input: Tensor) -> Tensor:
        return drop_ins.hardtanh(input, self.min_val, self.max_val, self.inplace)


class LeakyReLU(nn.LeakyReLU, metaclass=DropIn):
    def forward(self, input: Tensor) -> Tensor:
        return drop_ins.leaky_relu(input, self.negative_slope, self.inplace)


class LogSigmoid(nn.LogSigmoid, metaclass=DropIn):
    def forward(self, input: Tensor) -> Tensor:
        return drop_ins.logsigmoid(input)


class Mish(nn.Mish, metaclass=DropIn):
    def forward(self, input: Tensor) -> Tensor:
        return drop_ins.mish(input, self.inplace)


class PReLU(nn.PReLU, metaclass=DropIn):
    def forward(self, input: Tensor) -> Tensor:
        return drop_ins.prelu(input, self.weight)


class ReLU(nn.ReLU, metaclass=DropIn):
    def forward(self, input: Tensor) -> Tensor:
        return activation.relu(input, self.inplace)


class ReLU6(nn.ReLU6, metaclass=DropIn):
    def forward(self, input: Tensor) -> Tensor:
        return drop_ins.hardtanh(input, self.min_val, self.max_val, self.inplace)


class SELU(nn.SELU, metaclass=DropIn):
    def forward(self, input: Tensor) -> Tensor:
        return drop_ins.selu(input, self.inplace)


class Sigmoid(nn.Sigmoid, metaclass=DropIn):
    def forward(self, input: Tensor) -> Tensor:
        return drop_ins.sigmoid(input)


class SiLU(nn.SiLU, metaclass=DropIn):
    def forward(self, input: Tensor) -> Tensor:
        return drop_ins.silu(input, self.inplace)


class Softplus(nn.Softplus, metaclass=DropIn):
    def forward(self, input: Tensor) -> Tensor:
        return drop_ins.softplus(input, self.beta, self.threshold)


class Softshrink(nn.Softshrink, metaclass=DropIn):
    def forward(self, input: Tensor) -> Tensor:
        return drop_ins.softshrink(input, self.lambd)


class Softsign(nn.Softsign, metaclass=DropIn):
    def forward(self, input: Tensor) -> Tensor:
        return drop_ins.softsign(input)


class Tanh(nn.Tanh, metaclass=DropIn):
    def forward(self, input: Tensor) -> Tensor:
        return drop_ins.tanh(input)


class Tanhshrink(nn.Tanhshrink, metaclass=DropIn):
    def forward(self, input: Tensor) -> Tensor:
        return drop_ins.tanhshrink(input)


class Threshold(nn.Threshold, metaclass=DropIn):
    def forward(self, input: Tensor) -> Tensor:
        return drop_ins.threshold(input, self.threshold, self.value, self.inplace)
