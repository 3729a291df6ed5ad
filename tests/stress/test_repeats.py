"""A forward and its backward give the same bits every time, wherever their memory lies."""

import pytest
import torch

import torchops
from tests.support.published_formulas import snake

pytestmark = pytest.mark.stress

# Each is large enough for its sums to be split between tasks: shape, and the step of the last axis.
LAYOUTS = {
    "flat": ((1, 1, 400_003), 1),
    "rows": ((1500, 264, 1), 1),
    "planes": ((9, 5, 9000), 1),
    "strided": ((150, 20, 131), 2),
}

FUNCTIONS = {
    "relu": lambda x, side: torchops.bias_act(x, side),
    "gelu": lambda x, side: torchops.bias_act(x, side, "gelu"),
    "parameter": lambda x, side: torchops.gated(x, x, "swish", side),
    "binary": lambda x, side: torchops.binary(x, side, "mul"),
    "formula": torchops.elementwise(snake),
}


@pytest.mark.parametrize("loop", LAYOUTS)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_same_bits_every_time(device, stress, name, loop):
    (*shape, last), step = LAYOUTS[loop]
    dtype = torch.bfloat16 if name == "gelu" else torch.float32
    x, grad = torch.randn(2, *shape, last * step, device=device).to(dtype)[..., ::step]
    leaves = x.requires_grad_(), torch.randn(shape[1], 1, device=device, requires_grad=True)

    def bits():
        out = FUNCTIONS[name](*leaves)
        results = out.detach(), *torch.autograd.grad(out, leaves, grad)
        return torch.cat([result.flatten().view(torch.uint8) for result in results])

    expected, threads, held = bits(), torch.get_num_threads(), []
    try:
        for repeat in range(100 if stress else 4):
            torch.set_num_threads(1 + repeat % 3)
            # The results move to other addresses, where other values were.
            held = [*held[-2:], torch.full((x.numel() + repeat,), torch.nan, device=device)]
            assert torch.equal(bits(), expected), f"repeat {repeat}"
    finally:
        torch.set_num_threads(threads)
