"""`torchops.layer_norm`, `rms_norm`, and their forms with an add."""

import functools

import torch

import torchops
from tests.support.bounds import sum_tolerance, tolerance
from tests.support.catalogue import DTYPES
from tests.support.description import Example, Near, Op, promoted


def draw_parameter(draw, x, axes, dtype):
    lead = draw.broadcast_shape(x.shape[: x.dim() - axes]) if draw.chance(0.3) else []
    return draw.tensor([*lead, *x.shape[x.dim() - axes :]], dtype) if draw.chance(0.8) else None


def draw_norm(draw, centers=None, adds=None):
    centers = draw.chance(0.5) if centers is None else centers
    adds = draw.chance(0.5) if adds is None else adds
    shape, dtype = draw.shape() or [5], draw.choice(DTYPES)

    def usually():
        return dtype if draw.chance(0.7) else draw.choice(DTYPES)

    x = draw.tensor(shape, dtype, lambda count: torch.randn(count) + draw.choice([0, 0, 20]))
    axes = draw.choice([1, 1, 1, draw.randint(1, len(shape))])
    return {
        **dict.fromkeys(("input", "x"), x),
        "residual": draw.tensor(shape, usually(), like=x) if adds else None,
        "normalized_shape": shape[-axes:],
        "weight": draw_parameter(draw, x, axes, usually()),
        "bias": draw_parameter(draw, x, axes, usually()) if centers else None,
        "axes": axes,
        "centers": centers,
        "eps": draw.choice([1e-5, 1e-3, 0.5]),
        "offset": draw.choice([0.0, 0.0, 1.0]),
        "dtype": usually(),
        "keeps_layout": draw.chance(0.3),
    }


class Rows:
    """The statistics and the normalised values of x in float64, and the bound on those values."""

    def __init__(self, x, axes, centers, eps=None, statistics=None):
        assert 1 <= axes <= x.dim()
        centers = bool(centers)  # as the dispatcher takes any number
        self.compute, self.centers = promoted(x, torch.float32), centers
        self.eps, x = torch.finfo(self.compute).eps, x.double()
        self._axes = [*range(-axes, 0)]
        if statistics is None:
            self.mean = self.average(x) if centers else 0
            variance = self.average((x - self.mean).square())
            self.rstd = (variance + (self.eps if eps is None else eps)).rsqrt()
        else:
            shape = [*x.shape[:-axes], *[1] * axes]
            self.rstd = statistics[..., 0].double().reshape(shape)
            self.mean = statistics[..., 1].double().reshape(shape) if centers else 0
        self.u = (x - self.mean) * self.rstd
        # Rule 2 of docs/transformers.md.
        self.bound = self.eps * (abs(self.mean * self.rstd) + 8 * (centers + self.u.abs()))

    def average(self, values):
        return values.mean(self._axes, keepdim=True)

    def statistics(self):
        shape = self.u.shape[: -len(self._axes)]
        both = [self.rstd, self.mean][: 1 + self.centers]
        exact = torch.stack([each.reshape(shape) for each in both], -1)
        size = torch.stack([each.reshape(shape) for each in (self.rstd, 1 / self.rstd)], -1)
        bound = 8 * self.eps * (exact.abs() + size[..., : len(both)])
        return Near(exact, self.compute, bound if self.u.numel() else None)

    def result(self, weight, bias, offset, dtype):
        scale, shift = scale_of(weight, offset), 0 if bias is None else bias.double()
        exact = self.u * scale + shift
        assert exact.shape == self.u.shape
        size = (self.u * scale).abs() + abs(shift)
        bound = self.bound * abs(scale) + 2 * self.eps * size + tolerance(exact, dtype, 0 * exact)
        return Near(exact, dtype, bound, size + abs(self.mean * self.rstd * scale))

    def gradients(self, grad, grad_sum, weight, offset, dtypes, bias_shape):
        """Those of x, the residual, the weight and the bias, for each of `dtypes` that is given."""
        grad, u, average = grad.double(), self.u, self.average
        h, more = grad * scale_of(weight, offset), 0 if grad_sum is None else grad_sum.double()
        exact = self.rstd * (h - self.centers * average(h) - u * average(h * u)) + more
        # An error in u reaches the gradient as u does.
        reach = u.abs() + self.bound / (8 * self.eps)
        size = self.rstd.abs() * (h.abs() + average(h.abs()) + reach * average(h.abs() * reach))
        bound = 8 * self.eps * (size + abs(more))
        found = [
            dtype and Near(exact, dtype, bound + tolerance(exact, dtype, 0 * exact))
            for dtype in dtypes[:2]
        ]
        sums = (grad * u, grad * reach, getattr(weight, "shape", None)), (grad, grad, bias_shape)
        for dtype, (terms, sizes, shape) in zip(dtypes[2:], sums, strict=True):
            total = dtype and terms.sum_to_size(shape)
            size = dtype and sizes.abs().sum_to_size(shape)
            found.append(
                dtype and Near(total, dtype, sum_tolerance(total, size, dtype, self.compute))
            )
        return found


def scale_of(weight, offset):
    return 1 if weight is None else weight.double() + offset


def is_tame(*numbers):
    """Whether float32 can stand for float64 with these numbers."""
    return all(number is None or abs(number) < 1e30 for number in numbers)


def only_shapes(results):
    return [each and Near(each.exact, each.dtype, None) for each in results]


def helper(x, residual, weight, bias, axes, centers, eps, offset, dtype):
    assert residual is None or residual.shape == x.shape
    total = x if residual is None else x + residual
    rows = Rows(total, axes, centers, eps)
    found = [rows.result(weight, bias, offset, dtype or total.dtype), rows.statistics()]
    if not is_tame(eps, offset) or eps == 0:
        found = only_shapes(found)
    # A sum of two 16-bit dtypes is exact in float32, and any other is rounded once.
    return [*found, None if residual is None else Near(total.double(), total.dtype, 0)]


def reference(x, residual, weight, bias, axes, centers, eps, offset, dtype):
    out, _, total = helper(x, residual, weight, bias, axes, centers, eps, offset, dtype)
    return [out] if residual is None else [out, total]


def public(centers, input, normalized_shape, weight, eps, offset, dtype, residual=None, bias=None):
    axes = len(normalized_shape)
    assert [*input.shape[input.dim() - axes :]] == normalized_shape
    return reference(input, residual, weight, bias, axes, centers, eps, offset, dtype)


def draw_backward(draw):
    call = draw_norm(draw, adds=False)
    x, weight, bias = call["x"], call["weight"], call["bias"]
    statistics = Rows(x, call["axes"], call["centers"], call["eps"]).statistics()

    def maybe(dtype):
        return dtype if draw.chance(0.8) else None

    return call | {
        "grad": draw.tensor(x.shape, call["dtype"], like=x),
        "grad_sum": draw.tensor(x.shape, x.dtype, like=x) if draw.chance(0.5) else None,
        "statistics": statistics.exact.nan_to_num(0).to(statistics.dtype),
        "adds": draw.chance(0.5),
        "x_dtype": maybe(x.dtype),
        "residual_dtype": draw.choice([None, None, torch.bfloat16]),
        "weight_dtype": None if weight is None else maybe(weight.dtype),
        "bias_dtype": None if bias is None else maybe(bias.dtype),
        "bias_shape": [] if bias is None else [*bias.shape],
    }


def backward(grad, grad_sum, x, weight, statistics, axes, centers, offset, bias_shape, **rest):
    assert grad.shape == x.shape
    dtypes = [rest[f"{name}_dtype"] for name in ("x", "residual", "weight", "bias")]
    rows = Rows(x, axes, centers, statistics=statistics)
    found = rows.gradients(grad, grad_sum, weight, offset, dtypes, bias_shape)
    return found if is_tame(offset) else only_shapes(found)


def described(centers, adds):
    draw = functools.partial(draw_norm, centers=centers, adds=adds)
    return Op(draw, functools.partial(public, centers))


def row_of(x):
    return (x.size(-1),)


def stock_rms_norm(x, weight):
    return x * (x.square().mean(-1, keepdim=True) + 0.1).rsqrt() * weight


def stock_add_layer_norm(x, residual, weight, bias):
    total = x + residual
    centered = total - total.mean(-1, keepdim=True)
    return stock_rms_norm(centered, weight) + bias, total


OPS = {
    "layer_norm": described(centers=True, adds=False),
    "rms_norm": described(centers=False, adds=False),
    "add_layer_norm": described(centers=True, adds=True),
    "add_rms_norm": described(centers=False, adds=True),
    "_row_norm": Op(draw_norm, helper),
    "_row_norm_backward": Op(draw_backward, backward, weight=4),
    "_row_norm_reference": Op(draw_norm, reference, stock=True),
}
EXAMPLES = {
    "rms_norm": Example(
        lambda x, weight: torchops.rms_norm(x, row_of(x), weight, 0.1, offset=1.0),
        lambda x, weight: stock_rms_norm(x, 1 + weight),
        ["ND", "D"],
    ),
    "add_layer_norm": Example(
        lambda x, residual, *rest: torchops.add_layer_norm(x, residual, row_of(x), *rest, 0.1),
        stock_add_layer_norm,
        ["ND", "ND", "D", "D"],
    ),
}
