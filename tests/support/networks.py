"""Small networks, each built from torchops and again from stock ops, with the same parameters.

Each takes a tensor with 8 features on its last axis. They are the columns of docs/features.md.
"""

import torch
import torch.nn.functional as F
from torch import nn

import torchops
from torchops._torch_private import is_exporting

WIDTH = 8


def snake(x, alpha, gain=0.5):
    return x + gain * torch.sin(alpha * x) ** 2 / (alpha * alpha + 1)


fused_snake = torchops.elementwise(snake, name="models::snake")


class Layers(nn.Module):
    """`middle` between two Linears."""

    def __init__(self, ours, device):
        super().__init__()
        self.ours = ours
        self.up = nn.Linear(WIDTH, WIDTH, device=device)
        self.down = nn.Linear(WIDTH, WIDTH, device=device)

    def vector(self):
        return nn.Parameter(torch.empty(WIDTH, device=self.up.weight.device))

    def forward(self, x):
        return self.down(self.middle(self.up(x)))


class DropIns(Layers):
    def __init__(self, ours, device):
        super().__init__(ours, device)
        kit = torchops.nn if ours else nn
        self.acts = nn.ModuleList(
            [kit.ReLU(), kit.GELU(), kit.GELU("tanh"), kit.SiLU(), kit.Sigmoid(), kit.Tanh()]
        )

    def middle(self, h):
        return sum(act(h) for act in self.acts)


class Fused(Layers):
    def __init__(self, ours, device):
        super().__init__(ours, device)
        self.first = torchops.nn.BiasAct(WIDTH, -1, "gelu", device=device)
        self.second = torchops.nn.AddBias(WIDTH, -1, device=device)
        self.third = torchops.nn.Activation("swish", 1.0, WIDTH, -1, True, device=device)
        self.gate = torchops.nn.Gated("silu")
        self.scale = self.vector()

    def middle(self, h):
        if self.ours:
            y = torchops.bias_act(self.first(h), self.scale, "leaky_relu", 0.2, residual=h)
            y = self.gate(self.third(y), self.second(h))
            return torchops.binary(torchops.binary(y, self.scale, "mul"), 2.0, "div")
        dtype = h.dtype  # which a float32 parameter does not widen
        y = F.gelu(h + self.first.bias).to(dtype)
        y = F.leaky_relu(y + self.scale + h, 0.2).to(dtype)
        y = (y * torch.sigmoid(self.third.a * y)).to(dtype)
        return F.silu(y) * (h + self.second.bias).to(dtype) * self.scale / 2


class InPlace(Layers):
    def __init__(self, ours, device):
        super().__init__(ours, device)
        self.bias = self.vector()
        self.relu = (torchops.nn if ours else nn).ReLU(inplace=True)

    def middle(self, h):
        y, z = h * 2, h * -1
        if self.ours:
            torchops.bias_act(y, self.bias, "silu", inplace=True)
            torchops.add_bias(z, self.bias, inplace=True)
        else:
            y, z = F.silu(y + self.bias).to(h.dtype), (z + self.bias).to(h.dtype)
        self.relu(z)
        return y + z


class Formula(Layers):
    def __init__(self, ours, device):
        super().__init__(ours, device)
        self.act = torchops.nn.Elementwise(fused_snake, alpha=self.vector())

    def middle(self, h):
        if self.ours:
            # An exported graph would keep the named op, as it does any custom op.
            named = fused_snake if is_exporting() else torch.ops.models.snake
            return self.act(h) + named(h * 2, self.act.alpha, 0.25)
        return snake(h, self.act.alpha) + snake(h * 2, self.act.alpha, 0.25)


KINDS = {"drop-in": DropIns, "fused": Fused, "in-place": InPlace, "formula": Formula}


def build(kind, ours, device="cpu", dtype=torch.float64):
    model = KINDS[kind](ours, device).to(dtype)
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(torch.randn(parameter.shape, generator=generator) / 2)
    return model


def sample(model, *shape, seed=2):
    values = torch.randn(*shape or (5,), WIDTH, generator=torch.Generator().manual_seed(seed))
    return values.to(next(model.parameters())).requires_grad_()


def step(model, x=None, run=None):
    """The output of `run`, or else of the model, and the gradients of x and of the parameters."""
    x = sample(model) if x is None else x
    out = (model if run is None else run)(x)
    return out, torch.autograd.grad(out.square().sum(), [x, *model.parameters()])
