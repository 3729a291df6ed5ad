"""torch.nn's elementwise activations. Each is a subclass that changes only `forward`."""

from torch import Tensor, nn

from torchops import _activations, _functional
from torchops._drop_in import DropIn


class CELU(nn.CELU, metaclass=DropIn):
    def forward(self, input: Tensor) -> Tensor:
        return _activations.celu(input, self.alpha, self.inplace)


class ELU(nn.ELU, metaclass=DropIn):
    def forward(self, input: Tensor) -> Tensor:
        return _activations.elu(input, self.alpha, self.inplace)


class GELU(nn.GELU, metaclass=DropIn):
    def forward(self, input: Tensor) -> Tensor:
        return _activations.gelu(input, self.approximate)


class Hardshrink(nn.Hardshrink, metaclass=DropIn):
    def forward(self, input: Tensor) -> Tensor:
        return _activations.hardshrink(input, self.lambd)


class Hardsigmoid(nn.Hardsigmoid, metaclass=DropIn):
    def forward(self, input: Tensor) -> Tensor:
        return _activations.hardsigmoid(input, self.inplace)


class Hardswish(nn.Hardswish, metaclass=DropIn):
    def forward(self, input: Tensor) -> Tensor:
        return _activations.hardswish(input, self.inplace)


class Hardtanh(nn.Hardtanh, metaclass=DropIn):
    def forward(self, input: Tensor) -> Tensor:
        return _activations.hardtanh(input, self.min_val, self.max_val, self.inplace)


class LeakyReLU(nn.LeakyReLU, metaclass=DropIn):
    def forward(self, input: Tensor) -> Tensor:
        return _activations.leaky_relu(input, self.negative_slope, self.inplace)


class LogSigmoid(nn.LogSigmoid, metaclass=DropIn):
    def forward(self, input: Tensor) -> Tensor:
        return _activations.logsigmoid(input)


class Mish(nn.Mish, metaclass=DropIn):
    def forward(self, input: Tensor) -> Tensor:
        return _activations.mish(input, self.inplace)


class PReLU(nn.PReLU, metaclass=DropIn):
    def forward(self, input: Tensor) -> Tensor:
        return _activations.prelu(input, self.weight)


class ReLU(nn.ReLU, metaclass=DropIn):
    def forward(self, input: Tensor) -> Tensor:
        return _functional.relu(input, self.inplace)


class ReLU6(nn.ReLU6, metaclass=DropIn):
    def forward(self, input: Tensor) -> Tensor:
        return _activations.hardtanh(input, self.min_val, self.max_val, self.inplace)


class SELU(nn.SELU, metaclass=DropIn):
    def forward(self, input: Tensor) -> Tensor:
        return _activations.selu(input, self.inplace)


class Sigmoid(nn.Sigmoid, metaclass=DropIn):
    def forward(self, input: Tensor) -> Tensor:
        return _activations.sigmoid(input)


class SiLU(nn.SiLU, metaclass=DropIn):
    def forward(self, input: Tensor) -> Tensor:
        return _activations.silu(input, self.inplace)


class Softplus(nn.Softplus, metaclass=DropIn):
    def forward(self, input: Tensor) -> Tensor:
        return _activations.softplus(input, self.beta, self.threshold)


class Softshrink(nn.Softshrink, metaclass=DropIn):
    def forward(self, input: Tensor) -> Tensor:
        return _activations.softshrink(input, self.lambd)


class Softsign(nn.Softsign, metaclass=DropIn):
    def forward(self, input: Tensor) -> Tensor:
        return _activations.softsign(input)


class Tanh(nn.Tanh, metaclass=DropIn):
    def forward(self, input: Tensor) -> Tensor:
        return _activations.tanh(input)


class Tanhshrink(nn.Tanhshrink, metaclass=DropIn):
    def forward(self, input: Tensor) -> Tensor:
        return _activations.tanhshrink(input)


class Threshold(nn.Threshold, metaclass=DropIn):
    def forward(self, input: Tensor) -> Tensor:
        return _activations.threshold(input, self.threshold, self.value, self.inplace)
