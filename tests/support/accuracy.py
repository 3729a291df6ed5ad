"""A function's error over all of its domain, for the tests and for docs/functions.md."""

import functools
import math

import mpmath
import torch

import torchops
from tests.support.bounds import tolerance
from tests.support.catalogue import MPMATH, TORCH


def value_and_derivative(row, x, keep="mask", bias=None, dim=None, params=None, gate=False):
    x, params = x.detach().requires_grad_(), params or row.params
    if gate:
        out = torchops.gated(x, torch.ones_like(x), row.act, params)
    else:
        out = torchops.bias_act(x, bias, row.act, params, dim, keep=keep)
    return out.detach(), torch.autograd.grad(out, x, torch.ones_like(out))[0]


@functools.cache
def finite_inputs(dtype):
    """All of a 16-bit type. Otherwise where the curves bend, every magnitude, and the extremes."""
    info = torch.finfo(dtype)
    if info.bits == 16:
        x = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
        return x[x.isfinite()]
    generator = torch.Generator().manual_seed(0)
    count = 400 if dtype == torch.float64 else 100_000

    def uniform(low, high, share):
        size = count // share
        return torch.empty(size, dtype=torch.float64).uniform_(low, high, generator=generator)

    smallest, top = info.tiny * info.eps, math.log(info.max)
    steps = torch.arange(1.0, 9, dtype=torch.float64) * info.eps
    edges = [
        0,
        smallest,
        info.tiny,
        1 / info.max * 2,
        0.5,
        2.5,
        math.pi / 2,
        math.pi,
        1e3,
        info.max,
    ]
    sizes = [
        uniform(0, 7, 1),
        uniform(0, 120, 4),
        uniform(top - 2, top + 2, 20),  # where exp and cosh overflow
        uniform(math.log(smallest), top - 1e-3, 2).exp(),
        1 + uniform(math.log(info.eps), 0, 20).exp(),
        1 - uniform(math.log(info.eps), 0, 20).exp(),
        torch.cat([1 - steps / 2, 1 + steps, torch.tensor(edges, dtype=torch.float64)]),
    ]
    sizes = torch.cat(sizes).to(dtype)
    return torch.cat([sizes, -sizes])


def _in_mpmath(formula, x, params):
    try:
        result = formula(MPMATH, mpmath.mpf(x), *map(mpmath.mpf, params))
    except ZeroDivisionError:
        return None
    return math.nan if isinstance(result, mpmath.mpc) else float(result)


@functools.cache
def _exact_in_float64(row):
    x = finite_inputs(torch.float64)
    found = []
    for formula in (row.value, row.derivative):
        # At a pole, IEEE arithmetic gives the infinity of the right sign.
        poles = formula(TORCH, x, *row.params).tolist()
        with mpmath.workprec(120):
            results = [_in_mpmath(formula, v, row.params) for v in x.tolist()]
        results = [pole if r is None else r for r, pole in zip(results, poles, strict=True)]
        found.append(torch.tensor(results, dtype=torch.float64))
    return found


def results_and_bounds(row, dtype, device, params=None, gate=False):
    """For the value, then the derivative: the kernel's result, the exact result, and the bound."""
    x = finite_inputs(dtype)
    actual = value_and_derivative(row, x.to(device), params=params, gate=gate)
    x = x.double()
    if dtype == torch.float64:
        exact = _exact_in_float64(row)
    else:
        exact = [formula(TORCH, x, *row.params) for formula in (row.value, row.derivative)]
    if row.from_output and not gate:
        exact = [exact[0], row.from_output(actual[0].cpu().double())]
    bounds = [
        tolerance(exact[0], dtype, x.abs().clamp(max=1)),
        tolerance(exact[1], dtype, torch.ones_like(x)) + row.conditioning(x, dtype),
    ]
    return zip(actual, exact, bounds, strict=True)
