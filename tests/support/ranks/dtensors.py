"""Checks of the ops on DTensors. Each takes the mesh, and runs on each rank."""

import functools
import itertools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
    init_device_mesh,
)
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module

import torchops
from tests.support.bounds import assert_close_in_float32
from tests.support.description import as_tuple
from tests.support.networks import fused_snake, snake
from tests.support.ops import EVERY_EXAMPLE
from tests.support.published_formulas import adamw, ema
from tests.support.ranks.training import STEPS, whole

CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


def kernels(function):
    """What it returns, once it is seen to have run nothing but fused kernels."""
    found = []
    names = {launch.kernel for launch in torchops.explain(lambda: found.append(function()))}
    assert "reference" not in names
    return found[0], names


def spread(x, mesh, placement):
    if placement.is_partial():
        piece = x.detach() * (3 if dist.get_rank() else -2 if mesh.size() > 1 else 1)
        piece = piece.to(mesh.device_type)
        return DTensor.from_local(piece, mesh, [placement]).requires_grad_()
    return distribute_tensor(x.detach(), mesh, [placement]).requires_grad_()


def two_orders(function, leaves, fused=False):
    def loss_of(outputs):
        return sum(whole(out.sin().sum()) / (i + 1) for i, out in enumerate(outputs))

    def first_order():
        outputs = as_tuple(function(*leaves))
        return *outputs, *torch.autograd.grad(loss_of(outputs), leaves)

    first = kernels(first_order)[0] if fused else first_order()
    slopes = torch.autograd.grad(loss_of(as_tuple(function(*leaves))), leaves, create_graph=True)
    penalty = sum(whole(slope.square().sum()) for slope in slopes[:1])
    second = torch.autograd.grad(penalty, leaves)
    return [whole(x) for x in (*first, *second)]


def compare(mesh, function, *shapes, stock=None, dtype=torch.float64):
    """With every placement of each operand, to the second order. Odd sizes make uneven shards.

    The oracle is `stock`, or else `function`, on whole tensors.
    """
    leaves = [torch.randn(s, dtype=dtype).to(mesh.device_type) for s in shapes]
    expected = two_orders(stock or function, [x.requires_grad_() for x in leaves])
    assert_close = torch.testing.assert_close if dtype == torch.float64 else assert_close_in_float32
    failures = []  # A rank that left the loop early would leave the other one waiting.
    choices = [[Replicate(), Partial(), *map(Shard, range(len(shape)))] for shape in shapes]
    for placements in itertools.product(*choices):
        given = [spread(x, mesh, p) for x, p in zip(leaves, placements, strict=True)]
        try:
            assert_close(two_orders(function, given, fused=True), expected)
        except AssertionError as error:
            failures.append(f"{dtype}, {placements}: {error}")
    assert not failures, "\n".join(failures)


def compare_example(example, mesh):
    for dtype in (torch.float64, torch.float32):
        run = functools.partial(compare, stock=example.stock, dtype=dtype)
        launches = torchops.explain(run, mesh, example.ours, *example.sized(3, 6))
        assert {launch.kernel for launch in launches} - {"reference"}, "no fused kernel ran"


for name, example in EVERY_EXAMPLE.items():
    CHECKS[name] = functools.partial(compare_example, example)


@check
def bias_and_residual(mesh):
    def function(x, bias, residual):
        return torchops.bias_act(x, bias, "gelu", dim=0, residual=residual)

    compare(mesh, function, (3, 5), (3,), (3, 5))


@check
def broadcast_operands(mesh):
    compare(mesh, lambda x, a: torchops.activation(x, "swish", a, 1), (3, 5), (5, 1))
    compare(mesh, lambda x, a: torchops.activation(x, "swish", a, 1), (3, 5), (1,))
    compare(mesh, lambda x, a: torchops.bias_act(x, a, "tanh"), (1, 5), (1, 1))
    compare(mesh, lambda x, a: torchops.bias_act(x, a, "tanh"), (3, 5), ())
    compare(mesh, torchops.prelu, (2, 3, 2), (3,))


@check
def norms(mesh):
    def batch(x, weight):
        return torchops.batch_norm(x, None, None, weight, training=True, act="silu")

    compare(mesh, batch, (3, 4, 3), (4,))
    compare(mesh, lambda x, weight: torchops.group_norm(x, 2, weight, act="silu"), (3, 6, 3), (6,))


@check
def modulation_and_rotary(mesh):
    compare(mesh, lambda x, w: torchops.layer_norm(x, [4], w, offset=1.0), (3, 3, 4), (3, 1, 4))
    compare(mesh, lambda x, angles: torchops.rotary(x, angles, angles), (3, 3, 6), (3, 4))


@check
def sequence_parallelism(mesh):
    x = torch.randn(2, 6, 8, device=mesh.device_type)
    for kind in (torchops.nn.LayerNorm, torchops.nn.RMSNorm):
        stock, norm = (each(8, device=mesh.device_type) for each in (kind.__base__, kind))
        parallelize_module(norm, mesh, SequenceParallel())
        out, names = kernels(functools.partial(norm, x.chunk(mesh.size(), 1)[dist.get_rank()]))
        assert (out.placements, names) == ((Shard(1),), {"owned_rows"})
        for y in (whole(out), stock(x)):
            y.sin().sum().backward()
        torch.testing.assert_close(whole(norm.weight.grad), stock.weight.grad)


@check
def losses(mesh):
    logits, weight = torch.randn(5, 7).double(), torch.rand(7).double()
    logits, weight, target = (
        x.to(mesh.device_type) for x in (logits, weight, torch.tensor([0, 6, -100, 3, 3]))
    )
    ways = (
        [Replicate(), Shard(0), Shard(1)],
        [Replicate(), Shard(0)],
        ("mean", "sum", "none"),
        (None, weight),
    )
    for of_logits, of_target, reduction, given in itertools.product(*ways):
        x, plain = spread(logits, mesh, of_logits), logits.clone().requires_grad_()
        others = (
            distribute_tensor(target, mesh, [of_target]),
            given if given is None else distribute_tensor(given, mesh),
        )
        loss, _ = kernels(
            functools.partial(torchops.cross_entropy, x, *others, reduction=reduction)
        )
        expected = F.cross_entropy(plain, target, given, reduction=reduction)
        for each in (whole(loss), expected):
            each.sin().sum().backward()
        torch.testing.assert_close((whole(loss), whole(x.grad)), (expected, plain.grad))


@check
def running_statistics(mesh):
    x = torch.randn(5, 4, 3, dtype=torch.float64).to(mesh.device_type)
    expected = torch.rand(4).to(x), torch.rand(4).to(x)
    for placement, training in itertools.product(
        [Replicate(), *map(Shard, range(3))], (True, False)
    ):
        running = [spread(each, mesh, Replicate()).detach().clone() for each in expected]
        out = torchops.batch_norm(spread(x, mesh, placement), *running, training=training)
        torch.testing.assert_close(whole(out), F.batch_norm(x, *expected, training=training))
        torch.testing.assert_close((*map(whole, running),), expected)


@check
def running_statistics_must_be_whole(mesh):
    x = torch.randn(5, 4, 3)
    sharded = [spread(each, mesh, Shard(0)).detach() for each in torch.rand(2, 4)]
    with pytest.raises(RuntimeError, match="every rank must have all of it"):
        torchops.batch_norm(spread(x, mesh, Shard(1)), *sharded, training=True)


@check
def gates(mesh):
    compare(mesh, torchops.gated, (3, 6))
    compare(mesh, lambda x, a: torchops.gated(x, None, "swish", a), (3, 6), (3,))
    compare(mesh, torchops.gated, (3, 5), (3, 5))


@check
def both_operands_broadcast(mesh):
    compare(mesh, lambda x, y: torchops.binary(x, y, "mul"), (3, 1), (5,))


@check
def formulas(mesh):
    compare(mesh, fused_snake, (3, 5), (3, 1))
    compare(mesh, torchops.elementwise(lambda x, w: F.prelu(x, w).sin()), (3, 3, 3), (3,))
    x, a = torch.randn(4, 3), torch.randn(3)
    both = torchops.elementwise(lambda x, a: (x * a, a.exp()))
    found = both(spread(x, mesh, Shard(0)), spread(a, mesh, Replicate()))
    torch.testing.assert_close([whole(y).cpu() for y in found], [x * a, a.exp()])


@check
def views_in_formulas(mesh):
    def modulate(x, conditioning):
        shift, scale = conditioning.chunk(2, 1)
        return x[:, ::2].sin() * scale[:, None] + shift.unsqueeze(1)

    compare(mesh, torchops.elementwise(modulate), (3, 5, 3), (3, 6))
    compare(mesh, torchops.elementwise(lambda x: x[None].sin() * x[:, None]), (3, 3))


@check
def writes_in_formulas(mesh):
    op, (average, p) = torchops.elementwise(ema), torch.randn(2, 3, 5)
    for own, other in itertools.product([Replicate(), Shard(0)], [Partial(), Shard(0), Shard(1)]):
        written, read = spread(average.clone(), mesh, own).detach(), spread(p, mesh, other).detach()
        version = written._version
        kernels(functools.partial(op, written, read, 0.75))
        assert (written.placements, written._version > version) == ((own,), True)
        torch.testing.assert_close(whole(written).cpu(), average.lerp(p, 0.25))

    written = [spread(average, mesh, Shard(0)).detach() for _ in range(2)]
    with pytest.raises(RuntimeError, match="`p` is a plain tensor beside a DTensor"):
        op.foreach(written, [written[0] * 2, p], 0.5)
    torch.testing.assert_close(whole(written[0]).cpu(), average)


@check
def an_optimizer_as_a_formula_under_fsdp(mesh):
    """The last bias has one element, so one rank's shard of it is empty."""

    def model():
        torch.manual_seed(0)
        layers = [torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 1)]
        return torch.nn.Sequential(*layers).to(mesh.device_type)

    ours, stock, op = fully_shard(model(), mesh=mesh), model(), torchops.elementwise(adamw)
    optimizer, params = torch.optim.AdamW(stock.parameters(), 0.01), list(ours.parameters())
    m, v = ([torch.zeros_like(p) for p in params] for _ in range(2))
    lr, x = (each.to(mesh.device_type) for each in (torch.tensor(0.01), torch.randn(8, 5)))
    for step in range(1, STEPS):
        for each in (ours, stock):
            each.zero_grad()
            (each(x) - x[:, :1]).square().mean().backward()
        optimizer.step()
        with torch.no_grad():
            grads = [p.grad for p in params]
            report = torchops.explain(op.foreach, params, grads, m, v, step, lr)
        assert [launch.kernel for launch in report] == ["list"]
    torch.testing.assert_close([*map(whole, params)], list(stock.parameters()))


@check
def partial_sums_are_added_before_relu(mesh):
    piece = torch.tensor([-5.0 if dist.get_rank() else 3.0], device=mesh.device_type)
    x = DTensor.from_local(piece, mesh, [Partial()])
    assert whole(torchops.relu(x)).item() == 0
    with pytest.raises(RuntimeError, match="partial sums cannot be written"):
        torchops.relu(x, inplace=True)


@check
def destinations(mesh):
    def function(x, bias, put=lambda x: x):
        y, z = x * 1, x * 2
        torchops.bias_act(y, bias, "gelu", inplace=True)
        torchops.relu(y, inplace=True, keep="output")
        torchops.silu(z.t(), inplace=True)
        torchops.elu(z, inplace=True)
        return torchops.bias_act(y * z, bias, "sigmoid", inplace=True)

    x, bias = (torch.randn(s).to(mesh.device_type).requires_grad_() for s in ((3, 5), (5,)))
    for placement in (Shard(0), Shard(1), Replicate()):
        given = spread(x, mesh, placement), spread(bias, mesh, Shard(0))
        found = two_orders(function, given, fused=True)
        torch.testing.assert_close(found, two_orders(function, (x, bias)))
        with pytest.raises(RuntimeError, match="leaf"):
            torchops.relu(given[0], inplace=True)
        torch.testing.assert_close(whole(given[0]), x)
        with torch.no_grad():
            out = torchops.fill_(spread(x, mesh, Shard(1)), 2.0)
            assert torchops.add_bias(*given, out=out, accumulate=True) is out
            torch.testing.assert_close(whole(out), x + bias + 2)


@check
def a_write_to_what_the_backward_saves_is_noticed(mesh):
    x = spread(torch.randn(4, 3), mesh, Shard(0)) * 1
    by_input, by_output = torchops.gelu(x), torchops.relu(x, keep="output")
    x.mul_(2)
    by_output.mul_(2)
    for result in (by_input, by_output):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()


@check
def errors_speak_of_global_shapes(mesh):
    x, bias = spread(torch.ones(4, 6), mesh, Shard(1)), spread(torch.ones(3), mesh, Replicate())
    with pytest.raises(RuntimeError, match=r"bias has 3 elements, but x of shape \[4, 6\]"):
        torchops.add_bias(x, bias, 1)
    with pytest.raises(RuntimeError, match=r"mixed torch\.Tensor and DTensor"):
        torchops.add_bias(x, torch.ones(6, device=x.device), 1)


@check
def pending_collectives_are_fused_forward_and_backward(mesh):
    def run(activation, formula):
        x = torch.arange(-3.0, 3, device=mesh.device_type).requires_grad_()
        pending = DTensor.from_local(x, mesh, [Partial()]).redistribute(
            mesh, [Replicate()], async_op=True
        )
        y = activation(pending.to_local()) + formula(pending.to_local(), 2.0)
        return y, torch.autograd.grad(y.sum(), x)

    found, names = kernels(lambda: run(torchops.silu, fused_snake))
    assert names
    torch.testing.assert_close(found, run(F.silu, snake))


@check
def every_rank_gives_the_same_strides(mesh):
    for rows in (2, 3):  # a shard of one row does not show the order of its axes
        x = torch.randn(rows, 4, 6).to(mesh.device_type)
        out = torchops.gelu(spread(x, mesh, Shard(0)).transpose(0, 1))
        assert out.stride() == x.transpose(0, 1).stride()
        torch.testing.assert_close(whole(out.transpose(0, 1).view(rows, 24)), F.gelu(x).flatten(1))


@check
def second_derivatives_that_are_zero(mesh):
    def penalty(act, x):
        (slope,) = torch.autograd.grad(torchops.activation(x, act).sum(), x, create_graph=True)
        return whole(torch.autograd.grad((slope * x).sin().sum(), x)[0])

    x = torch.randn(4, 4).to(mesh.device_type).requires_grad_()
    for act in ("abs", "sign", "floor", "round", "relu", "hardtanh", "logical_not", "neg"):
        torch.testing.assert_close(penalty(act, spread(x, mesh, Shard(0))), penalty(act, x))


@check
def inference_mode_redistributes(mesh):
    x, bias = (torch.randn(s).to(mesh.device_type) for s in ((4, 4), (4,)))
    given = spread(x, mesh, Shard(0)), spread(bias, mesh, Shard(0))
    with torch.inference_mode():
        torch.testing.assert_close(whole(torchops.add_bias(*given)), x + bias)
        torch.testing.assert_close(whole(fused_snake(*given)), snake(x, bias))


@check
def a_mesh_with_two_axes(mesh):
    square = init_device_mesh(mesh.device_type, (1, mesh.size()))
    leaves = [torch.randn(s).double().to(mesh.device_type).requires_grad_() for s in ((3, 5), (5,))]
    function = functools.partial(torchops.bias_act, act="gelu")
    for placements in itertools.product((Shard(0), Shard(1), Replicate()), repeat=2):
        given = [
            distribute_tensor(x.detach(), square, p).requires_grad_()
            for x, p in zip(leaves, (placements, [Replicate(), Shard(0)]), strict=True)
        ]
        found = two_orders(function, given, fused=True)
        torch.testing.assert_close(found, two_orders(function, leaves))


@check
def compiled(mesh):
    x, bias = (torch.randn(s).to(mesh.device_type).requires_grad_() for s in ((4, 6), (6,)))
    function = functools.partial(torchops.bias_act, act="gelu", dim=1)
    given = spread(x, mesh, Shard(1)), spread(bias, mesh, Shard(0))
    out = torch.compile(function, fullgraph=True, backend="aot_eager")(*given)
    found = [whole(y) for y in (out, *torch.autograd.grad(out.square().sum(), given))]
    out = F.gelu(x + bias)
    torch.testing.assert_close(found, [out, *torch.autograd.grad(out.square().sum(), (x, bias))])


@check
def sharded_modules_start_from_the_meta_device(mesh):
    slopes = torch.arange(5.0)
    module = torchops.nn.Activation("leaky_relu", slopes, 5, -1, True, device="meta")
    fully_shard(module, mesh=mesh).to_empty(device=mesh.device_type).reset_parameters()
    torch.testing.assert_close(whole(module.slope).cpu(), slopes)
