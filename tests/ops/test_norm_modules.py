"""The norms' drop-ins and NormAct, each beside the stock layers."""

import copy
import itertools
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchops
from tests.support.bounds import assert_same
from tests.support.observing import fused_ops

OPTIONS = [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}]
CHILDREN = {
    "batch": lambda **options: nn.BatchNorm2d(4, **options),
    "drop-in": lambda **options: torchops.nn.BatchNorm2d(4, **options),
    "group": lambda affine=True, **_: nn.GroupNorm(2, 4, affine=affine),
    "instance": lambda **options: nn.InstanceNorm2d(
        4, **{"affine": True, "track_running_stats": True} | options
    ),
}


def randomised(module, device):
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    return module.to(device, torch.float64)


def life_of(module, function, device, shape=(3, 4, 5, 2)):
    """Results, gradients and state over two steps of training, one frozen step and one in eval."""
    torch.manual_seed(1)
    seen = []
    for step in range(4):
        module.train(step < 3).requires_grad_(step != 2)
        x, residual = (
            torch.randn(shape).to(device, torch.float64).requires_grad_() for _ in range(2)
        )
        out = function(x + step, residual)
        out.sin().sum().backward()
        grads = [
            None if each.grad is None else each.grad.clone()
            for each in (x, residual, *module.parameters())
        ]
        seen.append((out, grads, [each.clone() for each in module.buffers()]))
    return seen


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize(
    ("rank", "shape"), [(1, (5, 4)), (1, (3, 4, 5)), (2, (3, 4, 5, 2)), (3, (2, 4, 3, 2, 2))]
)
def test_a_batch_norm_lives_as_the_stock_one(device, rank, shape, options):
    stock = randomised(getattr(nn, f"BatchNorm{rank}d")(4, **options), device)
    ours = getattr(torchops.nn, f"BatchNorm{rank}d")(4, **options).to(device, torch.float64)
    ours.load_state_dict(stock.state_dict())
    torch.testing.assert_close(
        *(life_of(m, lambda x, _, m=m: m(x), device, shape) for m in (ours, stock))
    )
    assert (
        fused_ops(ours.train(), torch.randn(shape).to(device, torch.float64)) == ["batch_norm"] * 2
    )


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("child", CHILDREN)
def test_norm_act_lives_as_the_stock_layers(device, child, options):
    stock = randomised(CHILDREN[child](**options), device)
    ours = torchops.nn.NormAct(copy.deepcopy(stock), "leaky_relu", 0.2)
    expected = life_of(stock, lambda x, residual: F.leaky_relu(stock(x) + residual, 0.2), device)
    torch.testing.assert_close(life_of(ours, ours, device), expected)
    x = torch.randn(3, 4, 5, 2).to(device, torch.float64)
    assert {op.partition("_")[2] for op in fused_ops(ours.train(), x, x)} == {"norm(leaky_relu)"}


def test_tracking_that_is_switched_off_later_leaves_the_buffers(device):
    ours = torchops.nn.BatchNorm1d(4, device=device)
    ours.track_running_stats = False
    ours(torch.randn(3, 4, device=device))
    assert not ours.running_mean.any()
    assert ours.num_batches_tracked == 0


def test_a_refused_call_is_not_counted(device):
    ours = torchops.nn.BatchNorm2d(4, device=device)
    with pytest.raises(ValueError, match="expected 4D input"):
        ours(torch.ones(2, 4, device=device))
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        ours(torch.ones(1, 4, 1, 1, device=device))
    assert ours.num_batches_tracked == 0


@pytest.mark.parametrize(
    "make", [lambda home: home.BatchNorm1d(4), lambda home: home.GroupNorm(2, 4)]
)
def test_programs_that_run_with_the_stock_module(device, make):
    """They view the result of a transposed input, write to it, and write to the bias."""

    def program(module):
        torch.manual_seed(1)
        x = torch.randn(3, 5, 4).to(device).requires_grad_()
        out = module(x.transpose(1, 2)).view(3, -1).mul_(2)
        with torch.no_grad():
            module.bias += 1
        return out, torch.autograd.grad(out.sin().sum(), x)

    torch.testing.assert_close(*(program(make(home).to(device)) for home in (torchops.nn, nn)))


@pytest.mark.parametrize(
    "make", [lambda home: home.BatchNorm2d(4), lambda home: home.GroupNorm(2, 4)]
)
def test_a_permuted_or_expanded_input_gives_the_stock_strides(make):
    x = torch.randn(3, 5, 5, 4)
    for view in (
        x.permute(0, 3, 2, 1),
        x.permute(2, 3, 0, 1),
        x[:, None, :, :, 0].expand(3, 4, 5, 5),
    ):
        assert make(torchops.nn)(view).stride() == make(nn)(view).stride()


def test_checkpointing_counts_batches_as_with_the_stock_module(device):
    modules = [home.BatchNorm1d(1, momentum=None, device=device) for home in (torchops.nn, nn)]
    for module, center in itertools.product(modules, (0.0, 0.0, 9.0)):
        x = torch.tensor([[center - 1], [center + 1]], device=device, requires_grad=True)
        checkpoint(module, x, use_reentrant=False).sum().backward()
    torch.testing.assert_close(*(module.state_dict() for module in modules))


def test_a_hooked_or_foreign_child_is_called(device):
    x, seen = torch.randn(3, 4, 5, 2, device=device), []
    hooked = torchops.nn.NormAct(nn.BatchNorm2d(4), "relu").to(device)
    hooked.norm.register_forward_hook(lambda module, args, out: seen.append(out))
    assert_same(hooked(x, x), (seen[0] + x).relu())

    synced = (
        nn.SyncBatchNorm.convert_sync_batchnorm(torchops.nn.NormAct(nn.BatchNorm2d(4), "relu"))
        .to(device)
        .eval()
    )
    assert type(synced.norm) is nn.SyncBatchNorm
    assert_same(synced(x), synced.norm(x).relu())


def test_norm_act_checks_its_arguments_and_shows_them():
    with pytest.raises(ValueError, match="did you mean 'relu'"):
        torchops.nn.NormAct(nn.BatchNorm2d(4), "rellu")
    with pytest.raises(TypeError, match="norm must be a module"):
        torchops.nn.NormAct(4, "relu")
    with pytest.raises(TypeError, match="act must be a name"):
        torchops.nn.NormAct(nn.BatchNorm2d(4), nn.ReLU())
    module = pickle.loads(pickle.dumps(torchops.nn.NormAct(nn.GroupNorm(2, 4), "leaky_relu")))
    assert "act='leaky_relu', slope=0.01" in repr(module)
    assert [*module.state_dict()] == ["norm.weight", "norm.bias"]


def network(home):
    torch.manual_seed(1)
    last = (
        torchops.nn.NormAct(nn.BatchNorm2d(4), "silu")
        if home is torchops.nn
        else nn.Sequential(nn.BatchNorm2d(4), nn.SiLU())
    )
    return nn.Sequential(
        nn.Conv2d(4, 4, 1), home.BatchNorm2d(4), nn.Tanh(), home.GroupNorm(2, 4), last
    )


@pytest.mark.parametrize(
    "transform",
    [
        lambda model, x: torch.compile(model, fullgraph=True, backend="aot_eager"),
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: torch.export.export(model, (x,), strict=True).module(),
        lambda model, x: torch.fx.symbolic_trace(model),
    ],
    ids=["compile", "export", "strict export", "fx"],
)
def test_a_tracer_keeps_the_updates(device, transform):
    stock, x = (
        network(nn).to(device, torch.float64),
        torch.randn(3, 4, 5, 2).to(device, torch.float64),
    )
    model = transform(network(torchops.nn).to(device, torch.float64), x)
    for step in range(2):
        torch.testing.assert_close(model(x + step), stock(x + step))
    buffers = ([x for _, x in sorted(each.named_buffers())] for each in (model, stock))
    torch.testing.assert_close(*buffers)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_compiled_function_updates_the_running_statistics(device, dtype):
    def function(x, mean, var):
        return torchops.batch_norm(x, mean, var, training=True, act="relu", residual=x)

    x = torch.randn(6, 4, device=device).to(dtype)
    results = []
    for run in (function, torch.compile(function, fullgraph=True, backend="aot_eager")):
        running = x.new_zeros(4), x.new_ones(4)
        results.append((run(x, *running), running))
    torch.testing.assert_close(*results)


@pytest.mark.gpu
def test_a_cuda_graph_updates_the_running_statistics_at_each_replay():
    model, stock = network(torchops.nn).cuda().double(), network(nn).cuda().double()
    x, graph = torch.randn(3, 4, 5, 2, device="cuda").double(), torch.cuda.CUDAGraph()
    with torch.no_grad():
        model(x), stock(x)
        with torch.cuda.graph(graph):
            out = model(x)
        for _ in range(2):
            x.normal_()
            graph.replay()
            torch.testing.assert_close(out, stock(x))
    torch.testing.assert_close([*model.buffers()], [*stock.buffers()])
