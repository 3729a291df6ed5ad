"""What each op in torch.ops.torchops must return, from catalogue.py and bounds.py.

An answer is a function of the op's arguments, on the CPU. It returns one expectation for each
result, and raises if the arguments mean nothing.
"""

import functools
import math
from dataclasses import dataclass

import torch

from tests.support.bounds import SUM_ROUNDINGS, assert_within, tolerance
from tests.support.catalogue import FIRST, ROWS, TORCH

# By their derivatives.
CONSTANT = ("identity", "neg", "linear", "floor", "ceil", "round", "sign", "logical_not")
TWO_VALUED = (
    *("relu", "relu6", "leaky_relu", "clamp", "hardtanh"),
    *("hardsigmoid", "threshold", "hardshrink", "softshrink"),
)


def formula(x, y, a):
    return x * torch.sigmoid(y * a)


@dataclass
class Near:
    """A tensor within `bound` of `exact`. Without a bound, only its shape and dtype are defined."""

    exact: torch.Tensor
    dtype: torch.dtype
    bound: torch.Tensor | float | None
    size: torch.Tensor | float = 0  # of the values that stock ops round on the way

    def check(self, actual, by_stock_ops):
        assert (actual.shape, actual.dtype) == (self.exact.shape, self.dtype)
        if actual.is_meta or self.bound is None:
            return
        exact, bound = self.exact, self.bound
        if by_stock_ops:  # each rounds, and to the tensor's own dtype
            eps = torch.finfo(self.dtype if self.dtype.is_floating_point else torch.float32).eps
            bound = bound + 4 * eps * (1 + self.size + exact.abs())
        if not self.dtype.is_floating_point:
            limits = torch.iinfo(self.dtype)
            exact = exact.nan_to_num(0).clamp(limits.min, limits.max)
            bound = torch.as_tensor(bound).nan_to_num(0).clamp(max=0.01) + 0.5
        assert_within(actual.cpu().to_dense(), exact, bound, "result")


def promoted(*operands):
    """Of those tensors and dtypes that are present."""
    dtypes = (getattr(each, "dtype", each) for each in operands if each is not None)
    return functools.reduce(torch.promote_types, dtypes)


def laid(shape, dim, rank):
    if dim is None:
        return [*shape]
    assert -rank <= dim < rank
    assert sum(size != 1 for size in shape) <= 1
    return [math.prod(shape), *[1] * (rank - 1 - dim % rank)]


def bits_of(mask, shape, order):
    assert (mask.dtype, mask.shape) == (torch.uint8, ((math.prod(shape) + 7) // 8,))
    bits = (mask[:, None] >> torch.arange(8) & 1).flatten()[: math.prod(shape)].bool()
    return bits.view([shape[axis] for axis in order]).permute(
        [*map(order.index, range(len(order)))]
    )


class Terms:
    """act(x + bias + other), or act(x) * other. `z` is the function's argument."""

    def __init__(self, compute, x, bias, other, first, second, dim, gated, act, params):
        self.keeps_nan = act != "_relu_dropping_nan"
        act, given = act if self.keeps_nan else "relu", [*(params or ())]
        assert len(given) <= len(FIRST[act].params)
        numbers = (*given, *FIRST[act].params[len(given) :])
        rows = [row for row in ROWS if (row.act, row.params) == (act, numbers)]
        self.row = rows[0] if rows else FIRST[act]
        # The bounds are for usable parameters. NaN has a meaning where it is only multiplied.
        self.defined = bool(rows) or (act == "leaky_relu" and math.isnan(numbers[0]))
        self.packed = gated and other is None
        if self.packed:
            x, other = x.unflatten(-1, (2, x.size(-1) // 2)).unbind(-2)
        assert other is None or other.shape == x.shape

        def spread(side):
            return side.reshape(laid(side.shape, dim, x.dim())).to(compute).expand(x.shape)

        z = x.to(compute) if bias is None else x.to(compute) + spread(bias)
        self.z = (z if other is None or gated else z + other.to(compute)).double()
        self.factor = other.double() if gated else 1
        self.params = [*numbers]
        for i, param in enumerate((first, second)):
            if param is not None:
                self.params[i] = spread(param).double().detach().requires_grad_()
                ratio = param.double() / numbers[i] if numbers[i] else 1 + param.double()
                self.defined &= bool(((ratio > 0.49) & (ratio < 2.1)).all())
        if not self.keeps_nan:
            self.z = self.z.masked_fill(self.z.isnan(), 0)
        self.value = self.row.value(TORCH, self.z, *self.params)

    def derivative(self):
        return self.row.derivative(TORCH, self.z, *self.params).detach().double()

    def sloped(self, bits):
        """The derivative of a function that has a mask."""
        on = self.params[0] if self.row.act == "hardsigmoid" else 1
        return TORCH.where(bits, on, self.params[0] if self.row.act == "leaky_relu" else 0)


def forward(x, bias, other, first, second, dim, gated, act, params, onto, keep=False, dtype=None):
    dtype = dtype or promoted(x, other)
    compute = promoted(x, other, torch.float32)
    terms = Terms(compute, x, bias, other, first, second, dim, gated, act, params)
    exact, stored = (
        terms.value.detach() * terms.factor,
        dtype if dtype.is_floating_point else compute,
    )
    bound = tolerance(exact, stored, terms.z.abs().clamp(max=1) * abs(terms.factor))
    size = (1 + terms.z.abs()) * abs(terms.factor) + exact.abs()
    if onto is not None:
        assert (onto.shape, onto.dtype) == (exact.shape, dtype)
        exact = exact + onto.double()
        bound = bound + tolerance(exact, stored, 0 * exact)
    out = Near(exact, dtype, bound if terms.defined else None, size)

    def check_mask(results):
        order = sorted(range(x.dim()), key=lambda axis: -results[0].stride(axis))
        if terms.defined and not results[1].is_meta:
            slopes = terms.sloped(bits_of(results[1].cpu(), x.shape, order))
            assert_within(slopes, terms.derivative().expand(x.shape), 0, "slopes by the mask")

    has_mask = terms.row.act in TWO_VALUED and first is None and second is None
    return [out, None if not keep else check_mask if has_mask else Near(x.double(), x.dtype, 0)]


def backward(grad, x, kept, order, bias_shape, **call):
    assert sorted(order) == [*range(grad.dim())]
    wanted = {name: call.pop(f"{name}_dtype") for name in ("x", "bias", "other", "first", "second")}
    output = kept if x is None and call["act"] in ("sigmoid", "tanh") else None
    result = promoted(grad, x, output, call["other"], wanted["x"], wanted["other"])
    compute = promoted(result, torch.float32)
    terms = Terms(compute, grad if x is None else x, **call)
    z, row, params = terms.z, terms.row, terms.params
    assert z.shape == grad.shape
    assert x is not None or output is not None or row.act in (*TWO_VALUED, *CONSTANT)

    incoming = grad.double() * terms.factor
    if x is None and row.act in TWO_VALUED:
        exact = incoming * terms.sloped(bits_of(kept, grad.shape, order))
    elif output is not None:
        assert output.shape == grad.shape
        exact = incoming * row.from_output(output.double())
    else:
        exact = incoming * terms.derivative()
    scale = incoming.abs() * (1 + row.amplifies(z, *params).detach() / 4 if row.amplifies else 1)

    def full(dtype, exact, scale):
        bounds = (tolerance(exact, each, scale) for each in (dtype, result))
        return Near(exact, dtype, torch.maximum(*bounds) if terms.defined else None)

    def summed(dtype, exact, scale, shape):
        bound = SUM_ROUNDINGS * torch.finfo(compute).eps * exact.abs()
        if row.smooth:  # each term has a derivative's error
            bound = bound + tolerance(exact, result, scale)
        own = laid(shape, call["dim"], grad.dim())
        total, bound = (t.sum_to_size(own).reshape(shape) for t in (exact, bound))
        bound = bound + tolerance(total, dtype, 0 * total)
        return Near(total, dtype, bound if terms.defined else None)

    found = dict.fromkeys(wanted)
    of_x = of_other = (exact, scale)
    if call["gated"]:
        of_other = grad.double() * terms.value.detach(), grad.double().abs() * z.abs().clamp(max=1)
    if terms.packed:
        of_x = [torch.cat(halves, -1) for halves in zip(of_x, of_other, strict=True)]
    for name, pair in (("x", of_x), ("other", of_other)):
        found[name] = wanted[name] and full(wanted[name], *pair)
    found["bias"] = wanted["bias"] and summed(wanted["bias"], exact, scale, bias_shape)
    for i, name in enumerate(("first", "second")):
        if wanted[name]:
            by_param = torch.zeros_like(z)
            if terms.value.requires_grad:
                options = {"retain_graph": True, "materialize_grads": True}
                (by_param,) = torch.autograd.grad(terms.value, params[i], incoming, **options)
            # These two count as flat at a kink, for their parameters too.
            if row.act == "hardsigmoid":
                by_param = by_param * (terms.derivative() != 0)
            if row.act == "hardtanh":
                by_param = incoming * (z >= params[1] if i else z <= params[0])
            size = scale * (1 + z * z)  # some terms are a difference of such squares
            found[name] = summed(wanted[name], by_param, size, call[name].shape)
    return [*found.values()]


def bias_act(x, bias=None, act="identity", params=None, dim=None, residual=None, **rest):
    assert rest.get("keep", "mask") in ("mask", "output")
    onto = rest["out"] if rest.get("accumulate") else None
    sides = rest.get("first"), rest.get("second")
    dtype = x.dtype if rest["in_place"] else None
    return forward(x, bias, residual, *sides, dim, False, act, params, onto, dtype=dtype)[:1]


def gated(gate, up, act, params, first, second, **rest):
    return forward(gate, None, up, first, second, None, True, act, params, None)[:1]


def relu(input, propagate_nan, keep, **rest):
    assert keep in ("mask", "output")
    exact = input.double() if propagate_nan else input.double().masked_fill(input.isnan(), 0)
    return [Near(FIRST["relu"].value(TORCH, exact), input.dtype, 0)]


def result_of(x, y):
    return torch.broadcast_shapes(x.shape, getattr(y, "shape", ())), torch.result_type(x, y)


def operate(op, x, y):
    assert op in ("add", "sub", "mul", "div", "maximum", "minimum", "pow", "_fill")
    return torch.where(x == x, y, y) if op == "_fill" else getattr(torch, op)(x, y)


def widened(operand, compute, shape):
    tensor = operand if torch.is_tensor(operand) else TORCH.number(operand)
    return tensor.to(compute).double().expand(shape)


def binary(x, y, op, number=None, onto=None, **rest):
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


def binary_backward(grad, x, y, number, op, x_shape, y_shape, x_dtype, y_dtype):
    compute = promoted(grad, torch.float32)
    given = 1 if x is None else x, number if y is None else y
    wide = [widened(each, compute, grad.shape).detach().requires_grad_() for each in given]
    terms = torch.autograd.grad(operate(op, *wide), wide, grad.double(), materialize_grads=True)
    defined = y is not None or abs(number) < 1e30

    def summed(term, shape, dtype):
        total, size = (t.sum_to_size(shape) for t in (term, term.abs()))
        bound = (SUM_ROUNDINGS + 8) * torch.finfo(compute).eps * size
        return Near(total, dtype, bound + tolerance(total, dtype, 0 * total) if defined else None)

    wanted = zip(terms, (x_shape, y_shape), (x_dtype, y_dtype), strict=True)
    return [dtype and summed(term, shape, dtype) for term, shape, dtype in wanted]


def fill(x, value, **rest):
    assert getattr(value, "ndim", 0) == 0
    return binary(x, value, "_fill")


def elementwise(formula_of_inputs, inputs, number):
    assert not torch.is_tensor(formula_of_inputs)
    x, y = inputs
    exact = formula(x.double(), y.double(), float(torch.tensor(number, dtype=torch.float32)))
    dtype = torch.result_type(x, y)
    return Near(exact, dtype, tolerance(exact, dtype, x.double().abs()), x.double().abs())


def fused_formula(formula, inputs, numbers):
    return [elementwise(formula, inputs, numbers[0])]


def formula_gradients(wanted, stops, **rest):
    assert (wanted, stops) == (0, 0)
    return [None, None]


def effects(formula, outputs, wanted):
    assert (outputs, wanted) == (1, 0)
    return [0b011, 0b100]


def kernel(formula, outputs, wanted, sides, kind, dtype):
    assert (outputs, wanted, dtype) == (1, 0, 2)
    assert {sides, kind} <= {0, 1, 2, 3}

    def check_address(results):
        assert results[0] > 0

    return [check_address]


def new_formula(inputs, outputs, shaped_by, reaches, made_from, held, saved, nonlinear, **rest):
    assert len(outputs) == len(shaped_by) == len(reaches) == len(made_from)
    assert all(0 <= members < 2 ** len(outputs) for members in (*made_from, saved))
    assert all(
        0 <= members < 2 ** len(inputs) for members in (*shaped_by, *reaches, held, nonlinear)
    )
    return [Near(torch.zeros(0), torch.uint8, 0)]


def same(x):
    def check_same(results):
        if x is None:
            assert results[0] is None
        elif not results[0].is_meta:
            actual = results[0].detach().cpu().to_dense()
            torch.testing.assert_close(actual, x, rtol=0, atol=0, equal_nan=True)

    return [check_same]


ANSWERS = {
    "relu": relu,
    "add_bias": bias_act,
    "activation": bias_act,
    "bias_act": bias_act,
    "gated": gated,
    "binary": binary,
    "binary_number": binary,
    "fill": fill,
    "fill_number": fill,
    "_bias_act": forward,
    "_bias_act_backward": backward,
    "_binary": binary,
    "_binary_backward": binary_backward,
    "_reference": lambda **call: forward(**call)[:1],
    "_binary_reference": binary,
    "_add_bias": lambda x, bias: binary(x.to(bias.dtype), bias, "add"),
    "_elementwise": fused_formula,
    "_formula_gradients": formula_gradients,
    "_formula_effects": effects,
    "_formula_kernel": kernel,
    "_formula": new_formula,
    "_awaited": same,
    "_unwrapped": lambda wrapper, inside: same(inside),
    "_gradients": lambda incoming, **rest: same(incoming[0]),
    "_can_fuse": lambda inputs: [True],
}


def answer(name, call):
    """A `_check` twin returns nothing, and passes only what has an answer."""
    op, _, overload = name.partition(".")
    if op == "_check":
        (out,) = ANSWERS[overload](**call)
        if call.get("into") is not None:
            assert call["into"].shape == out.exact.shape
        return [None]
    form = {} if op[0] == "_" else {"in_place": op.endswith("_")}
    return ANSWERS[op.removesuffix("_")](**call, **form)
