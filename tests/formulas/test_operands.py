"""What `torchops.elementwise` computes, for every kind of operand."""

import math

import pytest
import torch
import torch.nn.functional as F

import torchops
from tests.support.bounds import assert_same
from tests.support.catalogue import each_dtype
from tests.support.layouts import AWKWARD, each_awkward, strided_like
from tests.support.observing import launches
from tests.support.published_formulas import (
    PUBLISHED,
    X,
    check_formula,
    film,
    lstm_cell,
    quantise,
    samples,
    snake,
)
from tests.support.threads import threads

fused_snake = torchops.elementwise(snake)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("fn", PUBLISHED, ids=lambda fn: fn.__name__)
def test_published_formulas(device, fn, dtype):
    inputs = samples(PUBLISHED[fn], device, dtype)
    if (
        fn is quantise and dtype == torch.float32
    ):  # so that no quotient is within a rounding of a tie
        inputs = [x.detach().bfloat16().float().requires_grad_() for x in inputs]
    check_formula(fn, *inputs)


@pytest.mark.kernels
@each_awkward
@each_dtype
def test_awkward_shapes(device, name, dtype):
    shape, dim, layout = AWKWARD[name]
    x = strided_like(torch.randn(shape).to(dtype), device, **layout).requires_grad_()
    alpha = torch.rand(shape[dim], *[1] * (len(shape) - 1 - dim)) + 0.5
    (y,) = check_formula(snake, x, alpha.to(x).requires_grad_(), op=fused_snake)
    if x.numel() > 1:
        assert y.stride() == torch.empty_like(x).stride()


@pytest.mark.parametrize(
    "shapes",
    [
        [(4, 70, 48), (4, 1, 48), (48,)],
        [(2, 3, 600, 264), (3, 1, 264), (2, 1, 1, 264)],
        [(4, 6, 33, 33), (4, 6, 1, 1), (33, 1)],
        [(3, 4, 5, 6, 7), (3, 1, 5, 1, 7), (4, 1, 6, 1)],
        [(130, 1), (1, 257), ()],
        [(9,), (3, 1, 9), (2, 1)],
        [(300, 256), (1, 300, 256), (300, 256)],
        [(), (), ()],
        [(0, 5), (5,), (1,)],
    ],
    ids=str,
)
def test_broadcast_operands(device, shapes):
    check_formula(film, *samples(shapes, device))


@pytest.mark.parametrize(
    ("shapes", "dtypes"),
    [
        ([X, (20, 1)], [torch.bfloat16, torch.float32]),
        ([(70, 1027), (1027,)], [torch.float16, torch.float32]),
        ([(5, 333), (5, 333)], [torch.float16, torch.bfloat16]),
        ([X, (20, 1)], [torch.float32, torch.float64]),
        ([X, ()], [torch.bfloat16, torch.float64]),
    ],
    ids=str,
)
def test_broadcast_of_mixed_dtypes(device, shapes, dtypes):
    def formula(x, y):
        return x * torch.sin(y * x)

    for offset in (0, 1):
        inputs = [
            strided_like(x.detach().to(dtype), device, offset=offset).requires_grad_()
            for x, dtype in zip(samples(shapes), dtypes, strict=True)
        ]
        check_formula(formula, *inputs)


def test_eight_inputs_and_four_outputs_broadcast(device):
    def formula(a, b, c, d, e, f, g, h):
        return a * b + e, c * d * f + a, (a + g).tanh(), c * h - b

    shapes = [(40, 520)] * 4 + [(520,), (520,), (1, 520), ()]
    inputs = samples(shapes, device)
    check_formula(formula, *inputs)
    check_formula(
        formula,
        strided_like(inputs[0].detach(), device, steps=[1, 2]).requires_grad_(),
        *inputs[1:],
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_gradients_that_arrive_in_other_layouts(device, dtype):
    inputs = samples(PUBLISHED[snake], device, dtype)
    for grad in (
        torch.ones((), dtype=dtype, device=device).expand(X),
        strided_like(torch.randn(X).to(dtype), device, permutation=[2, 1, 0]),
    ):
        check_formula(snake, *inputs, op=fused_snake, grads=[grad])


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_an_element_does_not_depend_on_its_loop_or_neighbours(device, dtype):
    x, alpha = (t.detach() for t in samples(PUBLISHED[snake], device, dtype))
    expected = fused_snake(x, alpha)
    for layout in ({"permutation": [0, 2, 1]}, {"steps": [1, 1, 2]}, {"offset": 1}):
        assert_same(fused_snake(strided_like(x, device, **layout), alpha), expected)
    x[..., ::2] = 1e7  # which takes the library's sine
    assert_same(fused_snake(x, alpha)[..., 1::2], expected[..., 1::2])


def test_one_pass_each_way_that_holds_only_inputs(device):
    x, alpha = samples(PUBLISHED[snake], device)
    grad, saved = torch.randn_like(x), []

    def step():
        torch.autograd.grad(fused_snake(x, alpha), (x, alpha), grad)

    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        step()
    assert [t.data_ptr() for t in saved] == [x.data_ptr(), alpha.data_ptr()]
    loops, stock = launches(step)
    assert loops == ["planes", "planes", "sum"]
    assert stock <= {"aten::empty", "aten::empty_strided"}


def test_an_input_that_no_gradient_needs_is_not_saved(device):
    x, gamma, beta = samples([(4, 9), (9,), (9,)], device)
    h = x * 1
    y = torchops.elementwise(film)(h, gamma.detach(), beta)
    h.zero_()
    for create_graph in (True, False):
        (grad,) = torch.autograd.grad(y.sum(), x, retain_graph=True, create_graph=create_graph)
        assert_same(grad, (1 + gamma).expand(4, 9))


def test_a_saved_input_that_was_changed_is_an_error():
    x, alpha = samples([(4, 9), (4, 1)])
    h = x * 1
    y = fused_snake(h, alpha)
    h.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()
    y = fused_snake(x, alpha)
    x.data = torch.zeros(2)
    with pytest.raises(RuntimeError, match="expected `x` of shape"):
        y.sum().backward()


def test_outputs_of_different_shapes_and_unused_ones(device):
    def formula(x, a, unused):
        return [x * a, a.sqrt(), x.detach().exp()]

    x, a, unused = samples([(4, 9), (4, 1), (7,)], device)
    a.data[0] = 0
    outputs, expected = (f(x, a, unused) for f in (torchops.elementwise(formula), formula))
    assert isinstance(outputs, list)
    assert [y.requires_grad for y in outputs] == [True, True, False]
    torch.testing.assert_close(outputs, expected)
    # Without the square root's gradient, its infinite slope at 0 must leave no NaN.
    for count in (1, 2):
        found, wanted = (
            torch.autograd.grad(
                sum(y.sum() for y in ys[:count]),
                (x, a, unused),
                retain_graph=True,
                allow_unused=True,
            )
            for ys in (outputs, expected)
        )
        torch.testing.assert_close(found, wanted)


def test_each_subset_of_gradients(device):
    inputs = samples([(6, 40)] * 5, device)
    hidden, _ = torchops.elementwise(lstm_cell)(*inputs)
    found = torch.autograd.grad(hidden.sum(), inputs[3])
    torch.testing.assert_close(found, torch.autograd.grad(lstm_cell(*inputs)[0].sum(), inputs[3]))


def test_summed_gradients_have_the_same_bits_on_any_number_of_threads():
    x, alpha = samples([(8, 20, 9000), (20, 1)])
    found = []
    for count in (1, 3):
        with threads(count):
            found += torch.autograd.grad(fused_snake(x, alpha).sum(), alpha)
    assert torch.equal(found[0], found[1])


@pytest.mark.parametrize("shape", [(2, 3, 50), (2, 3), (5,)], ids=str)
def test_prelu_lays_its_weight_along_axis_1(device, shape):
    def formula(x, weight):
        return F.prelu(x * x - 1, weight)

    op = torchops.elementwise(formula)
    for channels in {1, *shape[1:2]}:
        inputs = samples([shape, (channels,)], device, torch.float64)
        torch.testing.assert_close(op(*inputs), formula(*inputs))
        assert torch.autograd.gradcheck(op, inputs, fast_mode=True)
        assert torch.autograd.gradgradcheck(op, inputs, fast_mode=True)
    with pytest.raises(RuntimeError, match="weight of prelu"):
        op(inputs[0], inputs[0].new_ones(50))


class Spike(torch.autograd.Function):
    """A step with a surrogate gradient."""

    @staticmethod
    def forward(ctx, x, width, gain):
        ctx.save_for_backward(x, width)
        ctx.gain = gain
        return (x > 0).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        x, width = ctx.saved_tensors
        return ctx.gain * grad / (1 + (math.pi * width * x) ** 2), None, None


class ClipGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        return grad.clamp(-0.5, 0.5)


def test_a_custom_function_keeps_its_own_backward(device):
    def formula(x, width, gain):
        return Spike.apply(x, width, gain)

    x, width = samples([(4, 90), (90,)], device)
    for gain in (1.5, 0.25):
        check_formula(formula, x, width.detach(), gain=gain)


def test_a_backward_that_is_not_linear_is_fused_only_without_broadcasting(device):
    def formula(x, y):
        return x * ClipGradient.apply(y)

    check_formula(formula, *samples([(4, 90), (4, 90)], device))
    check_formula(formula, *samples([(1, 90), (90,)], device))
    with pytest.raises(RuntimeError, match="not linear"):
        torchops.elementwise(formula)(*samples([(4, 90), (90,)], device))


def test_pytorchs_own_backwards_count_as_linear(device):
    def formula(x, a):
        return x * torch.logit(a / 2) + torch.xlogy(a, x * x + 1)

    check_formula(formula, *samples([(4, 90), (90,)], device))


@pytest.mark.slow
def test_a_formula_at_the_limit_of_operations(device):
    def formula(x):
        for _ in range(500):
            x = x + 0.001 * torch.sin(x * 0.5)
        return x

    (x,) = samples([(300,)], device)
    y, expected = torchops.elementwise(formula)(x), formula(x.double())
    torch.testing.assert_close(y.double(), expected, rtol=1e-5, atol=0)
    torch.testing.assert_close(
        *(torch.autograd.grad(t.sum(), x) for t in (y, expected)), rtol=1e-5, atol=0
    )


@pytest.mark.gpu
def test_devices():
    x, scale = torch.randn(5, device="cuda"), torch.tensor(2.0, requires_grad=True)
    found, wanted = (torch.autograd.grad(f(x, scale).sum(), scale) for f in (fused_snake, snake))
    torch.testing.assert_close(found, wanted)
    with pytest.raises(RuntimeError, match="one device"):
        fused_snake(x, torch.ones(5))


@pytest.mark.gpu
def test_side_streams_and_cuda_graphs():
    x, alpha = samples(PUBLISHED[snake], "cuda")

    def step():
        return torch.autograd.grad(fused_snake(x, alpha).sum(), (x, alpha))

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        captured = step()
    x.data.normal_()
    graph.replay()
    torch.testing.assert_close(captured, step(), rtol=0, atol=0)
