"""`torchops.elementwise`, and the private ops behind it."""

import functools

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import torchops
from tests.support.catalogue import DTYPES
from tests.support.description import Example, Near, Op, near, near_sum
from tests.support.drawing import PerDevice


def formula(x, y, a):
    return x * torch.sigmoid(y * a)


fused_formula_op = torchops.elementwise(formula)


@functools.cache
def handle(device):
    op = torchops.elementwise(formula)
    op(*torch.ones(2, 1, device=device), 1.0)
    ((variant,),) = op._state[2].values()
    return variant.handle


def draw_call(draw):
    """All in float32, since each dtype would be another compilation."""
    x = draw.tensor(draw.shape(), torch.float32)
    y = draw.tensor(draw.broadcast_shape(x.shape), torch.float32)
    call = {
        "formula": PerDevice(handle),
        "inputs": [x, y],
        "numbers": [draw.choice([0.5, -2.0])] * 2,
    }
    call |= {"saved": [], "grads": [x], "stops": 0}
    return call | {"outputs": 1, "wanted": 0, "sides": 2, "kind": draw.randrange(4), "dtype": 2}


@functools.cache
def serial(device):
    """The number by which the helper ops know `formula`, as traced with both gradients."""
    seen = []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.extend(args[:1] if func.__name__ == "_elementwise_forward.default" else ())
            return func(*args, **kwargs or {})

    inputs = torch.ones(2, 1, device=device, requires_grad=True).unbind()
    with Spy():
        fused_formula_op(*inputs, 1.0)
    return seen[0]


def draw_pass(draw):
    call = draw_call(draw)
    x, y = call["inputs"]
    grad = draw.tensor(x.shape, x.dtype, like=x)
    backward = {"saved": [x, y], "grads": [grad], "shapes": [[*x.shape], [*y.shape]], "wanted": 3}
    return call | backward | {"formula": PerDevice(serial)}


def draw_new_formula(draw):
    inputs = [torch.empty(0, dtype=draw.choice(DTYPES)) for _ in range(draw.randint(1, 8))]
    outputs = [torch.empty(0, dtype=draw.choice(DTYPES)) for _ in range(draw.randint(1, 4))]
    call = {"name": "f", "inputs": inputs, "outputs": outputs, "in_float64": draw.chance(0.5)}
    call |= {name: draw.getrandbits(len(inputs)) for name in ("held", "nonlinear")}
    for name in ("shaped_by", "reaches"):
        call[name] = [draw.getrandbits(len(inputs)) for _ in outputs]
    call["made_from"] = [draw.getrandbits(len(outputs)) for _ in outputs]
    call["saved"] = draw.getrandbits(len(outputs)) if len(inputs) + len(outputs) <= 10 else 0
    return call | {"contiguous": draw.chance(0.5), "params": draw.randint(0, 4)}


def elementwise(formula_of_inputs, inputs, number):
    assert not torch.is_tensor(formula_of_inputs)
    x, y = inputs
    exact = formula(x.double(), y.double(), float(torch.tensor(number, dtype=torch.float32)))
    dtype = torch.result_type(x, y)
    return near(exact, dtype, x.double().abs())


def fused_formula(formula, inputs, numbers):
    return [elementwise(formula, inputs, numbers[0])]


def fused_backward(saved, grads, numbers, wanted):
    (grad,), a = grads, float(torch.tensor(numbers[0], dtype=torch.float32))
    if grad is None or not wanted & 3:
        return [None, None]
    x, y = (each.double().expand(grad.shape) for each in saved)
    g, gate = grad.double(), torch.sigmoid(y * a)
    terms = [(g * gate, g.abs()), (g * x * a * gate * (1 - gate), (g * x * a).abs())]
    sums = [
        near_sum(term, each.shape, torch.float32, torch.float32, size)
        for (term, size), each in zip(terms, saved, strict=True)
    ]
    return [total if wanted >> i & 1 else None for i, total in enumerate(sums)]


def formula_gradients(wanted, stops):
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


def new_formula(inputs, outputs, shaped_by, reaches, made_from, held, saved, nonlinear):
    assert len(outputs) == len(shaped_by) == len(reaches) == len(made_from)
    assert all(0 <= members < 2 ** len(outputs) for members in (*made_from, saved))
    assert all(
        0 <= members < 2 ** len(inputs) for members in (*shaped_by, *reaches, held, nonlinear)
    )
    return [Near(torch.zeros(0), torch.uint8, 0)]


def two_results(x, y):
    return formula(x, y, 0.5), torch.tanh(x + y)


fused_two_results = torchops.elementwise(two_results)

OPS = {
    "_elementwise": Op(draw_call, fused_formula, weight=2, may_decline=True),
    "_elementwise_forward": Op(draw_pass, fused_formula),
    "_elementwise_backward": Op(draw_pass, fused_backward, weight=1),
    "_formula_effects": Op(draw_call, effects),
    "_formula_kernel": Op(draw_call, kernel),
    "_formula_gradients": Op(draw_call, formula_gradients, stock=True),
    "_formula": Op(draw_new_formula, new_formula, blind=True),
}
EXAMPLES = {"two results": Example(fused_two_results, two_results, ["ND", "D"])}
COLUMN = "formula"
