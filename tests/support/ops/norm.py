"""batch_norm and group_norm, by the textbook's formulas in float64."""

import math

import torch
import torch.nn.functional as F

import torchops
from tests.support.bounds import sum_tolerance, tolerance
from tests.support.catalogue import DTYPES, FIRST, INF, ROWS, TORCH
from tests.support.description import Example, Near, Op, promoted
from tests.support.drawing import away_from_zero
from tests.support.ops.activation import CONSTANT, TWO_VALUED, bits_of

# The error of a normalised value, in roundings. Five bits of a variance may cancel.
ROUNDINGS = 32
# The functions that take any argument, and whose gradients do not overflow float16.
ANYWHERE = [
    row
    for row in ROWS
    if row.domain == (-INF, INF) and not row.amplifies and row.act not in ("exp", "sinh", "cosh")
]


def full_params(act, params):
    row, given = FIRST[act.replace("_relu_dropping_nan", "relu")], [*(params or ())]
    assert len(given) <= len(row.params)
    return row, [*given, *row.params[len(given) :]]


class Norm:
    """act(norm(x) + residual), its gradients, and the bounds of both.

    The statistics are x's own, unless `statistics` gives each set's mean and rstd.
    """

    def __init__(self, x, groups, weight, bias, residual, act, params, eps=0, statistics=None):
        assert x.dim() >= 2
        assert residual is None or residual.shape == x.shape
        samples, channels = x.shape[:2]
        assert groups is None or (groups > 0 and channels % groups == 0)
        self.row, self.params = full_params(act, params)
        self.dtype, self.shape, self.groups = x.dtype, x.shape, groups
        self.compute = promoted(x, torch.float32)
        self.eps = torch.finfo(self.compute).eps
        self.is_defined = all(abs(p) < 1e30 for p in (eps, *self.params))

        x = x.detach().cpu().double()
        self.weight, bias = self.laid(weight, 1), self.laid(bias, 0)
        self.set_size = x.numel() // max(samples * groups if groups else channels, 1)
        if statistics is None:
            self.mean = self.average(x)
            self.variance = self.average((x - self.spread(self.mean)).square())
            self.rstd = (self.variance + eps).rsqrt()
        else:
            self.mean, self.rstd = (each.detach().cpu().double() for each in statistics)
        mean, rstd = self.spread(self.mean), self.spread(self.rstd)
        self.normalised = (x - mean) * rstd
        self.error = self.eps * ((mean * rstd).abs() + ROUNDINGS * (1 + self.normalised.abs()))

        residual = 0 * bias if residual is None else residual.detach().cpu().double()
        self.z = self.normalised * self.weight + bias + residual
        sizes = bias.abs() + residual.abs() + self.z.abs()
        self.z_error = self.error * self.weight.abs() + 2 * self.eps * sizes

    def laid(self, vector, absent):
        if vector is None:
            return TORCH.number(absent)
        assert vector.shape == self.shape[1:2]
        return vector.detach().cpu().double().view(len(vector), *[1] * (len(self.shape) - 2))

    def average(self, values):
        """Over each set."""
        sets = self.shape[0] * self.groups if self.groups else self.shape[1]
        return (
            (values if self.groups else values.transpose(0, 1)).reshape(sets, self.set_size).mean(1)
        )

    def spread(self, of_sets):
        """Each element's value of its set."""
        samples, channels, *spatial = self.shape
        assert of_sets.shape == ((samples * self.groups,) if self.groups else (channels,))
        each = of_sets[:, None].expand(-1, self.set_size)
        return (
            each.reshape(self.shape)
            if self.groups
            else each.reshape(channels, samples, *spatial).transpose(0, 1)
        )

    def at_z(self, function):
        """function(z), and how far z's error can move it."""
        low, exact, high = (
            function(TORCH, self.z + side * self.z_error, *self.params)
            + 0 * self.z.nan_to_num(0, 0, 0)
            for side in (-1, 0, 1)
        )
        return exact, torch.maximum((low - exact).abs(), (high - exact).abs()).nan_to_num(INF)

    def near(self, exact, dtype, bound, size=0):
        return Near(exact, dtype, bound if self.is_defined else None, size)

    def output(self, dtype):
        exact, moved = self.at_z(self.row.value)
        least = dtype if dtype.itemsize <= self.compute.itemsize else self.compute
        bound = moved + tolerance(exact, least, self.z.abs().clamp(max=1))
        return self.near(exact, dtype, bound, self.z_error / self.eps)

    def running(self, before, momentum, is_variance):
        new = self.variance * self.set_size / (self.set_size - 1) if is_variance else self.mean
        size = new.abs() + (0 if is_variance else self.variance.sqrt())
        exact = (1 - momentum) * before.double() + momentum * new
        size = abs(1 - momentum) * before.double().abs() + abs(momentum) * size
        bound = (1 + is_variance) * ROUNDINGS * self.eps * size + tolerance(
            exact, before.dtype, 0 * size
        )
        return Near(exact, before.dtype, bound if abs(momentum) < 1e30 else None, size)

    def gradients(self, grad, training, dtypes, slope=None, is_stored=False):
        """Those of x, the weight, the bias and z. `slope` is a derivative from a saved tensor.

        With `is_stored`, x's may be made from z's as that was rounded to the gradient's dtype.
        """
        of_grad, grad = grad.dtype, grad.detach().cpu().double()
        slope, moved = self.at_z(self.row.derivative) if slope is None else (slope, 0)
        grad_z = grad * slope
        least = min(promoted(self.dtype, of_grad), self.compute, key=lambda dtype: dtype.itemsize)
        error = grad.abs() * (moved + tolerance(slope, least, torch.ones(())))
        if self.row.act in (*CONSTANT, *TWO_VALUED):  # whose derivatives are not approximated
            error = grad.abs() * moved + self.eps * grad_z.abs()
        stored = error + tolerance(grad_z, of_grad, 0 * grad_z)

        def per_channel(terms, errors, dtype):
            total, size, errors = (
                t.transpose(0, 1).flatten(1).sum(1) for t in (terms, terms.abs(), errors)
            )
            narrowest = min(dtype or of_grad, self.compute, key=lambda dtype: dtype.itemsize)
            return dtype and self.near(
                total, dtype, errors + sum_tolerance(total, size, narrowest, self.compute)
            )

        def mean(values):
            return self.spread(self.average(values))

        unit, rstd = self.normalised, self.spread(self.rstd)
        scaled, weight = grad_z * self.weight, self.weight.abs()
        grad_x, x_error = (
            scaled,
            weight * (stored if is_stored else error) + ROUNDINGS * self.eps * scaled.abs(),
        )
        if training:
            grad_x = scaled - mean(scaled) - unit * mean(scaled * unit)
            dot_error = mean(x_error * unit.abs() + scaled.abs() * self.error)
            x_error = (
                x_error
                + mean(x_error)
                + unit.abs() * dot_error
                + 2 * self.error * mean((scaled * unit).abs())
            )
        grad_x = grad_x * rstd
        return [
            dtypes[0]
            and self.near(
                grad_x, dtypes[0], x_error * rstd.abs() + tolerance(grad_x, dtypes[0], 0 * grad_x)
            ),
            per_channel(grad_z * unit, error * unit.abs() + grad_z.abs() * self.error, dtypes[1]),
            per_channel(grad_z, error, dtypes[2]),
            dtypes[3]
            and self.near(grad_z, dtypes[3], stored + tolerance(grad_z, dtypes[3], 0 * grad_z)),
        ]


def from_running(running_mean, running_var, eps):
    return running_mean, (running_var.double() + eps).rsqrt()


def draw_norm(draw, grouped=None, centers=(0, 0, 3, -100)):
    grouped = draw.chance(0.5) if grouped is None else grouped
    shape = [*draw.shape(), 2, 3][: draw.randint(2, 5)]
    shape = shape if len(shape) > 1 else [3, *shape]
    channels, dtype = shape[1], draw.choice(DTYPES)
    groups = (
        draw.choice([g for g in range(1, channels + 1) if channels % g == 0] or [2])
        if grouped
        else None
    )
    if math.prod(shape) == (groups or channels):
        shape[0] = 2
    row = draw.choice([FIRST[draw.choice(["identity", "relu", "silu"])], draw.choice(ANYWHERE)])
    center = draw.choice(centers)
    x = draw.tensor(shape, dtype, lambda count: torch.randn(count) + center)

    def vector(values=torch.randn, writable=False):
        return draw.tensor(
            [channels],
            draw.choice([dtype, promoted(dtype, torch.float32)]),
            values,
            writable=writable,
        )

    call = {
        "input": x,
        "x": x,
        "groups": groups,
        "num_groups": groups,
        "momentum": 0.25,
        "eps": 0.01,
    }
    call |= {"act": row.act, "params": [*row.params], "training": grouped or draw.chance(0.7)}
    call |= {name: vector() if draw.chance(0.7) else None for name in ("weight", "bias")}
    call |= dict.fromkeys(("residual", "running_mean", "running_var"))
    if draw.chance(0.4):
        call["residual"] = draw.tensor(
            shape, dtype if draw.chance(0.8) else draw.choice(DTYPES), like=x
        )
    if not grouped and (not call["training"] or draw.chance(0.7)):
        call["running_mean"] = vector(lambda count: torch.randn(count) + center, writable=True)
        call["running_var"] = vector(lambda count: away_from_zero(count).abs(), writable=True)
    is_public = "input" in draw.names
    call["dtype"] = (
        draw.choice(DTYPES)
        if draw.chance(0.3)
        else None
        if is_public
        else promoted(x, call["residual"])
    )
    call["keeps_mask"] = call["residual"] is not None and row.act in TWO_VALUED and draw.chance(0.7)
    return call | {"prefers_output": draw.chance(0.5)}


def draw_backward(draw):
    call = draw_norm(draw, centers=[0])  # where the statistics are drawn
    x, groups, act = call["x"], call["groups"], call["act"]
    sets = x.size(0) * groups if groups else x.size(1)
    call["statistics"] = draw.tensor(
        [2, sets], promoted(x, torch.float32), lambda count: away_from_zero(count).abs()
    )
    call["grad"] = draw.tensor(x.shape, call["dtype"], like=x)
    call["order"], call["kept"] = draw.order(x.dim()), call["residual"]
    if FIRST[act].from_output:
        call["kept"] = draw.tensor(x.shape, call["dtype"], torch.rand, like=x)
    elif act in TWO_VALUED and call["residual"] is not None and (act != "relu" or draw.chance(0.5)):
        call["kept"] = torch.randint(256, ((x.numel() + 7) // 8,), dtype=torch.uint8)
    for name in ("weight", "bias"):
        call[f"{name}_dtype"] = draw.choice([None, x.dtype, torch.float32])
    return call | {"wants_x": draw.chance(0.8), "wants_z": draw.chance(0.4)}


def norm_of(
    x, groups, weight, bias, residual, act, params, eps, training, running_mean, running_var
):
    assert eps >= 0
    statistics = None if training else from_running(running_mean, running_var, eps)
    return Norm(x, groups, weight, bias, residual, act, params, eps, statistics)


def _norm_of_call(weight, bias, residual, act, params, eps, **call):
    x = call["input"] if "input" in call else call["x"]
    groups = call.get("num_groups", call.get("groups"))
    running = call.get("running_mean"), call.get("running_var")
    return norm_of(
        x, groups, weight, bias, residual, act, params, eps, call.get("training", True), *running
    )


def forward(**call):
    norm = _norm_of_call(**call)
    return [norm.output(call.get("dtype") or promoted(norm.dtype, call["residual"]))]


def forward_helper(**call):
    norm = _norm_of_call(**call)
    statistics = torch.stack([norm.mean, norm.rstd])
    deviation = norm.variance.sqrt() if call["training"] else 0
    bound = ROUNDINGS * norm.eps * torch.stack([norm.mean.abs() + deviation, norm.rstd])
    mask = Near(torch.zeros(call["keeps_mask"] * (call["x"].numel() + 7) // 8), torch.uint8, None)
    is_defined = call["x"].numel() and norm.is_defined
    return [
        norm.output(call["dtype"]),
        Near(statistics, norm.compute, bound if is_defined else None),
        mask,
    ]


def updates(**call):
    if not call.get("training") or call.get("running_mean") is None:
        return {}
    norm = _norm_of_call(**call)
    if not math.prod(norm.shape):
        return {}
    return {
        name: norm.running(call[name], call["momentum"], is_variance=name == "running_var")
        for name in ("running_mean", "running_var")
    }


def backward(
    grad, x, weight, bias, statistics, kept, groups, training, act, params, order, **wanted
):
    assert sorted(order) == [*range(x.dim())]
    assert grad.shape == x.shape
    row, numbers = full_params(act, params)
    act, slope, residual = row.act, None, None
    if row.from_output:
        slope = row.from_output(kept.double())
    elif kept is not None and act == "relu" and kept.is_floating_point():
        slope = (kept > 0).double()
    elif kept is not None and act in TWO_VALUED:
        on, off = {"leaky_relu": (1, *numbers), "hardsigmoid": (*numbers[:1], 0)}.get(act, (1, 0))
        slope = TORCH.where(bits_of(kept, x.shape, order), on, off)
    elif act not in CONSTANT:
        residual = kept
    norm = Norm(x, groups, weight, bias, residual, act, params, statistics=statistics)
    dtypes = [
        wanted["wants_x"] and x.dtype,
        wanted["weight_dtype"],
        wanted["bias_dtype"],
        wanted["wants_z"] and grad.dtype,
    ]
    return norm.gradients(grad, training, [each or None for each in dtypes], slope, is_stored=True)


def by_rows(norm):
    """A function of matrices as an example, whose operands may have any rank, or be jagged."""

    def example(x, other, *vectors):
        if isinstance(x, torch.Tensor) and x.is_nested:  # which no norm takes, ours or PyTorch's
            values = example(x.values(), other.values(), *vectors)
            return torch.nested.nested_tensor_from_jagged(values, x.offsets())
        return norm(x.reshape(-1, x.size(-1)), other.reshape(-1, x.size(-1)), *vectors).view_as(x)

    return example


def batch_example(x, residual):
    """Each row is a channel, since the suites expect a row not to depend on the others."""
    return torchops.batch_norm(
        x[None], None, None, training=True, eps=0.1, residual=residual[None], act="leaky_relu"
    )[0]


def stock_batch_example(x, residual):
    return F.leaky_relu(torch.batch_norm(x[None], *[None] * 4, True, 0, 0.1, False)[0] + residual)


def group_example(x, residual, weight, bias):
    return torchops.group_norm(x, 2, weight, bias, 0.1, residual=residual, act="silu")


def stock_group_example(x, residual, weight, bias):
    return F.silu(torch.group_norm(x, 2, weight, bias, 0.1) + residual)


OPS = {
    "batch_norm": Op(lambda draw: draw_norm(draw, grouped=False), forward, updates=updates),
    "group_norm": Op(lambda draw: draw_norm(draw, grouped=True), forward),
    "_norm": Op(draw_norm, forward_helper, updates=updates),
    "_norm_backward": Op(draw_backward, backward, weight=4),
    "_norm_reference": Op(draw_norm, forward, stock=True, updates=updates),
}
EXAMPLES = {
    "batch_norm": Example(by_rows(batch_example), by_rows(stock_batch_example), ["ND", "ND"]),
    "group_norm": Example(
        by_rows(group_example), by_rows(stock_group_example), ["ND", "ND", "D", "D"]
    ),
}
