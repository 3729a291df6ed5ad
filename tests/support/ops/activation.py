"""relu, add_bias, activation, bias_act and gated, by the formulas of catalogue.py."""

import math
from functools import partial

import torch
import torch.nn.functional as F

import torchops
from tests.support.bounds import SUM_ROUNDINGS, assert_within, tolerance
from tests.support.catalogue import DTYPES, FIRST, INF, ROWS, TORCH
from tests.support.description import Example, Near, Op, promoted
from tests.support.drawing import ANY_DTYPE, BYTES, from_among
from tests.support.ops import binary

# The functions whose derivative is constant, and those whose derivative takes two values.
CONSTANT = ("identity", "neg", "linear", "floor", "ceil", "round", "sign", "logical_not")
TWO_VALUED = (
    *("relu", "relu6", "leaky_relu", "clamp", "hardtanh"),
    *("hardsigmoid", "threshold", "hardshrink", "softshrink"),
)
# The arguments that are tensor parameters.
PARAMETERS = ("first", "second")


def draw_terms(draw, *, gated=False, adds=True, act=None, floats=False, in_place=False):
    """The arguments that `_bias_act`, its backward and `_reference` share."""
    hot = act or (draw.chance(0.3) and draw.choice(["relu", "leaky_relu", "gelu", "silu"]))
    row = draw.choice([row for row in ROWS if row.act == hot] or ROWS)
    dtype = draw.choice(DTYPES if gated or floats or draw.chance(0.9) else BYTES)
    shape = draw.shape()
    dim = draw.randrange(-len(shape), len(shape)) if shape and draw.chance(0.5) else None
    dim = None if gated else dim
    packed = gated and shape and draw.chance(0.5)
    whole = [*shape[:-1], 2 * shape[-1]] if packed else shape
    x = draw.tensor(whole, dtype, row.sample, writable=in_place)

    def broadcast(values, dtypes=DTYPES):
        return draw.tensor(draw.broadcast_shape(shape, dim), draw.choice(dtypes), values)

    def addend(count):  # keeps the sum in the function's domain
        return torch.randn(count) * (1 if gated or row.domain == (-INF, INF) else 0.01)

    call = dict.fromkeys(["bias", "other", "first", "second"])
    if act == "identity" or (adds and not gated and draw.chance(0.7)):
        call["bias"] = broadcast(addend, ANY_DTYPE[:-1] if dtype in BYTES else DTYPES)
    if not packed and (gated or (adds and draw.chance(0.3))):
        own = draw.choice(DTYPES) if dtype in DTYPES and draw.chance(0.3) else dtype
        call["other"] = draw.tensor(shape, own, addend, like=x)
    for name, value in zip(("first", "second"), row.params, strict=False):
        if draw.chance(0.3):
            call[name] = broadcast(from_among(value * torch.tensor([0.5, 1, 2])))
    return call | {"x": x, "dim": dim, "gated": gated, "act": row.act, "params": [*row.params]}


def result_like(call):
    x, other = call["x"], call["other"]
    if other is None:
        return x[..., : x.size(-1) // 2] if call["gated"] else x
    return x.to(torch.promote_types(x.dtype, other.dtype))


def is_simple(call):
    return not call["gated"] and call["first"] is None and call["second"] is None


def draw_public(draw, **options):
    call = draw_terms(draw, adds="residual" in draw.names, in_place=draw.in_place, **options)
    like = result_like(call)
    if "out" in draw.names or ("into" in draw.names and draw.chance(0.5)):
        call["out"] = call["into"] = draw.destination(like, like.dtype)
    call |= {"gate": call["x"], "residual": call["other"], "up": call["other"]}
    return call | {"keep": draw.choice(["mask", "output"]), "accumulate": draw.chance(0.5)}


def draw_relu(draw):
    def values(count):
        return torch.randn(count).masked_fill(torch.rand(count) < 0.05, math.nan)

    dtype = draw.choice([*DTYPES, *DTYPES, torch.int8, torch.int64])
    x = draw.tensor(draw.shape(), dtype, values, writable=draw.in_place)
    return {"input": x, "propagate_nan": draw.chance(0.5), "keep": draw.choice(["mask", "output"])}


def draw_forward(draw):
    call = draw_terms(draw, gated=draw.chance(0.2))
    like = result_like(call)
    onto = draw.tensor(like.shape, like.dtype, like=like) if draw.chance(0.2) else None
    if "keep" not in draw.names and call["dim"] is not None:
        call["dim"] %= like.dim()
    keeps = not (call["act"] in CONSTANT or call["gated"]) and draw.chance(0.7)
    return call | {"onto": onto, "keep": keeps and onto is None and like.dtype in DTYPES}


def draw_backward(draw):
    call = draw_terms(draw, gated=draw.chance(0.2), floats=True)
    like, bias = result_like(call), call["bias"]
    call["grad"] = draw.tensor(like.shape, like.dtype, like=like)
    call["order"] = draw.order(like.dim())
    call["bias_shape"] = [] if bias is None else [*bias.shape]
    for name in ("x", "bias", "other", "first", "second"):
        wanted = call[name] is not None and draw.chance(0.8)
        call[f"{name}_dtype"] = call[name].dtype if wanted else None
    call["kept"] = None
    if is_simple(call) and call["act"] in (*TWO_VALUED, *CONSTANT) and draw.chance(0.7):
        call |= {"x": None, "bias": None, "other": None}
        if call["act"] in TWO_VALUED:
            count, offset = (like.numel() + 7) // 8, draw.choice([0, 0, 1])
            call["kept"] = torch.randint(256, (offset + count,), dtype=torch.uint8)[offset:]
    elif is_simple(call) and FIRST[call["act"]].from_output and draw.chance(0.7):
        output = draw.tensor(like.shape, like.dtype, torch.rand, like=like)
        call |= {"x": None, "bias": None, "other": None, "kept": output}
    return call


def draw_add_bias(draw):
    x = draw.tensor(draw.shape(), draw.choice(DTYPES))
    return {"x": x, "bias": draw.tensor(draw.broadcast_shape(x.shape), draw.choice(DTYPES))}


def laid(shape, dim, rank):
    """The shape in which an operand broadcasts, once it is laid along `dim`."""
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
    """act(x + bias + other), or act(x) * other, in float64: its results and their bounds.

    `z` is the function's argument, which is summed in `compute`. The bounds apply at that sum.
    `params` are numbers and tensors. Unless `defined`, only shapes and dtypes are expected.
    """

    def __init__(self, row, params, compute, x, bias, other, dim, gated, defined=True, nan=None):
        self.row, self.compute, self.dim, self.defined = row, compute, dim, defined
        self.gated, self.packed = gated, gated and other is None
        if self.packed:
            x, other = x.unflatten(-1, (2, x.size(-1) // 2)).unbind(-2)
        assert other is None or other.shape == x.shape

        def spread(operand):
            return operand.reshape(laid(operand.shape, dim, x.dim())).to(compute).expand(x.shape)

        z = x.to(compute) if bias is None else x.to(compute) + spread(bias)
        self.z = (z if other is None or gated else z + other.to(compute)).double()
        if nan is not None:
            self.z = self.z.masked_fill(self.z.isnan(), nan)
        self.factor = other.double() if gated else 1
        # One value for each element, so that autograd gives each element's term of the gradient.
        self.params = [
            spread(p).double().detach().requires_grad_() if torch.is_tensor(p) else p
            for p in params
        ]
        self.value = row.value(TORCH, self.z, *self.params)

    @classmethod
    def of_call(cls, compute, x, bias, other, first, second, dim, gated, act, params):
        """From the arguments of `_bias_act`."""
        nan = 0 if act == "_relu_dropping_nan" else None
        act, given = act if nan is None else "relu", [*(params or ())]
        assert len(given) <= len(FIRST[act].params)
        numbers = (*given, *FIRST[act].params[len(given) :])
        rows = [row for row in ROWS if (row.act, row.params) == (act, numbers)]
        # The bounds are for usable parameters. NaN has a meaning where it is only multiplied.
        defined = bool(rows) or (act == "leaky_relu" and math.isnan(numbers[0]))
        params = [*numbers]
        for i, param in enumerate((first, second)):
            if param is not None:
                params[i] = param
                ratio = param.double() / numbers[i] if numbers[i] else 1 + param.double()
                defined &= bool(((ratio > 0.49) & (ratio < 2.1)).all())
        row = rows[0] if rows else FIRST[act]
        return cls(row, params, compute, x, bias, other, dim, gated, defined, nan)

    def derivative(self):
        return self.row.derivative(TORCH, self.z, *self.params).detach().double()

    def sloped(self, bits):
        """The derivative of a function that has a mask."""
        on = self.params[0] if self.row.act == "hardsigmoid" else 1
        return TORCH.where(bits, on, self.params[0] if self.row.act == "leaky_relu" else 0)

    def output(self, dtype, onto=None):
        exact = self.value.detach() * self.factor
        stored = dtype if dtype.is_floating_point else self.compute
        bound = tolerance(exact, stored, self.z.abs().clamp(max=1) * abs(self.factor))
        size = (1 + self.z.abs()) * abs(self.factor) + exact.abs()
        if onto is not None:
            assert (onto.shape, onto.dtype) == (exact.shape, dtype)
            exact = exact + onto.double()
            bound = bound + tolerance(exact, stored, 0 * exact)
        return Near(exact, dtype, bound if self.defined else None, size)

    def gradients(self, grad, slope, result, wanted, shapes, unrounded_terms=False):
        """The gradient of each operand that has a dtype in `wanted`, by name.

        `slope` is the derivative, and `result` the output's dtype. `shapes` are those of the
        broadcast operands. With `unrounded_terms`, a term of a sum is allowed the error of a 16-bit
        result's shorter approximation, but not that of rounding to 16 bits.
        """
        z, row, params, grad = self.z, self.row, self.params, grad.double()
        compute, incoming = promoted(result, torch.float32), grad * self.factor
        exact, scale = incoming * slope, incoming.abs()
        if row.amplifies:  # in units of the bound's c = 4
            scale = scale * (1 + row.amplifies(z, *params).detach() / 4)

        def full(dtype, exact, scale):
            # A gradient is as good as the least precise tensor that it passed through.
            bounds = (tolerance(exact, each, scale) for each in (dtype, result))
            return Near(exact, dtype, torch.maximum(*bounds) if self.defined else None)

        def summed(dtype, exact, scale, shape):
            bound = SUM_ROUNDINGS * torch.finfo(compute).eps * exact.abs()
            if row.smooth:  # each term has a derivative's error
                rounded = 0 * exact if unrounded_terms and compute != result else exact
                bound = bound + tolerance(rounded, result, scale)
            own = laid(shape, self.dim, grad.dim())
            total, bound = (t.sum_to_size(own).reshape(shape) for t in (exact, bound))
            bound = bound + tolerance(total, dtype, 0 * total)
            return Near(total, dtype, bound if self.defined else None)

        def by_parameter(i):
            terms = torch.zeros_like(z)
            if self.value.requires_grad:
                options = {"retain_graph": True, "materialize_grads": True}
                (terms,) = torch.autograd.grad(self.value, params[i], incoming, **options)
            # These two count as flat at a kink, for their parameters too.
            if row.act == "hardsigmoid":
                return terms * (self.derivative() != 0)
            return torch.where(z == params[i], incoming, terms) if row.act == "hardtanh" else terms

        of_x = of_other = (exact, scale)
        if self.gated:
            of_other = grad * self.value.detach(), grad.abs() * z.abs().clamp(max=1)
        if self.packed:
            of_x = [torch.cat(halves, -1) for halves in zip(of_x, of_other, strict=True)]

        def gradient(name, dtype):
            if name in ("x", "other"):
                return full(dtype, *(of_x if name == "x" else of_other))
            if name == "bias":
                return summed(dtype, exact, scale, shapes[name])
            size = scale * (1 + z * z)  # some terms are a difference of such squares
            return summed(dtype, by_parameter(PARAMETERS.index(name)), size, shapes[name])

        return {name: dtype and gradient(name, dtype) for name, dtype in wanted.items()}


def forward(x, bias, other, first, second, dim, gated, act, params, onto, keep=False, dtype=None):
    compute = promoted(x, other, torch.float32)
    terms = Terms.of_call(compute, x, bias, other, first, second, dim, gated, act, params)
    out = terms.output(dtype or promoted(x, other), onto)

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
    terms = Terms.of_call(compute, grad if x is None else x, **call)
    row = terms.row
    assert terms.z.shape == grad.shape
    assert x is not None or output is not None or row.act in (*TWO_VALUED, *CONSTANT)

    if x is None and row.act in TWO_VALUED:
        slope = terms.sloped(bits_of(kept, grad.shape, order))
    elif output is not None:
        assert output.shape == grad.shape
        slope = row.from_output(output.double())
    else:
        slope = terms.derivative()
    shapes = {name: call[name].shape for name in PARAMETERS if wanted[name]} | {"bias": bias_shape}
    return [*terms.gradients(grad, slope, result, wanted, shapes).values()]


def bias_act(x, bias=None, act="identity", params=None, dim=None, residual=None, **rest):
    assert rest.get("keep", "mask") in ("mask", "output")
    onto = rest["out"] if rest.get("accumulate") else None
    tensors = rest.get("first"), rest.get("second")
    dtype = x.dtype if rest["in_place"] else None
    return forward(x, bias, residual, *tensors, dim, False, act, params, onto, dtype=dtype)[:1]


def gated(gate, up, act, params, first, second):
    return forward(gate, None, up, first, second, None, True, act, params, None)[:1]


def relu(input, propagate_nan, keep):
    assert keep in ("mask", "output")
    exact = input.double() if propagate_nan else input.double().masked_fill(input.isnan(), 0)
    return [Near(FIRST["relu"].value(TORCH, exact), input.dtype, 0)]


def reference(**call):
    return forward(**call)[:1]


def add_bias(x, bias):
    return binary.forward(x.to(bias.dtype), bias, "add")


# The ops with the most ways through them are drawn more often.
OPS = {
    "relu relu_": Op(draw_relu, relu),
    "add_bias add_bias_ add_bias.out": Op(partial(draw_public, act="identity"), bias_act),
    "activation activation_ activation.out": Op(draw_public, bias_act),
    "bias_act bias_act_ bias_act.out": Op(draw_public, bias_act),
    "gated": Op(partial(draw_public, gated=True), gated),
    "_bias_act": Op(draw_forward, forward, weight=5),
    "_bias_act_backward": Op(draw_backward, backward, weight=10),
    "_reference": Op(draw_forward, reference, stock=True),
    "_add_bias": Op(draw_add_bias, add_bias, stock=True),
}
EXAMPLES = {
    "bias_act": Example(
        lambda x, bias: torchops.bias_act(x, bias, "mish"),
        lambda x, bias: (x + bias) * F.softplus(x + bias).tanh(),
        ["ND", "D"],
    ),
    "gated": Example(
        lambda gate, up: torchops.gated(gate, up, "gelu_tanh"),
        lambda gate, up: F.gelu(gate, approximate="tanh") * up,
        ["ND", "ND"],
    ),
}
