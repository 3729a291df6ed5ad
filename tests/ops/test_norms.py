"""batch_norm and group_norm as ops: known faults, derivatives, what is saved, and errors."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import gradcheck, gradgradcheck

import torchops
from tests.support.bounds import assert_same
from tests.support.catalogue import each_kind
from tests.support.observing import launches, saved_by
from tests.support.processes import python
from tests.support.threads import threads

each_mode = pytest.mark.parametrize("mode", ["training", "eval", "group"])
with_and_without_residual = pytest.mark.parametrize(
    "adds", [False, True], ids=["alone", "residual"]
)


def norm_of(mode, channels, like):
    """The op, as a function of x, the weight and the bias."""
    if mode == "group":
        return lambda x, *affine, **joined: torchops.group_norm(x, 2, *affine, **joined)
    mean, var = torch.randn(channels).to(like), torch.rand(channels).to(like) + 0.5
    return lambda x, *affine, **joined: torchops.batch_norm(
        x, mean, var, *affine, training=mode == "training", **joined
    )


def leaves(device, shape, dtype=torch.float32):
    """x, the weight, the bias and the residual."""
    shapes = shape, shape[1:2], shape[1:2], shape
    return [torch.randn(each, dtype=dtype, device=device, requires_grad=True) for each in shapes]


def assert_near(actual, expected):
    torch.testing.assert_close(actual.flatten().cpu(), torch.tensor(expected), rtol=0, atol=1e-4)


def test_the_running_variance_is_unbiased(device):
    mean, var = torch.zeros(1, device=device), torch.ones(1, device=device)
    out = torchops.batch_norm(
        torch.tensor([[1.0], [5.0]], device=device), mean, var, training=True, eps=0
    )
    assert_near(torch.cat([out.flatten(), mean, var]), [-1, 1, 0.3, 1.7])


@pytest.mark.parametrize("shape", [(1, 3), (1, 1, 3), (1, 3, 1, 1)], ids=str)
def test_padding_lanes_do_not_count_in_an_odd_group(device, shape):
    x = torch.tensor([1.0, 2, 6], device=device).view(shape)
    assert_near(torchops.group_norm(x, 1, eps=0), [-0.9258, -0.4629, 1.3887])


@each_mode
def test_only_the_gradient_is_channels_last(device, mode):
    x, weight, bias, _ = leaves(device, (1, 2, 1, 2))
    grad = torch.tensor([[[[1.0, 3], [2, 4]]]], device=device).permute(0, 3, 1, 2)
    norm_of(mode, 2, x)(x, weight, bias).backward(grad)
    assert_near(bias.grad, [3.0, 7])


@pytest.mark.slow
def test_the_samples_of_opinfo_and_moduleinfo(device):
    run = python("-m", "tests.support.pytorch_samples", device, cwd=Path(__file__).parents[2])
    assert run.returncode == 0, run.stderr
    functions, modules = map(int, run.stdout.split())
    assert functions > 100
    assert modules > 400


@each_mode
@each_kind
@with_and_without_residual
def test_gradcheck_and_gradgradcheck(device, mode, row, adds):
    given = leaves(device, (2, 4, 3), torch.float64)[: 3 + adds]
    norm = norm_of(mode, 4, given[0])

    def function(x, weight, bias, residual=None):
        return norm(x, weight, bias, residual=residual, act=row.act, params=row.params)

    assert gradcheck(
        function, given, fast_mode=True, check_forward_ad=True, check_batched_grad=True
    )
    assert gradgradcheck(function, given, fast_mode=True)


def test_gradcheck_of_relu_from_its_output(device):
    def function(x, weight, bias, residual):
        return torch.ops.torchops.group_norm(x, 2, weight, bias, 1e-5, residual, "relu", None, True)

    given = leaves(device, (2, 4, 3), torch.float64)
    out, saved = saved_by(lambda: function(*given))
    assert saved[-1].data_ptr() == out.data_ptr()
    assert gradcheck(function, given)
    assert gradgradcheck(function, given)


@each_mode
@pytest.mark.parametrize("act", ["identity", "relu", "silu", "tanh"])
@pytest.mark.parametrize("wanted", range(4))
def test_each_gradient_alone_is_as_with_the_others(device, mode, act, wanted):
    given = leaves(device, (3, 4, 50))
    norm, grad = norm_of(mode, 4, given[0]), torch.randn_like(given[0])
    expected = torch.autograd.grad(norm(*given[:3], residual=given[3], act=act), given, grad)
    given = [x.detach().requires_grad_(i == wanted) for i, x in enumerate(given)]
    norm(*given[:3], residual=given[3], act=act).backward(grad)
    assert_same(given[wanted].grad, expected[wanted])


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_a_backward_neither_updates_nor_rereads_the_running_statistics(
    device, training, create_graph
):
    x, weight, bias, grad = leaves(device, (3, 4, 5), torch.float64)
    running = torch.rand(2, 4).to(x).unbind()
    stock = F.silu(F.batch_norm(x, *map(torch.clone, running), weight, bias, training))
    out = torchops.batch_norm(x, *running, weight, bias, training, act="silu")
    torchops.batch_norm(x * 9, *running, training=True)
    before = [*map(torch.clone, running)]
    found = torch.autograd.grad(out, (x, weight, bias), grad, create_graph=create_graph)
    torch.testing.assert_close(found, torch.autograd.grad(stock, (x, weight, bias), grad))
    torch.testing.assert_close([*running], before, rtol=0, atol=0)


def test_the_reference_takes_strided_running_statistics(device):
    x, found = torch.randn(8, 4, 5, 5, device=device), []
    for kernel in (None, "reference"):
        both = torch.arange(1.0, 9, device=device).view(4, 2)
        with torchops.force(kernel):
            results = [torchops.batch_norm(x, *both.T, training=mode) for mode in (True, False)]
        found.append((results, both))
    torch.testing.assert_close(*found)


def test_a_stock_backward_survives_our_update_of_its_running_statistics(device):
    x, running = (
        torch.randn(3, 4, device=device, requires_grad=True),
        torch.ones(2, 4, device=device),
    )
    out = F.batch_norm(x, *running, training=True)
    torchops.batch_norm(x, *running, training=True)
    assert torch.autograd.grad(out.sum(), x)[0].abs().max() < 1e-3


@pytest.mark.parametrize("mode", ["training", "group"])
@pytest.mark.parametrize(
    ("act", "adds", "more"),
    [
        ("silu", False, 0),
        ("relu", False, 0),
        ("identity", True, 0),
        ("relu", True, 1 / 32),
        ("silu", True, 1),
        ("sigmoid", False, 1),
    ],
)
def test_what_a_backward_saves_besides_x_and_small_vectors(device, mode, act, adds, more):
    x, weight, bias, residual = leaves(device, (2, 4, 32, 32))
    _, saved = saved_by(
        lambda: norm_of(mode, 4, x)(x, weight, bias, residual=residual if adds else None, act=act)
    )
    assert saved[0] is x
    assert sum(each.nbytes for each in saved[1:] if each.numel() > 8) == more * x.nbytes


@pytest.mark.parametrize(("mode", "count"), [("training", 6), ("group", 6), ("eval", 4)])
def test_few_launches_and_no_stock_op(device, mode, count):
    x, weight, bias, residual = given = leaves(device, (8, 4, 40, 40))
    norm, grad = norm_of(mode, 4, x), torch.randn_like(x)
    with threads(2):  # A single thread would take these passes by bands, in fewer launches.
        ours, stock = launches(
            lambda: torch.autograd.grad(
                norm(x, weight, bias, residual=residual, act="relu"), given, grad
            )
        )
    assert (len(ours), ours.count("finish"), stock) == (count, 2, set())


@each_mode
def test_a_sigmoid_is_differentiated_from_its_stored_output(device, mode):
    x = torch.randn(8, 2, device=device).bfloat16().requires_grad_()
    bias = torch.full((2,), 12.0, device=device)
    out = norm_of(mode, 2, bias)(x, bias / 100, bias, act="sigmoid")
    out.backward(torch.full_like(out, 1e12))
    assert_same(out, torch.ones_like(out))
    assert_same(x.grad, torch.zeros_like(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_dtypes_under_autocast_are_pytorchs(device, dtype):
    x, weight, bias, _ = leaves(device, (2, 4, 3))
    x = x.to(dtype)
    with torch.autocast(device, torch.bfloat16):
        for library in (F, torch.ops.torchops):
            assert (
                library.group_norm(x, 2, weight, bias).dtype
                == torchops.group_norm(x, 2, weight, bias).dtype
            )
        assert torchops.batch_norm(x, None, None, weight, bias, True).dtype == dtype
        assert torchops.group_norm(x, 2, weight, bias, dtype=torch.bfloat16).dtype == torch.bfloat16
        with torchops.force("reference"):
            assert torchops.group_norm(x, 2).dtype == F.group_norm(x, 2).dtype


@each_mode
@pytest.mark.parametrize("shape", [(0, 4, 3), (2, 4, 0)], ids=str)
def test_an_empty_input(device, mode, shape):
    x, weight, bias, _ = leaves(device, shape)
    norm_of(mode, 4, x)(x, weight, bias, act="relu").sum().backward()
    assert x.grad.shape == shape
    assert_same(torch.stack([weight.grad, bias.grad]), torch.zeros(2, 4))


@pytest.mark.slow
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("act", ["identity", "relu", "silu"])
def test_opcheck(device, training, act):
    x, weight, bias, residual = leaves(device, (2, 4, 3, 3))
    mean, var, ops = *(torch.rand(4, device=device) for _ in range(2)), torch.ops.torchops
    plain = [each.detach() for each in (x, weight, bias, residual)]
    forward = *plain, mean, var, None, training, 0.1, 1e-5, act, [], x.dtype, act == "relu"
    out, statistics, mask = ops._norm(*forward)
    backward = (
        out,
        *plain[:3],
        statistics,
        mask if mask.numel() else None,
        None,
        training,
        act,
        [],
        [0, 1, 2, 3],
        True,
        x.dtype,
        None,
        True,
    )
    for op, args in (
        (ops.batch_norm, (x, mean, var, weight, bias, training, 0.1, 1e-5, residual, act)),
        (ops.group_norm, (x, 2, weight, bias, 1e-5, residual, act)),
        (ops._norm, forward),
        (ops._norm_backward, backward),
    ):
        assert set(torch.library.opcheck(op.default, args).values()) == {"SUCCESS"}


BAD_CALLS = {
    "input must have a batch axis": (RuntimeError, lambda c: {"input": c["weight"]}),
    "input must be float16, bfloat16, float32 or float64": (
        RuntimeError,
        lambda c: {"input": c["input"].long()},
    ),
    r"weight has shape \[3\], but input of shape \[2, 4, 5\] has 4 channels": (
        RuntimeError,
        lambda c: {"weight": c["weight"][:3]},
    ),
    "running_var has shape": (RuntimeError, lambda c: {"running_var": c["running_var"][:1]}),
    "bias is float64 and input is float32": (
        RuntimeError,
        lambda c: {"bias": c["weight"].double()},
    ),
    "weight is on meta": (RuntimeError, lambda c: {"weight": c["weight"].to("meta")}),
    "residual has shape": (RuntimeError, lambda c: {"residual": c["input"][:1]}),
    "Expected more than 1 value per channel": (
        ValueError,
        lambda c: {"input": c["input"][:1, :, :1]},
    ),
    "both be None or neither": (ValueError, lambda c: {"running_var": None}),
    "running_var must be defined in evaluation": (
        RuntimeError,
        lambda c: {"running_var": None, "training": False},
    ),
    "eps must not be negative": (ValueError, lambda c: {"eps": -1.0}),
    "did you mean 'silu'": (ValueError, lambda c: {"act": "sillu"}),
    "each of params must be a number, but is a Tensor": (
        TypeError,
        lambda c: {"act": "elu", "params": c["weight"]},
    ),
    "weight overlaps running_mean": (RuntimeError, lambda c: {"weight": c["running_mean"]}),
    "running_var, which overlaps itself": (
        RuntimeError,
        lambda c: {"running_var": c["running_var"][:1].expand(4)},
    ),
    "not differentiable with respect to running_var": (
        RuntimeError,
        lambda c: {"running_var": c["weight"].clone().requires_grad_()},
    ),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_a_bad_call_leaves_the_running_statistics(device, message):
    running, (error, spoil) = torch.ones(2, 4, device=device), BAD_CALLS[message]
    call = {"input": torch.randn(2, 4, 5, device=device), "weight": torch.ones(4, device=device)}
    call |= {"running_mean": running[0], "running_var": running[1], "training": True}
    with pytest.raises(error, match=f"^torchops.batch_norm: .*{message}"):
        torchops.batch_norm(**call | spoil(call))
    assert_same(running, torch.ones(2, 4))


def test_a_loop_that_does_not_fit_the_second_pass_leaves_the_running_statistics(device):
    running, x = torch.ones(2, 4, device=device), torch.randn(2, 4, 10, device=device)
    with torchops.force("rows"), pytest.raises(RuntimeError, match="does not fit"):
        torchops.batch_norm(x[..., :5].clone(), *running, training=True, residual=x[..., ::2])
    assert_same(running, torch.ones(2, 4))


@pytest.mark.parametrize(
    ("groups", "message"), [(3, "not divisible by num_groups=3"), (0, "must be positive")]
)
def test_bad_groups(groups, message):
    with pytest.raises(RuntimeError, match=message):
        torchops.group_norm(torch.ones(2, 4, 5), groups)


@pytest.mark.parametrize("training", [False, True])
def test_a_differentiable_backward_of_one_channels_last_image(device, training):
    x = torch.randn(3, 3, 6, device=device).permute(2, 0, 1)[None].requires_grad_()
    out = torchops.batch_norm(x, *torch.rand(2, 6, device=device) + 0.5, training=training)
    for grad in (torch.randn(1, 6, 3, 3, device=device), torch.randn_like(x)):
        torch.testing.assert_close(
            *(torch.autograd.grad(out, x, grad, True, graph) for graph in (True, False))
        )


def test_the_reference_of_a_group_norm_does_not_cancel(device):
    signs = torch.tensor([-1.0, 1], device=device).expand(2, 4, 8, 2)
    x = (30001 + signs).contiguous(memory_format=torch.channels_last)
    with torchops.force("reference"):
        assert_same(torchops.group_norm(x, 2, eps=0, dtype=x.dtype), signs)
