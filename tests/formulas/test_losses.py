"""The elementwise losses of torch.nn.functional, and the special functions that others need."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.special import zeta

import torchops
from tests.support.published_formulas import assert_matches

# Each takes a real x, a probability p and a sign s.
LOSSES = {
    "mse": lambda x, p, s: F.mse_loss(x, p, reduction="none"),
    "l1": lambda x, p, s: (
        F.l1_loss(x, p, reduction="none") + F.l1_loss(x, p, reduction="none", weight=s + 3)
    ),
    "smooth_l1": lambda x, p, s: sum(
        F.smooth_l1_loss(x, p, reduction="none", beta=beta) for beta in (1.0, 0.5, 0.0)
    ),
    "huber": lambda x, p, s: sum(
        F.huber_loss(x, p, reduction="none", delta=delta) for delta in (1.0, 0.5)
    ),
    "bce": lambda x, p, s: F.binary_cross_entropy(x.sigmoid(), p, s + 2, reduction="none"),
    "bce with logits": lambda x, p, s: (
        F.binary_cross_entropy_with_logits(x, p, reduction="none")
        + F.binary_cross_entropy_with_logits(x, p, s + 2, reduction="none", pos_weight=s[0] + 3)
    ),
    "kl_div": lambda x, p, s: (
        F.kl_div(x, p, reduction="none") + F.kl_div(x, p, reduction="none", log_target=True)
    ),
    "poisson": lambda x, p, s: (
        F.poisson_nll_loss(x, p, reduction="none")
        + F.poisson_nll_loss(x.exp(), 3 * p, log_input=False, full=True, reduction="none")
    ),
    "gaussian": lambda x, p, s: (
        F.gaussian_nll_loss(x, s, p, reduction="none", eps=0.25)
        + F.gaussian_nll_loss(x, s, p + 1, reduction="none", full=True)
        + F.gaussian_nll_loss(x, s, 2.0, reduction="none")
    ),
    "gaussian with one variance a row": lambda x, p, s: F.gaussian_nll_loss(
        x, s, p[:, 0], reduction="none"
    ),
    "soft_margin": lambda x, p, s: F.soft_margin_loss(x * p, s, reduction="none"),
    "hinge": lambda x, p, s: F.hinge_embedding_loss(x * p, s, margin=0.5, reduction="none"),
    "ranking": lambda x, p, s: F.margin_ranking_loss(x, p, s, margin=0.25, reduction="none"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LOSSES)
def test_values_and_gradients(device, name):
    x, p, s = 1.5 * torch.randn(30, 30), 0.1 + 0.8 * torch.rand(30, 30), torch.randn(30, 30).sign()
    x, p, s = (each.to(device) for each in (x, p, s))
    assert_matches(LOSSES[name], x.requires_grad_(), p.requires_grad_(), s)


def test_cross_entropy_at_the_ends_and_past_them(device):
    def fn(p, target):
        return F.binary_cross_entropy(p, target, reduction="none")

    p = torch.tensor([0.0, 0, 1, 1], device=device, requires_grad=True)
    target, op = torch.tensor([0.0, 1, 0, 1], device=device), torchops.elementwise(fn)
    found = [(y, *torch.autograd.grad(y.sum(), p)) for y in (op(p, target), fn(p, target))]
    torch.testing.assert_close(*found)
    assert op(p + 1.5, target).isnan().all()
    assert op(p, target - 1.5).isnan().all()


def test_a_16_bit_probability_may_pass_1_until_it_is_rounded(device):
    def fn(x):
        return F.binary_cross_entropy(x.sigmoid() + 1e-6, torch.zeros_like(x), reduction="none")

    x = torch.tensor([0, 20], dtype=torch.bfloat16, device=device, requires_grad=True)
    found = [(y, *torch.autograd.grad(y.sum(), x)) for y in (torchops.elementwise(fn)(x), fn(x))]
    torch.testing.assert_close(*found)


def test_a_weight_reaches_a_differentiable_backward():
    op = torchops.elementwise(lambda x, w: F.l1_loss(x, 0 * x, reduction="none", weight=w))
    x, weight = torch.ones(2, requires_grad=True), torch.tensor([0.0, 5])
    assert torch.autograd.grad(op(x, weight).sum(), x, create_graph=True)[0].tolist() == [0, 5]


def test_a_losss_numbers_are_run_time_values():
    def fn(x, y, a):
        none = {"reduction": "none"}
        return (
            F.huber_loss(x, y, delta=a, **none)
            + F.smooth_l1_loss(x, y, beta=a - 0.25, **none)
            + F.margin_ranking_loss(x, y, y.detach(), a, **none)
            + F.hinge_embedding_loss(x, y.detach(), a, **none)
            + F.gaussian_nll_loss(x, y, y * y, eps=a, **none)
        )

    op, (x, y) = torchops.elementwise(fn), torch.randn(2, 200)
    for a in (0.5, 0.25, 2.0):
        assert_matches(fn, x.requires_grad_(), y.requires_grad_(), op=op, a=a)
    assert op._traces == 1


def test_shapes_are_checked_as_in_pytorch():
    x, column = torch.rand(3), torch.rand(3, 1)
    op = torchops.elementwise(
        lambda x, y: F.binary_cross_entropy_with_logits(x * 2, y, reduction="none")
    )
    op(x, x)
    with pytest.raises(ValueError, match=r"the target has shape \[3, 1\], but must have"):
        op(x, column)
    for fn in (
        lambda x, y: F.margin_ranking_loss(y, y, x, reduction="none"),
        lambda x, y: F.soft_margin_loss(x, y, reduction="none"),
        lambda x, y: F.binary_cross_entropy(x, x, y, reduction="none"),
    ):
        with pytest.raises(RuntimeError, match=r"shapes? \[3, 1\]"):
            torchops.elementwise(fn)(x, column)
    with pytest.warns(UserWarning, match=r"broadcasts a target of shape \[3, 1\]"):
        torchops.elementwise(lambda x, y: F.mse_loss(x, y, reduction="none"))(x, column)
    with pytest.raises(ValueError, match=r"`var` has shape \[3\].*an axis of size 1"):
        torchops.elementwise(lambda x, v: F.gaussian_nll_loss(x, x, v.exp(), reduction="none"))(
            torch.rand(3, 3), x
        )


@pytest.mark.parametrize("loss", [F.mse_loss, F.l1_loss, F.binary_cross_entropy, F.kl_div])
def test_a_reduction_is_refused_with_its_remedy(loss):
    with pytest.raises(RuntimeError, match=f'`{loss.__name__}` of `x` .*`reduction="none"`'):
        torchops.elementwise(lambda x, y: loss(x, y))(torch.rand(3), torch.rand(3))


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_special_functions_over_their_ranges(device, dtype):
    """Near a zero of the gamma functions, the error is that of a value of about 1."""
    op = torchops.elementwise(lambda x, y: (x.lgamma(), x.digamma(), x.polygamma(1), y.erfinv()))
    ends = torch.tensor([0.0, -0.0, 1, -1, 2, math.inf, math.nan], dtype=dtype)
    sizes = torch.logspace(-18, 18, 2000, dtype=dtype)
    x = torch.cat([sizes, torch.arange(-1000, 1000, dtype=dtype) / 16 + 1 / 64, ends])
    near_one = 1 - torch.logspace(-16, 0, 1000, dtype=dtype)
    y = torch.cat([sizes[:1000], -near_one, torch.linspace(-1, 1, 2000, dtype=dtype), ends])
    found = [each.cpu() for each in op(x.to(device), y.to(device))]
    x, y, eps = x.double(), y.double(), torch.finfo(dtype).eps

    def check(actual, exact, atol):
        torch.testing.assert_close(actual, exact.to(dtype), rtol=8 * eps, atol=atol, equal_nan=True)

    check(found[0], x.lgamma(), 16 * eps)
    check(found[1], x.digamma(), 16 * eps)
    # PyTorch's own trigamma has nine digits, and its Hurwitz zeta has them all.
    reflected = (math.pi / (math.pi * (x - x.round())).sin()) ** 2 - zeta(2, 1 + x.abs())
    check(found[2][:-2], torch.where(x > 0, zeta(2, x.abs()), reflected)[:-2], 0)
    check(found[3], y.erfinv(), 0)


def test_gradients_of_special_functions(device):
    x = torch.rand(500, device=device) * 0.9 + 0.05
    assert_matches(lambda x: (9 * x).lgamma() + (x + 1).digamma() + x.erfinv(), x.requires_grad_())
