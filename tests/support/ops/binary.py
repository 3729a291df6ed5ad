"""binary and fill_."""

import math
from functools import partial

import torch

import torchops
from tests.support.bounds import tolerance
from tests.support.catalogue import DTYPES, INF, TORCH
from tests.support.description import Example, Near, Op, near_sum, promoted
from tests.support.drawing import ANY_DTYPE, away_from_zero

OPERATIONS = ["add", "sub", "mul", "div", "maximum", "minimum", "pow"]


def draw_pair(draw, number=None):
    op, shape, dtype = draw.choice(OPERATIONS), draw.shape(), draw.choice(DTYPES)
    number = draw.chance(0.2) if number is None else number

    def operand(values):
        own = shape if draw.chance(0.6) else draw.broadcast_shape(shape)
        return draw.tensor(own, dtype if draw.chance(0.7) else draw.choice(DTYPES), values)

    x = operand(lambda count: away_from_zero(count).abs() if op == "pow" else torch.randn(count))
    y = draw.choice([2.0, -0.75, 3]) if number else operand(away_from_zero)
    shape, dtype = result_of(x, y)
    like = x.expand(shape)
    call = {"x": x, "y": y, "op": op, "accumulate": draw.chance(0.5), "onto": None}
    if "number" in draw.names:
        call |= {"y": None, "number": float(y)} if number else {"number": 0.0}
    if "out" in draw.names or ("into" in draw.names and draw.chance(0.5)):
        call["out"] = call["into"] = draw.destination(like, dtype)
    if "onto" in draw.names and draw.chance(0.3):
        call["onto"] = draw.tensor(shape, dtype, like=like)
    if "grad" in draw.names:
        call["grad"] = draw.tensor(shape, dtype, like=like)
        for name in "xy":
            given = call[name]
            call[f"{name}_shape"] = [] if given is None else [*given.shape]
            call[f"{name}_dtype"] = given.dtype if given is not None and draw.chance(0.8) else None
            call[name] = None if op in ("add", "sub") and draw.chance(0.5) else given
    return call


def draw_fill(draw, number):
    x = draw.tensor(draw.shape(), draw.choice(DTYPES), writable=True)
    if number:
        return {"x": x, "value": draw.choice([0, -2.5, True, math.nan, INF])}
    if x.numel() and draw.chance(0.2):
        return {"x": x, "value": x[(-1,) * x.dim()]}
    return {"x": x, "value": draw.tensor([], draw.choice(ANY_DTYPE[:-1]))}


def result_of(x, y):
    return torch.broadcast_shapes(x.shape, getattr(y, "shape", ())), torch.result_type(x, y)


def operate(op, x, y):
    assert op in ("add", "sub", "mul", "div", "maximum", "minimum", "pow", "_fill")
    return torch.where(x == x, y, y) if op == "_fill" else getattr(torch, op)(x, y)


def widened(operand, compute, shape):
    tensor = operand if torch.is_tensor(operand) else TORCH.number(operand)
    return tensor.to(compute).double().expand(shape)


def forward(x, y, op, number=None, onto=None, **rest):
    y, onto = number if y is None else y, rest["out"] if rest.get("accumulate") else onto
    shape, dtype = result_of(x, y)
    dtype = x.dtype if op == "_fill" else dtype
    compute = promoted(dtype, onto, torch.float32)
    exact = operate(op, widened(x, compute, shape), widened(y, compute, shape))
    bound = tolerance(exact, dtype, torch.zeros(()))
    if onto is not None:
        assert onto.shape == shape
        exact = exact + onto.double()
        bound = bound + tolerance(exact, dtype, torch.zeros(()))
    return [Near(exact, dtype, bound)]


def backward(grad, x, y, number, op, x_shape, y_shape, x_dtype, y_dtype):
    compute = promoted(grad, torch.float32)
    given = 1 if x is None else x, number if y is None else y
    wide = [widened(each, compute, grad.shape).detach().requires_grad_() for each in given]
    terms = torch.autograd.grad(operate(op, *wide), wide, grad.double(), materialize_grads=True)
    defined = y is not None or abs(number) < 1e30

    def summed(term, shape, dtype):
        total = near_sum(term, shape, dtype, compute)
        return total if defined else Near(total.exact, dtype, None)

    wanted = zip(terms, (x_shape, y_shape), (x_dtype, y_dtype), strict=True)
    return [dtype and summed(term, shape, dtype) for term, shape, dtype in wanted]


def fill(x, value):
    assert getattr(value, "ndim", 0) == 0
    return forward(x, value, "_fill")


OPS = {
    "binary binary.out": Op(partial(draw_pair, number=False), forward),
    "binary.Scalar binary.Scalar_out": Op(
        partial(draw_pair, number=True), forward, check="binary_number"
    ),
    "fill_": Op(partial(draw_fill, number=True), fill, check="fill_number"),
    "fill_.Tensor": Op(partial(draw_fill, number=False), fill, check="fill"),
    "_binary": Op(draw_pair, forward),
    "_binary_backward": Op(draw_pair, backward, weight=4),
    "_binary_reference": Op(draw_pair, forward, stock=True),
}
EXAMPLES = {
    "binary": Example(lambda x, y: torchops.binary(x, y, "mul"), torch.mul, ["ND", "D"]),
}
