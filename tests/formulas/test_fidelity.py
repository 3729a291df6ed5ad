"""A formula gives what its plain function gives, or refuses: comparisons, integers and results."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import torchops
from tests.support.bounds import assert_same
from tests.support.observing import launches
from tests.support.published_formulas import lstm_cell, samples


def comparisons(x, a):
    tests = [x == 0.1, x > 0.3, x <= a, a != x, x * 0.5 >= 0.05, x.clamp(max=0.1) == 0.1]
    tests += [x == torch.tensor(0.3, dtype=torch.float64)]
    kinks = [F.hardshrink(x, a), F.threshold(x, a, -1), F.hardtanh(x, -a, a), x.clamp(max=0.3)]
    return (
        sum(test * 2.0**i for i, test in enumerate(tests)).to(x.dtype),
        *kinks[:2],
        kinks[2] * 0 + kinks[3],
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_number_is_compared_in_16_bits_as_in_pytorch(device, dtype):
    x = torch.tensor([0.1, 0.2, 0.3, 0.35, -0.3], dtype=dtype, device=device, requires_grad=True)
    op = torchops.elementwise(comparisons)
    for a in (0.1, 0.3, 0.35):
        found, wanted = op(x, a), comparisons(x, a)
        torch.testing.assert_close(found, wanted, rtol=0, atol=0)
        grads = [torch.full_like(x, 2**i) for i in range(3)]
        assert_same(*(torch.autograd.grad(ys[1:], x, grads)[0] for ys in (found, wanted)))


def wrapping(x):
    n = x.int()
    narrow = n.to(torch.uint8) + 200, x.to(torch.int8) * 3, n.short() - 7
    return *(each.float() for each in narrow), ((n * 65536 + 2**31 - 1) % 1000).float()


def large(x):
    n = x.long()
    hashed = (n.clamp(-(2**22), 2**22) * 1103515245 + 12345) % 2147483648 % 1000
    from_mask = (x > 0) * 16777217 % 2 + (n + 1 == 16777217)
    return hashed.float(), from_mask.float(), (n // 7 - 3).clamp(-99, 99).float(), (n + 1).double()


@pytest.mark.parametrize("fn", [wrapping, large])
def test_integer_arithmetic_is_exact_and_wraps(device, fn):
    x = torch.tensor([16000001.0, 16777216, 70000, 300, 127, -0.5, -1, -200, -2e9], device=device)
    torch.testing.assert_close(torchops.elementwise(fn)(x), fn(x), rtol=0, atol=0)


def test_a_cast_that_overflows_does_as_the_device_does(device):
    def fn(x):
        return x.int().double(), x.long().float()

    x = torch.tensor([3e9, -3e9, 1e19, torch.inf, -torch.inf, torch.nan], device=device)
    torch.testing.assert_close(torchops.elementwise(fn)(x), fn(x), rtol=0, atol=0)


def test_a_differentiable_backward_has_the_divisor_of_an_integer(device):
    x, s = (
        torch.randn(3, 4, device=device, requires_grad=True),
        torch.full((4,), 3.0, device=device),
    )
    y = torchops.elementwise(lambda x, s: x + 7 // (s.int() - 1) + 7 // s.long())(x, s)
    assert_same(torch.autograd.grad(y.square().sum(), x, create_graph=True)[0], 2 * (x + 3 + 2))


def chain(x, w):
    a = x * w
    b = a.sin() * w
    return torch.tanh(b + a), a, b


def hooked(c, a, b, leaves):
    a.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
    b.register_hook(torch.neg)
    return torch.autograd.grad(a.sum() + c.square().sum(), leaves)


def retained(c, a, b, leaves):
    a.retain_grad()
    (a + b * c).sum().backward(inputs=[a, *leaves])
    return a.grad


def compiled(c, a, b, leaves):
    torch.compiler.reset()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        return hooked(c, a, b, leaves)


WATCHERS = {
    "nobody": lambda c, a, b, leaves: torch.autograd.grad((a + b * c).sum(), leaves),
    "hooks": hooked,
    "retain_grad": retained,
    "grad": lambda c, a, b, leaves: torch.autograd.grad(c.sum(), (a, b)),
    "compiled autograd": compiled,
}
fused_chain = torchops.elementwise(chain)


@pytest.mark.slow
@pytest.mark.parametrize("watcher", WATCHERS)
@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_result_gets_the_gradient_of_those_made_from_it(device, watcher, checkpointed):
    leaves = samples([(4, 9), (9,)], device, torch.float64)
    found, wanted = (
        WATCHERS[watcher](
            *(checkpoint(f, *leaves, use_reentrant=False) if checkpointed else f(*leaves)), leaves
        )
        for f in (fused_chain, chain)
    )
    torch.testing.assert_close(found, wanted)


def test_a_second_derivative_in_such_a_result_is_refused(device):
    leaves = samples([(4, 9), (9,)], device, torch.float64)
    assert torch.autograd.gradgradcheck(fused_chain, leaves, fast_mode=True)
    c, a, _ = fused_chain(*leaves)
    with pytest.raises(RuntimeError, match="a result that another is made from"):
        torch.autograd.grad(c.sum(), a, create_graph=True)


def test_such_results_share_one_backward_kernel_unless_they_are_watched(device):
    inputs = samples([(6, 40)] * 5, device)
    hidden, cell = torchops.elementwise(lstm_cell)(*inputs)
    grads = [torch.ones_like(cell)] * 2
    loops, stock = launches(lambda: torch.autograd.grad((hidden, cell), inputs, grads))
    assert loops == ["flat"]
    assert not stock & {"aten::add", "aten::add_", "aten::mul"}


def test_a_result_that_repeats_another_or_an_input_is_that_tensor(device):
    def fn(x):
        y = x * x
        return y, x, y

    x = torch.randn(3, device=device, requires_grad=True)
    first, second, third = torchops.elementwise(fn)(x)
    assert first is third
    assert second is x
    assert_same(torch.autograd.grad((first + third).sum(), x)[0], 4 * x.detach())


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: (x * 5.0).contiguous(),
        lambda x: x.contiguous() * 5.0,
        lambda x: (x * 5.0).clone(memory_format=torch.contiguous_format),
        lambda x: x.contiguous(),
    ],
)
def test_a_contiguous_result_is_contiguous(device, fn):
    x = torch.randn(3, 4, device=device).t()
    result = torchops.elementwise(fn)(x)
    assert result.is_contiguous()
    assert_same(result, fn(x))


def test_another_layout_is_refused():
    op = torchops.elementwise(lambda x: x.contiguous(memory_format=torch.channels_last))
    with pytest.raises(RuntimeError, match=r"asks for torch\.channels_last"):
        op(torch.ones(2, 3, 4, 5))


class Clip(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: grad.clamp(-1, 1))


def test_a_backward_that_is_not_linear_has_no_second_derivative(device):
    x = torch.tensor([0.4, 0.9], device=device, requires_grad=True)
    y = torchops.elementwise(lambda x: Clip.apply(x) ** 2)(x)
    with pytest.raises(RuntimeError, match=r"not linear.*create_graph"):
        torch.autograd.grad(y.sum(), x, create_graph=True)
    assert_same(torch.autograd.grad(y.sum(), x)[0], [0.8, 1])


def test_the_limit_on_operations_covers_a_custom_backward():
    class Endless(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, grad: sum(grad.sin() for _ in range(10**9)))

    with pytest.raises(RuntimeError, match="more than 2,000 operations"):
        torchops.elementwise(lambda x: Endless.apply(x))(torch.ones(3, requires_grad=True))
