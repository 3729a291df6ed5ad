"""Each drop-in beside its stock twin: in training, and in programs that write in place."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchops
from tests.support.bounds import assert_same
from tests.support.drop_ins import MODULES, each_module
from tests.support.observing import saved_by


def make(library, name, inplace=False):
    kind = getattr(library, name)
    if inplace and "inplace" not in inspect.signature(kind).parameters:
        pytest.skip("it has no form in place")
    return kind(*MODULES[name], **({"inplace": True} if inplace else {}))


def cross_entropy(out, label):
    return F.cross_entropy(out, label)


def binary_cross_entropy(p, label):
    return F.binary_cross_entropy(p, F.one_hot(label, 3).float())


def squared_error(out, label):
    return F.mse_loss(out, F.one_hot(label, 3) * 2.0 - 1)


def squashed_policy(action, label):
    """As in soft actor-critic, whose entropy term divides by 1 - action²."""
    return squared_error(action, label) - 0.01 * torch.log(1 - action**2 + 1e-6).mean()


def poisson(rate, label):
    return F.poisson_nll_loss(rate, F.one_hot(label, 3).float(), log_input=False, eps=1e-3)


# The loss that usually follows each function. The others feed a classifier.
LOSSES = {
    "Sigmoid": binary_cross_entropy,
    "Tanh": squashed_policy,
    "Hardtanh": squared_error,
    "Softsign": squared_error,
    "LogSigmoid": lambda log_p, label: F.nll_loss(log_p, label) + log_p.exp().mean(),
    "Softplus": poisson,
}


def train(activation, loss, device, autocast):
    """The loss at each step, and the largest input that the activation saw in the last."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(512, 8, generator=generator)
    label = x[:, :3].argmax(1)
    label[:25] = torch.randint(3, (25,), generator=generator)  # which no confident model fits
    x, label = x.to(device), label.to(device)
    torch.manual_seed(0)
    body = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 3))
    head = nn.Linear(3, 3) if loss is cross_entropy else nn.Identity()
    model = nn.ModuleList([body, activation, head]).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.5)

    curve = []
    for _ in range(60):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            logits = body(x) + 8 * x[:, :3].to(torch.bfloat16 if autocast else x.dtype)
            largest = logits.detach().abs().max()
            out = head(activation(logits))
        value = loss(out.float(), label)
        optimizer.zero_grad()
        value.backward()
        optimizer.step()
        curve.append(value.detach())
    return torch.stack(curve), largest


@each_module
@pytest.mark.parametrize("inplace", [False, True], ids=["new", "inplace"])
@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "bfloat16"])
def test_training_into_saturation_follows_the_stock_curve(device, name, inplace, autocast):
    loss = LOSSES.get(name, cross_entropy)
    ours, _ = train(make(torchops.nn, name, inplace), loss, device, autocast)
    stock, largest = train(make(nn, name, inplace), loss, device, autocast)
    assert largest > 17  # past which a sigmoid is 1 even in float32
    assert stock[-1] < stock[0]
    torch.testing.assert_close(ours, stock, rtol=0.02 if autocast else 1e-3, atol=0)


def add_to_input(module, z):
    z += module(z)
    return z * z


def write_back(module, z):
    z[:, :, :2] = module(z[:, :, :2])
    return z * z


def scale_output(module, z):
    return module(z).mul_(2)


def write_both(module, z):
    y = module(z)
    z.mul_(3)
    return y.add_(z)


def step_before_backward(module, z):
    with torch.autocast(z.device.type, torch.bfloat16):
        y = module(z)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += 1
    return y


@each_module
@pytest.mark.parametrize("inplace", [False, True], ids=["new", "inplace"])
def test_in_place_programs_that_run_with_the_stock_module(device, name, inplace):
    x, ran = torch.randn(2, 3, 4, device=device, requires_grad=True), 0

    def gradient(library, program, run=lambda block, x: block(x)):
        module = make(library, name, inplace).to(device)
        return torch.autograd.grad(run(lambda x: program(module, x * 2), x).sum(), x)

    for program in (add_to_input, write_back, scale_output, write_both, step_before_backward):
        try:
            expected = gradient(nn, program)
        except RuntimeError as error:
            if "modified by an inplace operation" not in str(error):
                raise
            continue
        ran += 1
        if program is step_before_backward:  # where PReLU's own weight is rounded
            torch.testing.assert_close(
                gradient(torchops.nn, program), expected, rtol=0.01, atol=1e-5
            )
            continue
        torch.testing.assert_close(gradient(torchops.nn, program), expected)
        checkpointed = gradient(
            torchops.nn, program, lambda block, x: checkpoint(block, x, use_reentrant=False)
        )
        torch.testing.assert_close(checkpointed, expected)
    assert ran


@each_module
@pytest.mark.parametrize("inplace", [False, True], ids=["new", "inplace"])
def test_no_more_is_saved_than_by_the_stock_module_and_a_mask(device, name, inplace):
    def saved(library):
        model = nn.Sequential(nn.Linear(8, 3), make(library, name, inplace), nn.Linear(3, 8))
        _, saved = saved_by(lambda: model.to(device)(torch.randn(512, 8, device=device)))
        storages = (t.untyped_storage() for t in saved if t.is_floating_point())
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    assert saved(torchops.nn) <= saved(nn)


def test_the_copy_that_tanhshrink_saves_has_the_history_of_its_input(device):
    x = torch.randn(3, 4, dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradgradcheck(torchops.tanhshrink, x)
    assert torch.autograd.gradgradcheck(lambda x: add_to_input(torchops.tanhshrink, x.t() * 1), x)


@pytest.mark.parametrize("name", ["Hardshrink", "Softshrink", "Threshold", "Hardtanh"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("limit", [0.1, 0.3, 0.35, 1e-6])
def test_a_16_bit_element_at_the_limit_falls_on_pytorchs_side(device, name, dtype, limit):
    arguments = {"Threshold": (limit, -1.0), "Hardtanh": (-limit, limit)}.get(name, (limit,))
    x = torch.tensor([limit, -limit], dtype=dtype, device=device, requires_grad=True)
    ours, stock = (getattr(library, name)(*arguments)(x) for library in (torchops.nn, nn))
    assert_same(*(torch.autograd.grad(y.sum(), x)[0] for y in (ours, stock)))
    # On a CPU, torch 2.11 rounds softshrink's limit in its backward alone.
    assert_same(ours.detach(), 0 * ours.detach() if name == "Softshrink" else stock.detach())
