"""Max pooling, as a formula or with only its indices saved. Either has the stock bits."""

import copy
import math
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchops
import torchops._fuse.schedule  # before `_any_size`, or it would keep the patched size for good
from tests.support.small_modules import assert_same, module_of, patterns
from torchops._fuse import report, sizes
from torchops._fuse.pooling import INDICES_ONLY, PATTERN, TILED

TILES, OVERLAPS = nn.MaxPool2d(2), nn.MaxPool2d(3, 2, 1)
each_way = pytest.mark.parametrize("pool", [TILES, OVERLAPS], ids=["tiles", "overlaps"])


@pytest.fixture(autouse=True)
def _any_size(monkeypatch):
    monkeypatch.setattr(sizes, "FORMULA", sizes.ANY_SIZE)


def twins(*layers):
    stock = nn.Sequential(*copy.deepcopy(layers))
    model = copy.deepcopy(stock)
    (site,) = (each for each in torchops.fuse(model).sites if each.pattern == PATTERN)
    return model, stock, site


def awkward(*shape, device):
    """Most windows have ties, and some have several NaNs or infinities."""
    values = torch.tensor([-1, -0.0, 0, 0, 1, 1, 2, 2, math.inf, math.nan], device=device)
    return values[torch.randint(len(values), shape, device=device)]


def assert_identical(model, stock, x):
    found = []
    for each in (model, stock):
        y = each(leaf := x.detach().requires_grad_())
        weights = torch.arange(y.numel(), device=x.device).view(y.shape) % 7 + 1
        grad = torch.autograd.grad(y, leaf, torch.empty_like(y).copy_(weights))
        found.append((y, y.signbit(), y.stride(), grad))
    torch.testing.assert_close(*found, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("pool", "shape", "expected"),
    [
        (TILES, (3, 5, 6, 20), TILED),
        (TILES, (1, 1, 2, 2), TILED),
        (nn.MaxPool1d(3), (3, 5, 21), TILED),
        (nn.MaxPool3d((2, 1, 2), ceil_mode=True), (2, 3, 4, 3, 6), TILED),
        (TILES, (3, 5, 7, 20), INDICES_ONLY),
        (OVERLAPS, (3, 5, 6, 20), INDICES_ONLY),
        (nn.MaxPool2d(4), (3, 5, 8, 20), INDICES_ONLY),
        (nn.MaxPool2d(2, padding=1), (3, 5, 6, 20), INDICES_ONLY),
        (nn.MaxPool2d(2, dilation=2), (3, 5, 6, 20), INDICES_ONLY),
        (nn.MaxPool1d(3, 2, ceil_mode=True), (3, 5, 20), INDICES_ONLY),
        (nn.MaxPool3d(2, 1), (2, 3, 4, 3, 6), INDICES_ONLY),
    ],
    ids=str,
)
def test_ties_and_nans_go_where_they_do_in_stock(device, pool, shape, expected):
    model, stock, site = twins(pool)
    launches = torchops.explain(assert_identical, model, stock, awkward(*shape, device=device))
    assert (site.pattern, site.runs) == (expected, 1)
    assert len(launches) == 2 * (expected == TILED)
    assert "reference" not in [launch.kernel for launch in launches]


@each_way
@pytest.mark.parametrize(
    "shape", [(3, 8, 6, 20), (2, 5, 4, 6), (1, 8, 4, 6), (2, 8, 4, 2)], ids=str
)
def test_other_layouts(device, pool, shape):
    model, stock, site = twins(pool)
    x = awkward(*shape, device=device)
    assert_identical(model, stock, x.to(torch.bfloat16, memory_format=torch.channels_last))
    is_tiled = device == "cuda" and pool is TILES and shape == (3, 8, 6, 20)
    assert site.pattern == (TILED if is_tiled else INDICES_ONLY)
    for view in (x.mT, x[:1].expand_as(x), x[..., 2:] if shape[-1] > 2 else x.flip(0)):
        assert_identical(model, stock, view)
    assert site.runs == 4


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("pool", "shape", "dtype"),
    [
        (TILES, (9, 64, 62, 66), torch.bfloat16),
        (TILES, (9, 12, 150, 134), torch.float32),
        (nn.MaxPool2d(3), (7, 40, 150, 123), torch.float16),
        (nn.MaxPool3d(2), (3, 8, 58, 62, 50), torch.float64),
    ],
    ids=str,
)
def test_few_channels_last_take_owned_rows(pool, shape, dtype):
    model, stock, _ = twins(pool)
    x = awkward(shape[0], *shape[2:], shape[1], device="cuda").to(dtype).movedim(-1, 1)
    launches = torchops.explain(assert_identical, model, stock, x)
    assert [launch.kernel for launch in launches] == ["owned_rows"] * 2


@pytest.mark.parametrize(
    ("forward", "runs"),
    [
        (lambda self, x: F.max_pool2d(x.flip(0), kernel_size=(2, 2), stride=None), 1),
        (lambda self, x: F.max_pool2d(x + x, 3, 2, 1, 1, True, False), 1),
        (lambda self, x: F.max_pool2d(x, x.size(-1)), 1),
        (lambda self, x: F.max_pool2d(x, 2, return_indices=True)[0], 0),
        (lambda self, x: F.max_pool2d(x, (2,)), 0),
        (lambda self, x: F.max_pool2d(x[0], 2), 0),
        (lambda self, x: F.max_pool2d(kernel_size=2, input=x), 0),
    ],
)
def test_ways_to_call_it(device, forward, runs):
    stock = module_of(forward)
    found = torchops.fuse(model := copy.deepcopy(stock))
    assert_identical(model, stock, awkward(3, 5, 6, 6, device=device))
    assert sum(site.runs for site in found.sites) == runs


@pytest.mark.parametrize(
    "pool",
    [nn.MaxPool2d(0), nn.MaxPool2d(8), nn.MaxPool2d(2, padding=2), nn.MaxPool2d(2.0)],
    ids=str,
)
def test_bad_sizes_raise_the_stock_error(device, pool):
    errors = []
    for each in twins(pool)[:2]:
        with pytest.raises((RuntimeError, TypeError)) as caught:
            each(torch.randn(2, 3, 4, 4, device=device, requires_grad=True))
        errors.append((caught.type, str(caught.value)))
    assert errors[0] == errors[1]


@each_way
def test_the_input_is_freed(device, pool):
    for each, is_kept in zip(twins(pool), (False, True), strict=False):
        x = torch.randn(2, 3, 8, 8, device=device, requires_grad=True) * 2
        y, storage = each(x), weakref.ref(x.untyped_storage())
        del x
        assert (storage() is not None) == is_kept
        y.sum().backward()


def test_an_input_that_is_kept_anyway_is_not_allocated_again(device):
    x = torch.randn(2, 3, 8, 8, device=device, requires_grad=True)
    assert twins(OVERLAPS)[0](x).grad_fn._saved_self.data_ptr() == x.data_ptr()


@each_way
def test_a_write_that_autograd_cannot_see_does_no_harm(device, pool):
    x, found = torch.randn(2, 3, 8, 8, device=device, requires_grad=True), []
    for each in twins(pool)[:2]:
        y = each(hidden := x * 1)
        hidden.data.neg_()
        found.append(torch.autograd.grad(y.sum(), x))
    torch.testing.assert_close(*found)


@each_way
def test_a_constant_gradient_can_be_differentiated(device, pool):
    x, found = torch.randn(2, 3, 8, 8, device=device, requires_grad=True), []
    for each in twins(pool)[:2]:
        (slope,) = torch.autograd.grad(each(x).sum(), x, create_graph=True)
        found.append((slope, torch.autograd.grad(slope.square().sum(), x)))
    torch.testing.assert_close(*found)


@pytest.mark.slow
@each_way
def test_compiled_autograd_takes_the_whole_backward(pool):
    model, stock, _ = twins(pool)
    x = torch.randn(2, 3, 8, 8, requires_grad=True)
    loss = model(x * 1).sin().sum()
    torch.compiler.reset()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
        loss.backward()
    torch.testing.assert_close(x.grad, *torch.autograd.grad(stock(x).sin().sum(), x))


def test_one_channel_keeps_its_stride(device):
    model, stock, _ = twins(nn.MaxPool1d(2))
    assert_identical(model, stock, awkward(4, 20, 1, device=device).mT)


def test_a_gate_still_waits_for_a_pool():
    found = torchops.fuse(module_of(lambda self, x: F.silu(x.flip(0)) * self.a(x), a=OVERLAPS))
    assert patterns(found.fused) == ["gate with silu"]


def test_a_hook_that_saves_the_input_gets_it_back(device):
    model, stock, site = twins(OVERLAPS)
    for each in (model, stock):
        each[0].register_forward_hook(lambda layer, args, y: y * args[0].sin().sum())
    assert_same(model, stock, torch.randn(2, 3, 8, 8, device=device))
    assert site.reason == report.HOOKED


@each_way
def test_second_order_and_forward_mode(device, pool):
    model, _, site = twins(pool, nn.Tanh())
    x = torch.randn(2, 2, 4, 4, dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradcheck(
        model, x, check_forward_ad=True, check_batched_grad=True, fast_mode=True
    )
    assert torch.autograd.gradgradcheck(model, x, check_fwd_over_rev=True, fast_mode=True)
    assert site.runs


def test_autocast_gives_the_stock_dtype(device):
    model, stock, _ = twins(nn.MaxPool3d(2, 1))
    with torch.autocast(device, torch.bfloat16):
        assert_identical(model, stock, awkward(2, 3, 4, 4, 4, device=device).bfloat16())


@each_way
@pytest.mark.parametrize("use_reentrant", [None, False, True], ids=str)
@pytest.mark.usefixtures("every_site_runs")
def test_training_follows_the_stock_curve(device, pool, use_reentrant):
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True), pool
    model, stock, site = twins(*layers, nn.ReLU(inplace=True), nn.Conv2d(8, 4, 4), nn.Flatten())
    x = torch.randn(16, 3, 8, 8, dtype=torch.float64, device=device, requires_grad=True)
    labels, curves = torch.arange(16, device=device) % 4, []
    for each in (model, stock):
        optimizer = torch.optim.SGD(each.to(x).parameters(), 0.05)
        curves.append([])
        for _ in range(20):
            is_plain = use_reentrant is None
            y = each(x) if is_plain else checkpoint(each, x, use_reentrant=use_reentrant)
            optimizer.zero_grad()
            (loss := F.cross_entropy(y, labels)).backward()
            optimizer.step()
            curves[-1].append(loss.item())
    torch.testing.assert_close(*curves)
    assert curves[0][-1] < curves[0][0] / 2
    assert site.runs or (pool is OVERLAPS and use_reentrant is False)
