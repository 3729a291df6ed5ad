"""Small networks, each built from torchops and again from stock ops, with the same parameters.

Each takes a tensor with 8 features on its last axis. There is one for each column of
docs/features.md, and one for the examples of each op family.
"""

import functools

import torch
import torch.nn.functional as F
from torch import nn

import torchops
from tests.support.description import as_tuple
from tests.support.ops import EXAMPLES, FAMILIES
from torchops._torch_private import is_exporting

WIDTH = 8


def snake(x, alpha, gain=0.5):
    return x + gain * torch.sin(alpha * x) ** 2 / (alpha * alpha + 1)


fused_snake = torchops.elementwise(snake, name="models::snake")


def as_it_is(x):
    return x


class Layers(nn.Module):
    """`middle` between two Linears. The input of each of torchops' ops goes through `given`."""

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

    def middle(self, h, given=as_it_is):
        return sum(act(given(h)) for act in self.acts)


class Fused(Layers):
    def __init__(self, ours, device):
        super().__init__(ours, device)
        self.first = torchops.nn.BiasAct(WIDTH, -1, "gelu", device=device)
        self.second = torchops.nn.AddBias(WIDTH, -1, device=device)
        self.third = torchops.nn.Activation("swish", 1.0, WIDTH, -1, True, device=device)
        self.gate = torchops.nn.Gated("silu")
        self.scale = self.vector()

    def middle(self, h, given=as_it_is):
        if self.ours:
            y = self.first(given(h))
            y = torchops.bias_act(given(y), self.scale, "leaky_relu", 0.2, residual=h)
            y = self.gate(given(self.third(given(y))), self.second(given(h)))
            return torchops.binary(given(torchops.binary(given(y), self.scale, "mul")), 2.0, "div")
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

    def middle(self, h, given=as_it_is):
        y, z = given(h * 2), given(h * -1)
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
        self.by_name = True  # whether one of its two calls goes through torch.ops

    def middle(self, h, given=as_it_is):
        if self.ours:
            # An exported graph would keep the named op, as it does any custom op.
            named = torch.ops.models.snake if self.by_name and not is_exporting() else fused_snake
            return self.act(given(h)) + named(given(h * 2), self.act.alpha, 0.25)
        return snake(h, self.act.alpha) + snake(h * 2, self.act.alpha, 0.25)


class Examples(Layers):
    """Adds up the results of a family's examples. A broadcast operand is a parameter."""

    def __init__(self, family, ours, device):
        super().__init__(ours, device)
        self.family, self.operands, self.result_counts = family, nn.ParameterDict(), {}
        for name, example in EXAMPLES[family].items():
            operands = [torch.ones(shape, device=device) for shape in example.sized(2, WIDTH)]
            self.result_counts[name] = len(as_tuple(example.stock(*operands)))
            for i, shape in enumerate(example.shapes):
                if shape != "ND":
                    self.operands[f"{name} {i}"] = nn.Parameter(operands[i])

    def middle(self, h, given=as_it_is):
        total = h
        for name, example in EXAMPLES[self.family].items():
            others = [
                (h * i).cos() if shape == "ND" else self.operands[f"{name} {i}"]
                for i, shape in enumerate(example.shapes[1:], 1)
            ]
            found = (example.ours if self.ours else example.stock)(given(h), *others)
            count = self.result_counts[name]
            for i in range(count):  # each has its own weight, so that a swap shows
                total = total + (found[i] if count > 1 else found) / (i + 1)
        return total


COLUMNS = {"drop-in": DropIns, "fused": Fused, "in-place": InPlace, "formula": Formula}
KINDS = COLUMNS | {f"{name} examples": functools.partial(Examples, name) for name in EXAMPLES}


def column_of(kind):
    family = kind.removesuffix(" examples")
    return kind if kind in COLUMNS else getattr(FAMILIES[family], "COLUMN", "fused")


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
