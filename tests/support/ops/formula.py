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
        "arguments": [x, y],
        "views": [],
        "numbers": [draw.choice([0.5, -2.0])] * 2,
    }
    call |= {"saved": [], "grads": [x], "stops": 0, "pairs": 0}
    return call | {"outputs": 1, "wanted": 0, "broadcast": 2, "kind": draw.randrange(4), "dtype": 2}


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
    inputs = [torch.empty(0, dtype=draw.choice(DTYPES)) for _ in range(draw.randint(1, 20))]
    outputs = [torch.empty(0, dtype=draw.choice(DTYPES)) for _ in range(draw.randint(1, 4))]
    call = {"name": "f", "inputs": inputs, "outputs": outputs, "in_float64": draw.chance(0.5)}
    call |= {"arguments": 3, "names": ["x"] * len(inputs), "sources": [2] * len(inputs)}
    call |= {name: draw.getrandbits(len(inputs)) for name in ("saved_inputs", "nonlinear")}
    for name in ("shaped_by", "reaches"):
        call[name] = [draw.getrandbits(len(inputs)) for _ in outputs]
    call["made_from"] = [draw.getrandbits(len(outputs)) for _ in outputs]
    call |= {"saved_outputs": draw.getrandbits(len(outputs)), "written": [0], "read_later": [0]}
    return call | {"contiguous": draw.chance(0.5), "params": draw.randint(0, 4)}


def draw_list(draw):
    """The formula writes to no argument. tests/formulas has those that do."""
    call, members = draw_call(draw), draw.randint(1, 3)
    return {
        "formulas": [call["formula"]],
        "numbers": [call["numbers"]],
        "views": [[]],
        "kinds": [0] * members,
        "arguments": call["arguments"] * members,
    }


def fused_list(formulas, numbers, views, kinds, arguments):
    def check_members(results):
        for i, (kind, result) in enumerate(zip(kinds, results[1], strict=True)):
            if views[kind]:  # spoiled into a valid view, which tests/formulas has the answers for
                continue
            elementwise(formulas[kind], arguments[2 * i : 2 * i + 2], numbers[kind][0]).check(
                result
            )

    return [True, check_members]


def elementwise(formula_of_inputs, inputs, number):
    assert not torch.is_tensor(formula_of_inputs)
    x, y = inputs
    exact = formula(x.double(), y.double(), float(torch.tensor(number, dtype=torch.float32)))
    dtype = torch.result_type(x, y)
    return near(exact, dtype, x.double().abs())


def fused_formula(formula, arguments, numbers):
    return [elementwise(formula, arguments, numbers[0])]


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


def kernel(formula, outputs, wanted, broadcast, kind, dtype):
    assert (outputs, wanted, dtype) == (1, 0, 2)
    assert broadcast in range(4)
    assert kind in range(6)

    def check_address(results):
        assert results[0] > 0

    return [check_address]


def new_formula(inputs, outputs, shaped_by, reaches, made_from, sources, arguments, saved_outputs):
    assert len(outputs) == len(shaped_by) == len(reaches) == len(made_from)
    assert all(0 <= members < 2 ** len(outputs) for members in (*made_from, saved_outputs))
    assert all(0 <= members < 2 ** len(inputs) for members in (*shaped_by, *reaches))
    assert len(sources) == len(inputs)
    assert all(source in range(arguments) for source in sources)
    return [Near(torch.zeros(0), torch.uint8, 0)]


def two_results(x, y):
    return formula(x, y, 0.5), torch.tanh(x + y)


def of_views(x, y):
    return formula(x, y, 0.5) * y[-1:] + y.chunk(2)[0][0]


fused_two_results = torchops.elementwise(two_results)

OPS = {
    "_elementwise": Op(draw_call, fused_formula, weight=2, may_decline=True),
    "_elementwise_foreach": Op(draw_list, fused_list, may_decline=True),
    "_elementwise_forward": Op(draw_pass, fused_formula),
    "_elementwise_backward": Op(draw_pass, fused_backward, weight=1),
    "_formula_effects": Op(draw_call, effects),
    "_formula_kernel": Op(draw_call, kernel),
    "_formula_gradients": Op(draw_call, formula_gradients, stock=True),
    "_formula": Op(draw_new_formula, new_formula, blind=True),
}
EXAMPLES = {
    "two results": Example(fused_two_results, two_results, ["ND", "D"]),
    "views": Example(torchops.elementwise(of_views), of_views, ["ND", "D"]),
}
COLUMN = "formula"
