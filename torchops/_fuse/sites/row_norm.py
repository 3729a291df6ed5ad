"""A layer norm or an RMS norm, stock or written out, with the add before it and the scale after."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from torchops._elementwise.graph import FLOATS
from torchops._fuse import report
from torchops._fuse.graph import Match, Value, cast_from, needed_of, widened_from
from torchops._fuse.ops import CASTS, ROW_NORMS
from torchops._ops.row_norm import ADD_LAYER_NORM, ADD_RMS_NORM, LAYER_NORM, RMS_NORM


@dataclass
class _Norm:
    """Of `x` over so many `axes`, the last of which is `axis`, counted from the end."""

    x: Value
    centers: bool
    steps: list[Value]
    eps: Value | None
    axis: int = -1
    axes: int = 1
    weight: Value | None = None
    bias: Value | None = None
    shape: Value | None = None  # the `normalized_shape` of a stock one
    casts: list[Value] = field(default_factory=list)  # of x, which other steps may need too


def matches(last: Value, taken: set[Value]) -> Iterator[Match]:
    for norm in _ending_in(last):
        steps = needed_of(last, norm.steps, norm.casts, taken)
        if not (steps and norm.x.shape == last.shape and norm.x.dtype in FLOATS):
            continue
        # In a float64 model, other roundings of a float32 norm would look like an error.
        if norm.x.name in CASTS and norm.x.args[0].dtype is torch.float64:
            continue
        yield _match(norm, steps, None)
        if terms := _terms_of(norm, steps, taken):
            yield _match(norm, sorted([norm.x, *steps], key=lambda step: step.slot), terms)


# ---- What is a norm


def _ending_in(last: Value) -> Iterator[_Norm]:
    """The ways to read `last` as a normalised value, times a weight, plus a bias."""
    y = cast_from(last, steps := [], last)
    ways: list[tuple[Value, Value | None]] = [(y, None)]
    if y.name == "add" and len(y.args) == 2 and (y is last or y.is_private):
        ways = [(y.args[0], y.args[1]), (y.args[1], y.args[0])]
        steps.append(y)
    for product, bias in ways:
        factors = _factors(product, used := [*steps], last)
        for norm, others in (*_stock(factors), *_written_out(factors)):
            if (scaled := _scaled(norm, others, bias)) is not None:
                yield replace(scaled, steps=[*used, *scaled.steps])


Factor = tuple[Value, bool]  # and whether it divides


def _factors(x: Value, steps: list[Value], last: Value) -> list[Factor]:
    """Those of a product of full-size steps that nothing else reads."""
    if x.shape == last.shape:
        x = cast_from(x, steps, last)
    is_own = x.shape == last.shape and (x is last or x.is_private) and len(x.args) == 2
    if not is_own or x.name not in ("mul", "div"):
        return [(x, False)]
    steps.append(x)
    first, second = x.args
    rest = _factors(second, steps, last) if x.name == "mul" else [(second, True)]
    return [*_factors(first, steps, last), *rest]


def _stock(factors: list[Factor]) -> Iterator[tuple[_Norm, list[Factor]]]:
    for i, (step, divides) in enumerate(factors):
        if step.op and step.name in ROW_NORMS and not divides:
            get = step.op.named(step.args, step.names).get
            weight, bias = (x if x and x.dtype else None for x in (get("weight"), get("bias")))
            shape: Any = get("normalized_shape")
            casts: list[Value] = []
            x, centers = widened_from(step.args[0], casts), step.name == "layer_norm"
            norm = _Norm(x, centers, [step], get("eps"), -1, len(shape.constant), weight, bias)
            yield replace(norm, shape=shape, casts=casts), factors[:i] + factors[i + 1 :]


def _written_out(factors: list[Factor]) -> Iterator[tuple[_Norm, list[Factor]]]:
    """One factor is 1 / sqrt(variance + eps), and another what that is the variance of."""
    for root in factors:
        norm = _of_reciprocal_root(*root)
        for factor in factors if norm else ():
            assert norm
            steps, casts = [*norm.steps], [*norm.casts]
            x, axis = _centered(factor[0], steps, casts)
            if not factor[1] and x is norm.x and axis == (norm.axis if norm.centers else None):
                others = [each for each in factors if each is not root and each is not factor]
                yield replace(norm, steps=steps, casts=casts), others
                break


def _of_reciprocal_root(x: Value, divides: bool) -> _Norm | None:
    x = cast_from(x, steps := [])
    if x.name == "reciprocal":
        steps.append(x)
        x, divides = x.args[0], not divides
    power = {"rsqrt": -0.5, "sqrt": 0.5}.get(x.name) or (x.name == "pow" and x.args[1].constant)
    if power != (0.5 if divides else -0.5):
        return None
    total = x.args[0]
    if total.name != "add" or len(total.args) != 2:
        return None
    variance, eps = sorted(total.args, key=lambda each: each.dtype is None)
    if eps.dtype or (axis := _axis_of(variance)) is None:
        return None
    assert variance.op
    steps += x, total, variance
    casts: list[Value] = []
    if variance.name == "var":
        given = {k: v.constant for k, v in variance.op.named(variance.args, variance.names).items()}
        is_biased = given.get("unbiased") is False or given.get("correction") == 0
        source = widened_from(variance.args[0], casts)
        return _Norm(source, True, steps, eps, axis, casts=casts) if is_biased else None
    square = variance.args[0]
    is_square = square.name == "square" or (square.name == "pow" and square.args[1].constant == 2)
    if not (is_square or square.name == "mul"):
        return None
    found = {_centered(each, steps, casts) for each in square.args[: 1 if is_square else 2]}
    (source, along), *others = found
    if others or along not in (None, axis):
        return None
    return _Norm(source, along is not None, [*steps, square], eps, axis, casts=casts)


def _axis_of(step: Value) -> int | None:
    """That of a mean or a variance along one axis which it keeps, counted from the end."""
    if not step.op or step.name not in ("mean", "var"):
        return None
    given, rank = step.op.named(step.args, step.names), len(step.args[0].shape)
    dim, keeps = (given[name].constant if name in given else None for name in ("dim", "keepdim"))
    dim = dim[0] if type(dim) is tuple and len(dim) == 1 else dim
    return dim % rank - rank if type(dim) is int and keeps is True and rank else None


def _centered(x: Value, steps: list[Value], casts: list[Value]) -> tuple[Value, int | None]:
    """(y, the axis) if x is y - y.mean(axis). Otherwise (x, None)."""
    x = widened_from(x, casts)
    if x.name == "sub" and len(x.args) == 2 and (mean := x.args[1]).name == "mean":
        own: list[Value] = []
        y, axis = widened_from(x.args[0], own), _axis_of(mean)
        if axis is not None and widened_from(mean.args[0], own) is y:
            steps += x, mean
            casts += own
            return y, axis
    return x, None


def _scaled(norm: _Norm, others: list[Factor], bias: Value | None) -> _Norm | None:
    """The norm with the other factor as its weight, and with the bias, if it has room for them."""
    if not (others or bias):
        return norm
    if len(others) > 1 or norm.bias or (others and (norm.weight or others[0][1])):
        return None
    weight = others[0][0] if others else norm.weight
    # A bias of another shape than the weight's is more likely a residual.
    if bias and not (norm.centers and weight and _shape(bias) == _shape(weight)):
        return None
    row = slice(norm.axis - norm.axes + 1, norm.axis + 1 or None)
    given = [each for each in (weight, bias) if each]
    fits = all(each.dtype in FLOATS and each.shape[row] == norm.x.shape[row] for each in given)
    return replace(norm, weight=weight, bias=bias) if fits else None


def _shape(x: Value) -> tuple[int, ...]:
    """Without leading ones."""
    return x.shape[next((i for i, size in enumerate(x.shape) if size != 1), -1) :]


def _terms_of(norm: _Norm, steps: list[Value], taken: set[Value]) -> list[Value] | None:
    """Those of x, if it is a sum that the kernel can make. The first has the sum's layout."""
    add = norm.x
    if add.name != "add" or add.writes or add in taken or add in (norm.weight, norm.bias):
        return None
    is_wanted_sooner = any(user.slot < steps[-1].slot for user in add.users if user not in steps)
    terms = sorted(add.args, key=lambda term: term.layout != add.layout)
    are_alike = all(
        (term.shape, term.device) == (add.shape, add.device) and term.dtype in FLOATS
        for term in terms
    )
    fits = (
        terms[0].layout == add.layout and norm.axis == -1 and (norm.axes == 1 or add.is_contiguous)
    )
    return terms if len(terms) == 2 and are_alike and fits and not is_wanted_sooner else None


# ---- The site


def _match(norm: _Norm, steps: list[Value], terms: list[Value] | None) -> Match:
    last, x = steps[-1], norm.x
    # Axes of size 1 have no place in a layout, so a contiguous result is asked for as such.
    keeps_layout = not (last.is_contiguous and norm.axis == -1)
    fits = not keeps_layout or (x.layout == last.layout and norm.axes == 1)
    gives_sum = terms is not None and not x.is_inside(steps)
    # The model may write to a sum that the stock ops do not save.
    saves_copy = gives_sum and not any(x in step.saved for step in steps)
    given = {"weight": norm.weight, "bias": norm.bias, "eps": norm.eps, "shape": norm.shape}
    named = {name: value for name, value in given.items() if value}
    options = last.narrow or last.dtype, keeps_layout, *[saves_copy] * bool(terms)
    words = "layer norm" if norm.centers else "rms norm"
    is_modulated = norm.shape and any(step.name == "mul" for step in steps)
    return Match(
        "add + " * bool(terms) + words + " + modulation" * bool(is_modulated),
        steps,
        [*(terms or [x]), *named.values()],
        _kernel(norm, bool(terms), gives_sum, [*named], options),
        [*[x] * (not terms), *filter(None, [norm.weight])],
        any_size=len(steps) > 1,
        reason="" if fits else report.LAYOUT,
        also=x if gives_sum else None,
        may_narrow=True,
    )


class _MovedBack(torch.autograd.Function):
    """x.movedim(-1, axis), but no view to autograd, which limits what code may do with one."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, axis: int) -> Tensor:
        ctx.axis = axis
        return x.movedim(-1, axis).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.movedim(ctx.axis, -1), None


def _kernel(
    norm: _Norm, adds: bool, gives_sum: bool, names: list[str], options: tuple[Any, ...]
) -> Callable[..., Any]:
    """It takes x or its two terms, and then the arguments with these names."""
    op = ((RMS_NORM, ADD_RMS_NORM), (LAYER_NORM, ADD_LAYER_NORM))[norm.centers][adds].new
    parameters = ("weight", "bias")[: 1 + norm.centers]
    axis, usual_eps = norm.axis, 1e-5 if norm.centers else None

    def kernel(*values: Any) -> Any:
        terms, get = values[: 1 + adds], dict(zip(names, values[1 + adds :], strict=True)).get
        tensors = [*map(get, parameters)]
        if axis != -1:
            terms = (terms[0].movedim(axis, -1),)
            tensors = [None if x is None else x.movedim(axis, -1) for x in tensors]
        shape = get("shape") or terms[0].shape[-1:]
        result: Tensor = op(*terms, shape, *tensors, get("eps", usual_eps), 0.0, *options)
        if adds:
            return result if gives_sum else result[0]
        return result if axis == -1 else _MovedBack.apply(result, axis)

    return kernel
