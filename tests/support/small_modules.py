"""Modules that are made from a function, and their comparison with a fused copy."""

import copy
import random

import torch
from torch import nn

import torchops


def gate(self, x):
    return self.act(self.a(x)) * self.b(x)


def residual(self, x):
    y = self.a(x)
    y += x
    return self.act(y)


def module_of(forward, **attributes):
    module = type("Custom", (nn.Module,), {"forward": forward})()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def assert_same(model, stock, x):
    def results(module):
        torch.manual_seed(1)
        random.seed(1)
        leaf = x.clone().requires_grad_()
        y = module(leaf.clone())
        return y, torch.autograd.grad(
            y.sin().sum(), [leaf, *module.parameters()], allow_unused=True
        )

    torch.testing.assert_close(results(model), results(stock))


def patterns(sites):
    return [site.pattern for site in sites]


def with_linears(forward, device="cpu", width=8, recompute=False, **attributes):
    """A stock module with the Linears `a` and `b`, a fused copy, and the report."""
    linears = {name: nn.Linear(width, width) for name in "ab"}
    stock = module_of(forward, **linears, **attributes).to(device)
    model = copy.deepcopy(stock)
    return stock, model, torchops.fuse(model, recompute=recompute)


def launched(function, *args):
    return [launch.op for launch in torchops.explain(function, *args)]
