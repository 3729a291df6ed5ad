"""Draws a valid call of each op in torch.ops.torchops, and ways to spoil it.

Arguments are CPU tensors, by their names in the schema. test_random_calls.py moves them.
"""

import functools
import math
import random
from collections.abc import Callable
from dataclasses import dataclass

import torch

import torchops
from tests.support.answers import CONSTANT, TWO_VALUED, formula, result_of
from tests.support.catalogue import DTYPES, FIRST, INF, ROWS

BYTES = [torch.int8, torch.uint8]
ANY_DTYPE = [*DTYPES, *BYTES, torch.bool, torch.int32, torch.int64, torch.complex64]
OPERATIONS = ["add", "sub", "mul", "div", "maximum", "minimum", "pow"]
SIZES = [*range(1, 10), 1, 2, 3, 16, 31, 32, 33, 49, 64, 130, 256, 515, 1024, 4099]
# Stands for the handle of `formula`, which differs by device.
HANDLE = object()


@functools.cache
def handle(device):
    op = torchops.elementwise(formula)
    op(*torch.ones(2, 1, device=device), 1.0)
    ((variant,),) = op._state[2].values()
    return variant.handle


class Draw(random.Random):
    def chance(self, probability):
        return self.random() < probability

    def shape(self):
        rank = self.choice([0, 1, 1, 2, 2, 2, 2, 3, 3, 3, 4, 4, 5, 6, 11, 40])
        shape, most = [], 40_000 if self.chance(0.05) else 2000
        for _ in range(rank):
            size = self.choice(SIZES if rank < 10 else [1, 2])
            shape.insert(0, size if math.prod(shape) * size <= most else 1)
        if rank and self.chance(0.04):
            shape[self.randrange(rank)] = 0
        return shape

    def order(self, rank):
        return self.sample(range(rank), rank) if self.chance(0.4) else list(range(rank))

    def tensor(self, shape, dtype, values=torch.randn, like=None, writable=False):
        """Half are dense, and most of those in the order of `like`, as the fast loops need."""
        kinds = ["dense"] * 5 + ["offset", "padded", "stepped", "expanded", "overlapping"]
        kind = self.choice(kinds[:-2] if writable else kinds)
        order = self.order(len(shape))
        if like is not None and self.chance(0.8):
            order = sorted(range(len(shape)), key=lambda axis: -like.stride(axis))
        strides, span, odd = [0] * len(shape), 1, self.randrange(len(shape) or 1)
        for axis in reversed(order):
            strides[axis] = span * (2 if kind == "stepped" and axis == odd else 1)
            span = strides[axis] * max(shape[axis], 1)
            span += self.choice([1, 8]) if kind == "padded" and axis == odd else 0
            if kind in ("expanded", "overlapping") and self.chance(0.5):
                strides[axis] = 0 if kind == "expanded" else self.randint(1, 3)
        offset = 0 if kind == "dense" else self.choice([0, 1, 3, 8])
        last = sum((max(size, 1) - 1) * step for size, step in zip(shape, strides, strict=True))
        return cast(values(offset + last + 1), dtype).as_strided(shape, strides, offset)

    def side_shape(self, shape, dim=None):
        if dim is None:
            return [self.choice([size, size, 1]) for size in shape[self.randint(0, len(shape)) :]]
        length = shape[dim] if self.chance(0.9) else 1
        return [1] * self.randint(0, 1) + [length] + [1] * self.randint(0, 2)

    def destination(self, like, dtype):
        if like.dtype == dtype and like.is_contiguous() and self.chance(0.2):
            return like
        return self.tensor(like.shape, dtype, like=like, writable=True)


def cast(values, dtype):
    whole = not dtype.is_floating_point and not dtype.is_complex
    return (values.nan_to_num(0) * 9).long().to(dtype) if whole else values.to(dtype)


def from_among(values):
    return lambda count: values.flatten()[torch.randint(values.numel(), (count,))]


def away_from_zero(count):
    return torch.empty(count).uniform_(0.3, 3) * torch.randn(count).sign()


def terms(draw, *, gated=False, adds=True, act=None, floats=False, in_place=False):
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

    def side(values, dtypes=DTYPES):
        return draw.tensor(draw.side_shape(shape, dim), draw.choice(dtypes), values)

    def addend(count):  # keeps the sum in the function's domain
        return torch.randn(count) * (1 if gated or row.domain == (-INF, INF) else 0.01)

    call = dict.fromkeys(["bias", "other", "first", "second"])
    if act == "identity" or (adds and not gated and draw.chance(0.7)):
        call["bias"] = side(addend, ANY_DTYPE[:-1] if dtype in BYTES else DTYPES)
    if not packed and (gated or (adds and draw.chance(0.3))):
        own = draw.choice(DTYPES) if dtype in DTYPES and draw.chance(0.3) else dtype
        call["other"] = draw.tensor(shape, own, addend, like=x)
    for name, value in zip(("first", "second"), row.params, strict=False):
        if draw.chance(0.3):
            call[name] = side(from_among(value * torch.tensor([0.5, 1, 2])))
    return call | {"x": x, "dim": dim, "gated": gated, "act": row.act, "params": [*row.params]}


def result_like(call):
    x, other = call["x"], call["other"]
    if other is None:
        return x[..., : x.size(-1) // 2] if call["gated"] else x
    return x.to(torch.promote_types(x.dtype, other.dtype))


def is_simple(call):
    return not call["gated"] and call["first"] is None and call["second"] is None


def public(draw, names, in_place, **options):
    call = terms(draw, adds="residual" in names, in_place=in_place, **options)
    like = result_like(call)
    if "out" in names or ("into" in names and draw.chance(0.5)):
        call["out"] = call["into"] = draw.destination(like, like.dtype)
    call |= {"gate": call["x"], "residual": call["other"], "up": call["other"]}
    return call | {"keep": draw.choice(["mask", "output"]), "accumulate": draw.chance(0.5)}


def relu(draw, names, in_place):
    def values(count):
        return torch.randn(count).masked_fill(torch.rand(count) < 0.05, math.nan)

    dtype = draw.choice([*DTYPES, *DTYPES, torch.int8, torch.int64])
    x = draw.tensor(draw.shape(), dtype, values, writable=in_place)
    return {"input": x, "propagate_nan": draw.chance(0.5), "keep": draw.choice(["mask", "output"])}


def forward(draw, names, in_place):
    call = terms(draw, gated=draw.chance(0.2))
    like = result_like(call)
    onto = draw.tensor(like.shape, like.dtype, like=like) if draw.chance(0.2) else None
    if "keep" not in names and call["dim"] is not None:
        call["dim"] %= like.dim()
    keeps = not (call["act"] in CONSTANT or call["gated"]) and draw.chance(0.7)
    return call | {"onto": onto, "keep": keeps and onto is None and like.dtype in DTYPES}


def backward(draw, names, in_place):
    call = terms(draw, gated=draw.chance(0.2), floats=True)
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


def pair(draw, names, in_place, number=None):
    op, shape, dtype = draw.choice(OPERATIONS), draw.shape(), draw.choice(DTYPES)
    number = draw.chance(0.2) if number is None else number

    def operand(values):
        own = shape if draw.chance(0.6) else draw.side_shape(shape)
        return draw.tensor(own, dtype if draw.chance(0.7) else draw.choice(DTYPES), values)

    x = operand(lambda count: away_from_zero(count).abs() if op == "pow" else torch.randn(count))
    y = draw.choice([2.0, -0.75, 3]) if number else operand(away_from_zero)
    shape, dtype = result_of(x, y)
    like = x.expand(shape)
    call = {"x": x, "y": y, "op": op, "accumulate": draw.chance(0.5), "onto": None}
    if "number" in names:
        call |= {"y": None, "number": float(y)} if number else {"number": 0.0}
    if "out" in names or ("into" in names and draw.chance(0.5)):
        call["out"] = call["into"] = draw.destination(like, dtype)
    if "onto" in names and draw.chance(0.3):
        call["onto"] = draw.tensor(shape, dtype, like=like)
    if "grad" in names:
        call["grad"] = draw.tensor(shape, dtype, like=like)
        for name in "xy":
            given = call[name]
            call[f"{name}_shape"] = [] if given is None else [*given.shape]
            call[f"{name}_dtype"] = given.dtype if given is not None and draw.chance(0.8) else None
            call[name] = None if op in ("add", "sub") and draw.chance(0.5) else given
    return call


def fill(draw, names, in_place, number):
    x = draw.tensor(draw.shape(), draw.choice(DTYPES), writable=True)
    if number:
        return {"x": x, "value": draw.choice([0, -2.5, True, math.nan, INF])}
    if x.numel() and draw.chance(0.2):
        return {"x": x, "value": x[(-1,) * x.dim()]}
    return {"x": x, "value": draw.tensor([], draw.choice(ANY_DTYPE[:-1]))}


def of_formula(draw, names, in_place):
    """All in float32, since each dtype would be another compilation."""
    x = draw.tensor(draw.shape(), torch.float32)
    y = draw.tensor(draw.side_shape(x.shape), torch.float32)
    call = {"formula": HANDLE, "inputs": [x, y], "numbers": [draw.choice([0.5, -2.0])] * 2}
    call |= {"saved": [], "grads": [x], "stops": 0}
    return call | {"outputs": 1, "wanted": 0, "sides": 2, "kind": draw.randrange(4), "dtype": 2}


def new_formula(draw, names, in_place):
    inputs = [torch.empty(0, dtype=draw.choice(DTYPES)) for _ in range(draw.randint(1, 8))]
    outputs = [torch.empty(0, dtype=draw.choice(DTYPES)) for _ in range(draw.randint(1, 4))]
    call = {"name": "f", "inputs": inputs, "outputs": outputs, "in_float64": draw.chance(0.5)}
    call |= {name: draw.getrandbits(len(inputs)) for name in ("held", "nonlinear")}
    for name in ("shaped_by", "reaches"):
        call[name] = [draw.getrandbits(len(inputs)) for _ in outputs]
    call["made_from"] = [draw.getrandbits(len(outputs)) for _ in outputs]
    call["saved"] = draw.getrandbits(len(outputs)) if len(inputs) + len(outputs) <= 10 else 0
    return call | {"contiguous": draw.chance(0.5), "params": draw.randint(0, 4)}


def plain(draw, names, in_place):
    """For the ops that run no loop of their own."""
    x = draw.tensor(draw.shape(), draw.choice(DTYPES))
    bias = draw.tensor(draw.side_shape(x.shape), draw.choice(DTYPES))
    return {"x": x, "bias": bias, "wrapper": bias, "inside": x, "inputs": [x, bias]}


def gradients(draw, names, in_place):
    x = draw.tensor(draw.shape(), draw.choice(DTYPES))
    leaf = Odd(x, "needs a gradient")
    incoming = draw.tensor(x.shape, x.dtype)
    return {"roots": [leaf], "leaves": [leaf], "incoming": [incoming], "create_graph": False}


def _each(draw_call, names, **options):
    return dict.fromkeys(names.split(), functools.partial(draw_call, **options))


DRAWS: dict[str, Callable] = {
    **_each(relu, "relu relu_ _check.relu"),
    **_each(public, "add_bias add_bias_ add_bias.out _check.add_bias", act="identity"),
    **_each(public, "activation activation_ activation.out _check.activation"),
    **_each(public, "bias_act bias_act_ bias_act.out _check.bias_act"),
    **_each(public, "gated _check.gated", gated=True),
    **_each(pair, "binary binary.out _check.binary", number=False),
    **_each(pair, "binary.Scalar binary.Scalar_out _check.binary_number", number=True),
    **_each(pair, "_binary _binary_backward _binary_reference"),
    **_each(fill, "fill_ _check.fill_number", number=True),
    **_each(fill, "fill_.Tensor _check.fill", number=False),
    **_each(forward, "_bias_act _reference"),
    **_each(backward, "_bias_act_backward"),
    **_each(of_formula, "_elementwise _formula_effects _formula_kernel _formula_gradients"),
    **_each(new_formula, "_formula"),
    **_each(plain, "_add_bias _awaited _can_fuse _unwrapped"),
    **_each(gradients, "_gradients"),
}
# The ops with the most ways through them are drawn more often.
_BUSY = {"_bias_act_backward": 10, "_bias_act": 5, "_binary_backward": 4, "_elementwise": 2}
WEIGHTS = [_BUSY.get(name, 0.4 if name[0] == "_" else 1.5) for name in DRAWS]
# These hand their arguments to stock ops unchecked: the public ops have checked them.
STOCK = ("_reference", "_binary_reference", "_add_bias", "_gradients", "_formula_gradients")


@dataclass(eq=False)
class Odd:
    """A tensor that becomes `how` on the device."""

    tensor: torch.Tensor
    how: str


WITHOUT_MEMORY = ("freed", "shrunken")
_ODDITIES = ("sparse", "meta", "on the CPU", "negated", "inference", "needs a gradient")
_INTEGERS = [-1, 0, 1, 2, 3, 5, -7, 64, 2**31, 2**32, -(2**31), 2**63 - 1, -(2**63)]
_NUMBERS = [math.nan, INF, -INF, 0.0, 1e300]


def _spoiled_tensor(draw, x, others, stock):
    way = draw.choice(["dtype", "shape", "shape", "alias", "expanded", "odd", "odd", "none"])
    if way == "dtype":
        dtype = draw.choice(ANY_DTYPE)
        return x.to(dtype) if x.is_floating_point() and dtype in DTYPES else cast(x.float(), dtype)
    if way == "shape":
        values = from_among(x.float()) if x.numel() else torch.ones
        return draw.tensor(_spoiled_list(draw, [*x.shape], [0, 1, 2, 3]), x.dtype, values)
    if way == "alias" and others:
        other = draw.choice(others)
        room = other.untyped_storage().nbytes() // other.element_size() - x.numel()
        flat = other.as_strided([x.numel()], [1], draw.randint(0, room)) if room >= 0 else None
        return other if flat is None or draw.chance(0.3) else flat.view(x.shape)
    if way == "expanded" and x.dim():
        return x.narrow(-1, 0, min(x.size(-1), 1)).expand(x.shape)
    if way == "odd":
        return Odd(x, draw.choice(_ODDITIES if stock else _ODDITIES + 2 * WITHOUT_MEMORY))
    return None


def _spoiled_list(draw, values, extras):
    at = draw.randint(0, len(values))
    way = draw.choice(["insert", "replace", "replace", "remove", "shuffle"])
    if way == "shuffle":
        return draw.sample(values, len(values))
    added = [] if way == "remove" else [draw.choice(extras)]
    return values[:at] + added + values[at + (way != "insert") :]


def spoil(draw, name, argument, call):
    """Replaces one argument. The call may yet be valid."""
    kind, value = str(argument.real_type).removeprefix("Optional["), call[argument.name]
    tensors = [each for each in call.values() if torch.is_tensor(each)]
    if value is not None and draw.chance(0.05):
        return draw.choice([None, "text", 1j])
    if kind.startswith("Tensor"):
        if not torch.is_tensor(value):
            value = draw.choice(tensors or [torch.ones(3)])
        return _spoiled_tensor(draw, value, tensors, name in STOCK)
    values = value if isinstance(value, list) else []
    if kind.startswith("List[Tensor"):
        like = draw.choice([each for each in values if torch.is_tensor(each)] or [torch.ones(3)])
        values = _spoiled_list(draw, values, [_spoiled_tensor(draw, like, [], name in STOCK)])
        # PyTorch refuses a list with None in it, and prints it, which a freed tensor would crash.
        has_none = any(each is None for each in values)
        return [each.tensor if has_none and isinstance(each, Odd) else each for each in values]
    if kind.startswith("List"):
        return _spoiled_list(draw, values, _NUMBERS if "float" in kind else _INTEGERS)
    choices = {
        "int": _INTEGERS,
        "bool": [not value],
        "float": _NUMBERS,
        "number": [*_NUMBERS, 2**63 - 1],
        "str": ["", "gleu", "_", "\0", "é" * 99, "relu\0", "_fill", "_relu_dropping_nan"],
        "ScalarType": [*ANY_DTYPE, torch.qint8, None],
    }
    return draw.choice(choices[kind.rstrip("]")])


def find_op(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.torchops, packet), overload or "default")


def draw_call(seed):
    """The op's name, its arguments, and the names of those that were spoiled."""
    draw = Draw(seed)
    torch.default_generator.manual_seed(seed)
    (name,) = draw.choices([*DRAWS], WEIGHTS)
    arguments = find_op(name)._schema.arguments
    drawn = DRAWS[name](draw, [each.name for each in arguments], name.endswith("_"))
    if name.startswith(("_check.relu", "_check.gated", "_check.fill")):  # which have no `out`
        arguments = [each for each in arguments if each.name != "into"]
    call = {each.name: drawn.get(each.name, each.default_value) for each in arguments}
    # A tensor can be wrong in more ways.
    weights = [3 if "Tensor" in str(each.type) else 1 for each in arguments]
    spoiled = draw.choices(arguments, weights, k=draw.choice([0, 0, 0, 1, 1, 2]))
    for argument in spoiled:
        call[argument.name] = spoil(draw, name, argument, call)
    return name, call, [argument.name for argument in spoiled]
