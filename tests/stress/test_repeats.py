"""A forward and its backward give the same bits every time, wherever their memory lies."""

import pytest
import torch

import torchops
from tests.support.description import as_tuple
from tests.support.ops import EVERY_EXAMPLE
from tests.support.published_formulas import snake
from tests.support.threads import threads

pytestmark = pytest.mark.stress

# Each is large enough for its sums to be split between tasks: shape, and the step of the last axis.
LAYOUTS = {
    "flat": ((1, 1, 400_003), 1),
    "rows": ((1500, 264, 1), 1),
    "planes": ((9, 5, 9000), 1),
    "strided": ((150, 20, 131), 2),
}

FUNCTIONS = {
    "relu": lambda x, operand: torchops.bias_act(x, operand),
    "gelu": lambda x, operand: torchops.bias_act(x, operand, "gelu"),
    "parameter": lambda x, operand: torchops.gated(x, x, "swish", operand),
    "binary": lambda x, operand: torchops.binary(x, operand, "mul"),
    "formula": torchops.elementwise(snake),
}


def assert_repeats(function, leaves, grads, stress):
    def bits():
        outputs = as_tuple(function(*leaves))
        results = *outputs, *torch.autograd.grad(outputs, leaves, grads)
        return torch.cat([result.detach().flatten().view(torch.uint8) for result in results])

    x = leaves[0]
    expected, fillers = bits(), []
    for repeat in range(100 if stress else 4):
        with threads(1 + repeat % 3):
            # The results move to other addresses, where other values were.
            fillers = [*fillers[-2:], torch.full((x.numel() + repeat,), torch.nan, device=x.device)]
            assert torch.equal(bits(), expected), f"repeat {repeat}"


@pytest.mark.parametrize("loop", LAYOUTS)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_same_bits_every_time(device, stress, name, loop):
    (*shape, last), step = LAYOUTS[loop]
    dtype = torch.bfloat16 if name == "gelu" else torch.float32
    x, grad = torch.randn(2, *shape, last * step, device=device).to(dtype)[..., ::step]
    leaves = x.requires_grad_(), torch.randn(shape[1], 1, device=device, requires_grad=True)
    assert_repeats(FUNCTIONS[name], leaves, [grad], stress)


@pytest.mark.parametrize(("rows", "width"), [(1500, 264), (9, 45_002)], ids=["tall", "wide"])
@pytest.mark.parametrize("name", EVERY_EXAMPLE)
def test_an_example_gives_the_same_bits_every_time(device, stress, name, rows, width):
    example = EVERY_EXAMPLE[name]
    leaves = [torch.randn(s, device=device, requires_grad=True) for s in example.sized(rows, width)]
    grads = [*map(torch.randn_like, as_tuple(example.stock(*leaves)))]
    assert_repeats(example.ours, leaves, grads, stress)
