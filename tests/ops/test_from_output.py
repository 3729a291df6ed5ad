"""Sigmoid and tanh are differentiated from their stored output, on every path and in formulas."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torchops
from tests.support.bounds import assert_same
from tests.support.catalogue import each_dtype
from tests.support.observing import saved_by


def cross_entropy(p):
    """Of a label of 0. Its exact gradient in the sigmoid's argument is at most 1."""
    return F.binary_cross_entropy(p.float(), torch.zeros_like(p.float()), reduction="sum")


def squashed_log_density(y):
    """As in soft actor-critic, halved. Its exact gradient in the tanh's argument is at most 1."""
    return -0.5 * torch.log((1 - y.float() ** 2).clamp(min=1e-12)).sum()


LOSSES = {"sigmoid": cross_entropy, "tanh": squashed_log_density}
each_act = pytest.mark.parametrize("act", LOSSES)


def saturating(device, dtype):
    return torch.linspace(0, 40, 4001).to(device, dtype).requires_grad_()


def wide_zeros(x):
    return torch.zeros(x.shape, dtype=torch.promote_types(x.dtype, torch.float32), device=x.device)


CALLS = {
    "drop-in": lambda x, act: getattr(torchops, act)(x),
    "in place": lambda x, act: torchops.activation(x * 1, act, inplace=True),
    "bias": lambda x, act: torchops.bias_act(x, torch.zeros(1, device=x.device), act),
    "residual": lambda x, act: torchops.bias_act(x, None, act, residual=torch.zeros_like(x)),
    "wider residual in place": lambda x, act: torchops.bias_act(
        x * 1, None, act, residual=wide_zeros(x), inplace=True
    ),
}


def eager(loss, x, **options):
    return torch.autograd.grad(loss(x), x, **options)[0]


def within(context):
    def gradient(loss, x):
        with context():
            return eager(loss, x)

    return gradient


def compiled(loss, x):
    torch.compiler.reset()
    return eager(torch.compile(loss, fullgraph=True, backend="aot_eager"), x)


PATHS = {
    "fused": eager,
    "create_graph": lambda loss, x: eager(loss, x, create_graph=True),
    "reference": within(lambda: torchops.force("reference")),
    "mode": within(lambda: FlopCounterMode(display=False)),
    "torch.func": lambda loss, x: torch.func.grad(loss)(x),
    "compile": compiled,
}


@each_act
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_loss_that_follows_gives_no_gradient_above_1(device, act, call, path, dtype):
    x = saturating(device, dtype)
    grad = PATHS[path](lambda x: LOSSES[act](CALLS[call](x, act)), x)
    assert 0.98 <= grad.abs().max() <= 1.01
    assert grad[-1] == 0


@each_act
def test_only_the_output_is_saved(device, act):
    x, bias, residual = (
        torch.randn(s, device=device).requires_grad_() for s in ((9, 7), 7, (9, 7))
    )
    for inplace in (False, True):
        options = {"residual": residual, "inplace": inplace}
        out, saved = saved_by(lambda o=options: torchops.bias_act(x * 1, bias, act, **o))
        assert [t.data_ptr() for t in saved] == [out.data_ptr()]
    out, saved = saved_by(lambda: torchops.gated(x, residual, act))
    assert [t.data_ptr() for t in saved] == [x.data_ptr(), residual.data_ptr()]


@pytest.mark.parametrize(
    ("name", "params"), [("elu", (1.5,)), ("elu", (0.0,)), ("selu", ()), ("celu", (0.7,))], ids=str
)
@each_dtype
def test_an_elu_in_place_is_differentiated_from_its_output_as_pytorchs_is(
    device, name, params, dtype
):
    x = torch.linspace(-12, 3, 1501).to(device, dtype).requires_grad_()
    out, saved = saved_by(lambda: getattr(torchops, name)(x * 1, *params, inplace=True))
    assert [t.data_ptr() for t in saved] == [out.data_ptr()]
    y = out.detach().double()
    alpha, scale = (1.6732632423543772, 1.0507009873554805) if name == "selu" else (*params, 1)
    below = y / alpha + 1 if name == "celu" else y + alpha * scale
    exact = torch.where(y > 0, scale, below).to(dtype)
    for create_graph in (True, False):
        grad = torch.autograd.grad(out.sum(), x, retain_graph=True, create_graph=create_graph)[0]
        torch.testing.assert_close(grad, exact, rtol=torch.finfo(dtype).eps * 2, atol=3e-7)


@pytest.mark.parametrize(("name", "alpha"), [("elu", 1.5), ("elu", -1.5), ("celu", -0.5)], ids=str)
def test_higher_derivatives_of_an_elu_in_place(device, name, alpha):
    def function(x):
        return getattr(torchops, name)((x * 1)[1:], alpha, inplace=True)

    x = torch.randn(7, dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradcheck(function, x)
    assert torch.autograd.gradgradcheck(function, x)


# Each is the sigmoid of x where `one` is 1, and x is not negative.
FORMULAS = {
    "last": lambda x, one: torch.sigmoid(x * one + 0.0),
    "clamped": lambda x, one: torch.sigmoid(x / one).clamp(1e-6, 1 - 1e-6),
    "masked": lambda x, one: torch.where(one > 0, x.sigmoid() * one, 0),
    "product": lambda x, one: x.sigmoid() * (x + 50).sigmoid(),
    "root": lambda x, one: x.sigmoid().sqrt() ** 2.0,
    "custom": lambda x, one: OwnSigmoid.apply(x),
    "torchops": lambda x, one: torchops.bias_act(x, one - 1, "sigmoid"),
    "expm1": lambda x, one: -torch.expm1(-x),
}


class OwnSigmoid(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := x.sigmoid())
        return y

    @staticmethod
    def backward(ctx, grad):
        (y,) = ctx.saved_tensors
        return grad * y * (1 - y)


@pytest.mark.parametrize("name", FORMULAS)
def test_a_formula_that_ends_in_a_probability(device, name):
    op, x = torchops.elementwise(FORMULAS[name]), saturating(device, torch.bfloat16)
    for create_graph in (False, True):
        grad = eager(
            lambda x: cross_entropy(op(x, torch.ones_like(x))), x, create_graph=create_graph
        )
        assert 0.98 <= grad.abs().max() <= 1.01


# Each approaches 1 faster than its sigmoid, for a `c` between 0 and 1.
PROBABILITIES = {
    "guessing": lambda x, c: c + (1 - c) * x.sigmoid(),
    "noisy or": lambda x, c: 1 - (1 - c) * (1 - x.sigmoid()),
    "lerp": lambda x, c: torch.lerp(x.sigmoid(), torch.ones_like(x), c),
    "power": lambda x, c: x.sigmoid() ** (1 - c),
    "mixture": lambda x, c: ((1 - c) * x.sigmoid() + c * (x + 50).sigmoid()).clamp(min=1e-6),
    "widened": lambda x, c: (c + (1 - c) * x.sigmoid().float()).to(x.dtype),
    "tanh": lambda x, c: c + (1 - c) * x.tanh(),
}


@pytest.mark.parametrize(
    ("name", "learned"),
    [("power", False), *((n, n != "tanh") for n in PROBABILITIES if n != "power")],
)
def test_a_probability_does_not_round_to_1_before_its_sigmoid(device, name, learned):
    op, x = torchops.elementwise(PROBABILITIES[name]), saturating(device, torch.bfloat16)
    c = torch.full_like(x, 0.25).requires_grad_() if learned else 0.25
    p = op(x, c)
    exact = PROBABILITIES[name](x.double(), 0.25)
    torch.testing.assert_close(p.double(), exact, rtol=0, atol=2**-8)
    with torch.no_grad():
        assert torch.equal(op(x, c), p)
    for create_graph in (True, False):
        grads = torch.autograd.grad(
            cross_entropy(p), (x, c)[: 1 + learned], retain_graph=True, create_graph=create_graph
        )
        # The exact ones are at most 1 in a sigmoid's argument, 2 in a tanh's, and 4/3 in c. One
        # step below 1, the rounding of p can double them.
        for grad, most in zip(grads, (2 if name == "tanh" else 1, 4 / 3), strict=False):
            assert 0.9 * most <= grad.abs().max() <= 2.02 * most
            assert grad[-1] == 0


def test_a_masked_probability_does_not_round_to_1_before_its_sigmoid(device):
    op = torchops.elementwise(lambda x, mask: mask * (0.25 + 0.75 * x.sigmoid()))
    x = saturating(device, torch.bfloat16)
    assert 0.9 <= eager(lambda x: cross_entropy(op(x, torch.ones_like(x))), x).max() <= 2.02


def test_a_branch_does_not_wait_for_the_sigmoid_of_another(device):
    def formula(x, y):
        return torch.where(x > 0, x.tanh(), 0.25 + 0.75 * y.sigmoid())

    x = torch.tensor([6.0, -1.0, -1.0], dtype=torch.bfloat16, device=device)
    y = torch.tensor([1.0, 6.0, 9.0], dtype=torch.bfloat16, device=device)
    assert torchops.elementwise(formula)(x, y).tolist() == [1, 1 - 2**-8, 1]


def test_a_float32_sigmoid_is_not_rounded_because_a_mean_has_it_in_16_bits(device):
    def formula(x, weight):
        return 0.25 + 0.75 * x.sigmoid(), weight * torch.log1p(-x.float().sigmoid())

    x, weight = torch.full((2, 3), 7.0, dtype=torch.bfloat16, device=device).requires_grad_()
    p, log = torchops.elementwise(formula)(x, weight)
    for grad in torch.autograd.grad(p.sum() + log.sum(), (x, weight)):
        assert_same(grad, [-7.0] * 3)


def test_a_classifier_with_a_guessing_floor_trains_as_its_plain_function_does(device):
    def losses(function):
        torch.manual_seed(0)
        x = torch.randn(2048, 8).to(device)
        labels = ((x[:, 0] > 0) | (torch.rand(2048).to(device) < 0.2)).float()
        labels[:20] = 1 - labels[:20]
        weight = (4 * torch.eye(8, device=device)[0]).requires_grad_()
        floor = torch.tensor(0.125, device=device, requires_grad=True)
        curve = []
        for _ in range(30):
            p = function((x @ weight).bfloat16(), floor.bfloat16()).float()
            curve.append(F.binary_cross_entropy(p, labels))
            step = torch.autograd.grad(curve[-1], weight)[0]
            weight = (weight - 2 * step).detach().requires_grad_()
        return torch.stack(curve).detach()

    plain = PROBABILITIES["guessing"]
    torch.testing.assert_close(
        losses(torchops.elementwise(plain)), losses(plain), rtol=0.02, atol=0
    )


def test_a_formula_saves_an_output_that_is_a_tanh(device):
    def scenario(f):
        z = x * 1
        z += f(z, bias)
        first = torch.autograd.grad(z.square().sum(), (x, bias), retain_graph=True)
        slopes = torch.autograd.grad(z.square().sum(), (x, bias), create_graph=True)
        return first, slopes, torch.autograd.grad(slopes[0].square().sum(), (x, bias))

    def formula(x, bias):
        return torch.tanh(x + bias)

    x, bias = (
        torch.randn(s, dtype=torch.float64, device=device).requires_grad_() for s in ((5, 9), 9)
    )
    op = torchops.elementwise(formula)
    torch.testing.assert_close(scenario(op), scenario(formula))
    out, saved = saved_by(lambda: op(x, bias))
    assert [t.data_ptr() for t in saved] == [out.data_ptr()]


def test_a_gate_in_a_formula_keeps_its_exact_derivative(device):
    x, up = torch.full((2, 3), 10.0, dtype=torch.bfloat16, device=device).requires_grad_()
    out = torchops.elementwise(lambda x, up: x.sigmoid() * up)(x, up)
    assert_same(torch.autograd.grad(out.sum(), x)[0], [4.5396e-4] * 3)


def test_a_gru_is_a_gate_though_it_is_a_weighted_mean(device):
    def gru(z, n, h):
        return (1 - z.sigmoid()) * h + z.sigmoid() * n.tanh()

    z, n, h = (torch.full((3,), v, device=device).bfloat16().requires_grad_() for v in (10, 9, -9))
    out = torchops.elementwise(gru)(z, n, h)
    assert_same(torch.autograd.grad(out.sum(), z)[0], [4.5396e-4] * 3)


WRITERS = {
    "bias_act": lambda z: torchops.bias_act(z, torch.ones(1, device=z.device), "gelu"),
    "binary": lambda z: torchops.binary(z, 2, "pow"),
    "formula": torchops.elementwise(lambda z: z.exp()),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_write_to_a_saved_input_is_refused_under_checkpointing_too(device, name):
    """Autograd checks no version there, and the stock ops would not have saved this tensor."""

    def block(x):
        z = x * 1
        z += WRITERS[name](z)
        return z * z

    x = torch.randn(3, 4, device=device, requires_grad=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        checkpoint(block, x, use_reentrant=False).sum().backward()


@pytest.mark.parametrize("name", WRITERS)
def test_versions_under_hooks_do_not_make_compiled_autograd_compile_again(name):
    def compiler(graph):
        graphs.append(graph)
        return torch.compile(graph, backend="eager")

    x, graphs = torch.randn(3, 4, requires_grad=True), []
    torch.compiler.reset()
    for _ in range(3):
        with torch.no_grad():
            x -= 0.1
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, torch.Tensor.detach):
            y = WRITERS[name](x)
        with torch._dynamo.compiled_autograd._enable(compiler):
            (grad,) = torch.autograd.grad(y.sum(), x)
        torch.testing.assert_close(grad, torch.autograd.grad(WRITERS[name](x).sum(), x)[0])
    assert len(graphs) == 1


@pytest.mark.parametrize("name", WRITERS)
def test_a_write_is_no_error_where_the_backward_does_not_see_it(device, name):
    def block(x):
        z = (x * 2).div_(2)
        return z, WRITERS[name](z)

    def copied(x):
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda t: t):
            return block(x)

    x = torch.randn(3, 4, device=device, requires_grad=True)
    expected = torch.autograd.grad(block(x)[1].sum(), x)
    for z, y in (copied(x), checkpoint(block, x, use_reentrant=False)):
        z.zero_()
        assert_same(*torch.autograd.grad(y.sum(), x), *expected)
