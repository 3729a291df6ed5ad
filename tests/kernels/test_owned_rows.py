"""The loop of owned rows, at each width, alignment and number of rows at which it changes."""

import itertools

import pytest
import torch

import torchops
from tests.support.bounds import assert_same
from tests.support.description import near, near_sum
from tests.support.ops import cross_entropy, rotary
from tests.support.ops.row_norm import Rows

# Within a packet, a warp and a block; then too wide for the registers of a backward and a forward.
WIDTHS = [1, 3, 24, 96, 127, 768, 1153, 4096, 12296, 20001, 40000]
FORCED = [{}, {"kernel": "strided"}, {"block_size": 32}, {"block_size": 128}]


def moved(device, *tensors):
    """With their strides and offsets, which `to` would drop."""

    def one(x):
        whole = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage()).to(device)
        x = whole.as_strided(x.shape, x.stride(), x.storage_offset())
        return x.requires_grad_(x.is_floating_point())

    return [x if x is None else one(x) for x in tensors]


def check_norm(device, x, weight, bias=None, residual=None, dtype=None):
    """With a bias it is a layer norm. Returns the results and the gradients."""
    row, centers, adds = x.shape[-1:], bias is not None, residual is not None
    total = x + residual if adds else x
    dtype = dtype or total.dtype
    grads = [torch.randn(x.shape).to(dtype), torch.randn(x.shape).to(total.dtype)][: 1 + adds]
    inputs = moved(device, x, residual, weight, bias)
    name = "add_" * adds + ("layer_norm" if centers else "rms_norm")
    out = getattr(torchops, name)(
        *inputs[: 1 + adds], row, *inputs[2 : 3 + centers], 1e-3, dtype=dtype
    )
    results = out if adds else (out,)
    leaves = [each for each in inputs if each is not None]
    found = torch.autograd.grad(results, leaves, [grad.to(device) for grad in grads])

    rows = Rows(total, 1, centers, 1e-3)
    rows.result(weight, bias, 0, dtype).check(results[0])
    dtypes = [each if each is None else each.dtype for each in inputs]
    shape = bias.shape if centers else None
    exact = rows.gradients(grads[0], grads[1] if adds else None, weight, 0, dtypes, shape)
    for i, (expected, actual) in enumerate(zip(filter(None, exact), found, strict=True)):
        expected.check(actual, what=f"gradient {i}")
    return [*results, *found]


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_norms_of_every_width(device, width, dtype):
    x, residual = (torch.randn(2, 37, width) + 3).to(dtype)
    weight, bias = torch.randn(2, width).to(torch.promote_types(dtype, torch.float32))
    check_norm(device, x, weight, bias)
    check_norm(device, x, weight.to(dtype), residual=residual)


@pytest.mark.parametrize("forced", FORCED, ids=str)
@pytest.mark.parametrize("width", [40, 1544])
def test_norms_under_force(device, forced, width):
    x, residual = torch.randn(2, 70, width)
    with torchops.force(**forced):
        check_norm(device, x.half(), *torch.randn(2, width), residual, torch.half)


@pytest.mark.parametrize(("rows", "width"), [(1, 64), (70001, 16), (9001, 200), (1201, 2048)])
def test_sums_of_any_number_of_rows(device, rows, width):
    check_norm(device, torch.randn(rows, width), *torch.randn(2, width))


@pytest.mark.parametrize("lead", [(5, 1), (1, 43), (5, 43), (1, 1)], ids=str)
def test_parameters_that_vary_along_the_rows(device, lead):
    x, both = torch.randn(5, 43, 72), torch.randn(*lead, 144)
    check_norm(device, x, *both.chunk(2, -1))
    check_norm(device, x, both[..., :72], torch.randn(72))


VIEWS = {
    "transposed heads": lambda x: x.transpose(1, 2),
    "channels": lambda x: x.permute(0, 2, 3, 1),
    "a slice of each row": lambda x: x[..., 8:40],
    "rows that start inside a packet": lambda x: x[..., 3:35],
    "every other element": lambda x: x[..., ::2],
    "expanded": lambda x: x[:, :1].expand_as(x),
}


@pytest.mark.parametrize("view", VIEWS)
def test_views_are_read_where_they_lie(device, view):
    x = VIEWS[view](torch.randn(3, 24, 5, 48).bfloat16())
    check_norm(device, x, *torch.randn(2, x.size(-1)))
    (x,) = moved(device, x)
    with torch.profiler.profile(acc_events=True) as profile:
        torchops.rms_norm(x, x.shape[-1:])
    assert not [event.name for event in profile.events() if "copy" in event.name]


def test_rows_along_many_axes_that_cannot_be_merged(device):
    x = torch.randn([3] * 9 + [8])[(slice(2),) * 9]
    check_norm(device, x, *torch.randn(2, 8))


@pytest.mark.parametrize("width", [64, 1032, 20000])
def test_the_bits_depend_on_neither_the_address_nor_the_run(device, width):
    values, parameters = torch.randn(45 * width), torch.randn(2, width)
    found = []
    for offset in (0, 0, 1):
        torch.manual_seed(1)
        x = torch.cat([torch.zeros(offset), values])[offset:].view(45, width)
        found.append(check_norm(device, x, *parameters))
    for first, *others in zip(*found, strict=True):
        for other in others:
            assert_same(other, first)


def test_the_bits_do_not_depend_on_the_threads():
    x, parameters, found = torch.randn(3000, 200), torch.randn(2, 200), []
    before = torch.get_num_threads()
    for threads in (1, 3, before):
        torch.set_num_threads(threads)
        torch.manual_seed(1)
        found.append(check_norm("cpu", x, *parameters))
    for first, other in zip(*found[:2], strict=True):
        assert_same(other, first)


@pytest.mark.parametrize("width", [768, 20000])
def test_the_bits_do_not_depend_on_the_other_gradients(device, width):
    tensors = torch.randn(50, width, device=device), *torch.randn(2, width, device=device)
    grad, found = torch.randn_like(tensors[0]), {}
    for wanted in [*itertools.product((True, False), repeat=3)][:-1]:
        x, *rest = inputs = [
            t.detach().requires_grad_(w) for t, w in zip(tensors, wanted, strict=True)
        ]
        torchops.layer_norm(x, [width], *rest).backward(grad)
        for i in itertools.compress(range(3), wanted):
            assert_same(inputs[i].grad, found.setdefault(i, inputs[i].grad))


@pytest.mark.parametrize("classes", [1, 2, 10, 257, 1000, 4099, 32000, 50257, 70000])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_losses_of_every_width(device, classes, dtype, smoothing):
    logits = (3 * torch.randn(19, classes)).to(dtype)
    weight = torch.rand(classes) if smoothing else None
    # The first and the last classes are in a peeled row's edges.
    target = torch.cat([torch.randint(classes, (13,)), torch.tensor([0, classes - 1, -100] * 2)])
    (x,), options = moved(device, logits), {"reduction": "none", "label_smoothing": smoothing}
    given = [each if each is None else each.to(device) for each in (target, weight)]
    loss = torchops.cross_entropy(x, *given, dtype=torch.float32, **options)
    cross_entropy.loss(logits, target, weight, -100, 0, smoothing, torch.float32)[0].check(loss)

    grad, wide = torch.randn(19), logits.double().requires_grad_()
    exact = torch.nn.functional.cross_entropy(
        wide, target, weight if weight is None else weight.double(), **options
    )
    exact.backward(grad.double())
    loss.backward(grad.to(device))
    rtol = 64 * torch.finfo(torch.float32).eps + torch.finfo(dtype).eps
    torch.testing.assert_close(x.grad.cpu().double(), wide.grad, rtol=rtol, atol=1e-6)
    assert not x.grad[target == -100].any()


@pytest.mark.parametrize(("width", "turned"), [(2, 2), (64, 64), (80, 20), (128, 32), (9000, 9000)])
@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_of_every_width(device, width, turned, interleaved):
    x, grad = torch.randn(2, 2, 19, 3, width).bfloat16().transpose(2, 3)
    tables = torch.randn(2, 2, 1, 19, turned).bfloat16()
    inputs = moved(device, x, *tables)
    out = torchops.rotary(*inputs, interleaved=interleaved)
    found = torch.autograd.grad(out, inputs, grad.to(device))
    assert out.stride() == found[0].stride() == x.stride()
    exact = rotary.rotation(x, *tables, interleaved, None)
    exact += rotary.rotation(grad, *tables, interleaved, None, order=())
    exact += rotary.table_gradients(grad, x, *tables, interleaved, True, True)
    for expected, actual in zip(exact, (out, *found), strict=True):
        expected.check(actual)


@torchops.elementwise
def crossed(x, of_row, of_column, is_kept):
    return torch.where(is_kept, x * of_row + of_column * of_row, 0)


@pytest.mark.parametrize(
    ("shape", "of_row", "of_column"),
    [
        ((700, 96), (700, 1), (96,)),
        ((37, 5001), (37, 1), (5001,)),
        ((2, 50, 9), (50, 1), (9,)),
        ((3, 40, 256), (3, 40, 1), (3, 1, 256)),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_an_operand_for_each_row_beside_one_for_each_column(
    device, shape, of_row, of_column, dtype
):
    x, a, b, grad = (torch.randn(each).to(dtype) for each in (shape, of_row, of_column, shape))
    is_kept = torch.rand(of_row) < 0.8
    inputs, found = moved(device, x, a, b), []

    def step():
        out = crossed(*inputs, is_kept.to(device))
        found.extend([out, *torch.autograd.grad(out, inputs, grad.to(device))])

    assert [launch.kernel for launch in torchops.explain(step)] == ["owned_rows"] * 2
    x, a, b, grad = x.double(), a.double(), b.double(), grad.double() * is_kept
    size = (x.abs() + b.abs()) * a.abs()
    near((x + b) * a * is_kept, dtype, size).check(found[0])
    near(grad * a, dtype, 0 * size).check(found[1])
    near_sum(grad * (x + b), of_row, dtype, torch.float32, grad.abs() * (x.abs() + b.abs())).check(
        found[2]
    )
    near_sum(grad * a, of_column, dtype, torch.float32).check(found[3])


def test_an_outer_product(device):
    """No input is of full size, and neither has the result's dtype."""
    a, b, grad = torch.randn(130, 1).half(), torch.randn(257).bfloat16(), torch.randn(130, 257)
    inputs, found = moved(device, a, b), []

    def step():
        out = torchops.elementwise(lambda a, b: a * b)(*inputs)
        found.extend([out, *torch.autograd.grad(out, inputs, grad.to(device))])

    assert [launch.kernel for launch in torchops.explain(step)] == ["owned_rows"] * 2
    assert_same(found[0].cpu(), a * b)
    near_sum(grad.double() * b, a.shape, a.dtype, torch.float32).check(found[1])
    near_sum(grad.double() * a, b.shape, b.dtype, torch.float32).check(found[2])


def test_built_in_ops_take_it_too(device):
    x, bias, slope, grad = (torch.randn(shape) for shape in ((300, 72), (72,), (300, 1), (300, 72)))
    inputs, found = moved(device, x, bias, slope), []

    def step():
        out = torchops.bias_act(inputs[0], inputs[1], "swish", inputs[2])
        found.extend([out, *torch.autograd.grad(out, inputs, grad.to(device))])

    assert [launch.kernel for launch in torchops.explain(step)] == ["owned_rows"] * 2
    x, bias, slope = wide = [each.double().requires_grad_() for each in (x, bias, slope)]
    out = (x + bias) * torch.sigmoid(slope * (x + bias))
    for actual, exact in zip(
        found, (out, *torch.autograd.grad(out, wide, grad.double())), strict=True
    ):
        torch.testing.assert_close(actual.cpu().double(), exact, rtol=1e-5, atol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [8, 24, 56])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_short_rows_with_gaps(width, dtype):
    """A packed gradient with a part that nothing reads, and a write in place."""

    def product(x):
        return x[:, ::2, 0] * x[:, 1::2, 2]

    def scale(x, k):
        x[:, ::2, 1].mul_(k)

    x = torch.randn(2**19 // (3 * width) + 1, 7, 3, width, dtype=dtype, device="cuda")[:, 1:]
    x, found = x.requires_grad_(), []
    grad = torch.randn_like(product(x))

    def step(wrap):
        out = wrap(product)(x)
        wrap(scale)(written := x.detach().clone()[:, :5], 0.5)
        found.append((out, *torch.autograd.grad(out, x, grad), written))

    assert torchops.explain(step, torchops.elementwise)[0].kernel == "owned_rows"
    step(lambda function: function)
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_a_row_program_fits_no_other_loop(device):
    with torchops.force(kernel="rows"), pytest.raises(RuntimeError, match="rows needs an owner"):
        torchops.rms_norm(torch.ones(4, 8, device=device), [8])
