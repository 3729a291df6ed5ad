import pytest
import torch
import torch.nn.functional as F

import torchops
from tests.support.bounds import assert_same
from tests.support.catalogue import FIRST, each_dtype, each_function, each_with_params
from tests.support.checks import check_call
from tests.support.layouts import strided_like
from tests.support.observing import launches, saved_by

pytestmark = pytest.mark.kernels


@each_function
@each_dtype
def test_every_function(device, row, dtype):
    gate = row.sample(9, 131, device=device, dtype=dtype)
    check_call(row, gate, up=torch.randn_like(gate))


@each_with_params
def test_tensor_parameters(device, row):
    gate = row.sample(40, 72, device=device)
    params = [p * (1 + 0.2 * torch.rand(72, device=device)) for p in row.params]
    check_call(row, gate, up=torch.randn_like(gate), params=params)


@pytest.mark.parametrize("act", ["silu", "gelu", "gelu_tanh", "mish", "sigmoid"])
@each_dtype
@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((5, 8), {}),
        ((3, 6840), {}),
        ((2, 9, 2 * 131), {"offset": 1}),
        ((3, 4096), {}),
        ((3, 4096), {"offset": 3}),
        ((17, 2 * 2731), {}),
        ((2, 3, 2 * 257), {"pads": [0, 1, 3]}),
        ((70, 256), {}),
        ((2,), {}),
        ((6, 5, 4), {"permutation": [2, 0, 1]}),
        ((0, 4), {}),
        ((4, 0), {}),
    ],
    ids=str,
)
def test_awkward_packed_halves(device, act, dtype, shape, layout):
    x = strided_like(torch.randn(shape).to(dtype), device, **layout)
    halves = x.tensor_split(2, dim=-1)
    grad = torch.randn(halves[0].shape).to(x)
    check_call(FIRST[act], halves[0], up=halves[1], grad=grad)

    x = x.detach().requires_grad_()
    packed, apart = torchops.gated(x, act=act), torchops.gated(*x.tensor_split(2, dim=-1), act)
    assert_same(packed.detach(), apart.detach())
    assert_same(*(torch.autograd.grad(out, x, grad)[0] for out in (packed, apart)))


@pytest.mark.parametrize("other", [torch.float32, torch.float16, torch.float64], ids=str)
def test_gate_and_up_promote(device, other):
    gate, up = torch.randn(2, 7, 33, device=device)
    check_call(FIRST["silu"], gate.bfloat16(), up=up.to(other))


def test_known_values(device):
    def tensor(values, dtype=torch.float16):
        return torch.tensor(values, dtype=dtype, device=device)

    assert torchops.gated(tensor([2]), tensor([5])).item() == 8.8046875  # rounded once
    expected = tensor([[2.9242, 8.8080, 17.1463]], torch.float32)
    actual = torchops.gated(tensor([[1, 2, 3, 4, 5, 6]], torch.float32))
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)
    for width in (8, 6840):
        assert (torchops.gated(tensor([[1] * width] * 3)) == tensor(0.731)).all()


def test_glu_activates_the_other_half(device):
    x = torch.randn(3, 8, device=device)
    torch.testing.assert_close(torchops.gated(x.roll(4, -1), act="sigmoid"), F.glu(x))


@pytest.mark.parametrize("act", ["silu", "relu", "identity"])
@pytest.mark.parametrize("packed", [False, True])
def test_one_pass_each_way_that_holds_only_the_inputs(device, act, packed):
    x = torch.randn(20, 256, device=device, requires_grad=True)
    inputs, grad = (x,) if packed else x.chunk(2, -1), torch.randn(20, 128, device=device)
    _, saved = saved_by(lambda: torchops.gated(*inputs, act=act))
    assert [t.data_ptr() for t in saved] == [t.data_ptr() for t in inputs]

    loops, stock = launches(
        lambda: torch.autograd.grad(torchops.gated(*inputs, act=act), inputs, grad)
    )
    assert len(loops) == 2
    assert all("empty" in name or name[6:] in ("narrow", "slice", "as_strided") for name in stock)


@pytest.mark.parametrize("needed", range(3))
def test_each_gradient_alone(device, needed):
    gate, up, a = inputs = [torch.randn(4, 5, device=device) for _ in range(3)]
    inputs[needed].requires_grad_()
    results = torchops.gated(gate, up, "swish", a), gate * (a * gate).sigmoid() * up
    torch.testing.assert_close(*(torch.autograd.grad(r.sum(), inputs[needed]) for r in results))
