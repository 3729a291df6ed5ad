"""Formulas that are methods read `self` afresh on each call."""

import copy
import inspect
import pickle
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchops
from tests.support.bounds import assert_same
from tests.support.observing import fused_ops


class Snake(nn.Module):
    def __init__(self, channels=3, act=None):
        super().__init__()
        self.alpha = nn.Parameter(torch.rand(channels) + 0.5)
        self.register_buffer("keep", torch.arange(channels) != 1)
        self.config = types.SimpleNamespace(eps=1e-9, scales=[2.0, 0.5])
        self.bias, self.act = None, act

    def frequency(self):
        return self.alpha[:, None].exp()

    @property
    def scale(self):
        return self.config.scales[0]

    @torchops.elementwise
    def forward(self, x, gain=1.0):
        y = x + torch.sin(self.frequency() * x) ** 2 / (self.frequency() + self.config.eps)
        y = y if self.bias is None else y + self.bias
        y = self.act(y) if self.act else y
        y = y * self.scale if self.training else y * sum(self.config.scales)
        return y * self.keep.view(-1, 1) * gain


def check(module, x, **keywords):
    def run(forward):
        y = forward(x, **keywords)
        return y, *torch.autograd.grad(y.square().sum(), [x, *module.parameters()])

    found = []
    report = torchops.explain(lambda: found.extend(run(module)))
    torch.testing.assert_close(found, [*run(module.forward.__wrapped__)])
    return [launch.kernel == "reference" for launch in report]


def test_tensors_numbers_and_constants_are_read_at_each_call(device):
    module = Snake().to(device, torch.float64)
    x = torch.randn(2, 3, 40, dtype=torch.float64, device=device, requires_grad=True)
    for change in (
        lambda: None,
        lambda: module.alpha.data.mul_(0.5),
        lambda: setattr(module, "alpha", nn.Parameter(module.alpha.detach() + 1)),
        lambda: setattr(module.config, "eps", 0.5),
        lambda: module.config.scales.insert(0, 3.0),
        module.eval,
        lambda: module.config.scales.pop(),
        lambda: setattr(module, "bias", nn.Parameter(x.new_ones(40))),
        lambda: nn.utils.parametrize.register_parametrization(module, "alpha", nn.Tanh()),
    ):
        change()
        assert check(module, x, gain=2.0) == [False, False]


class Shifted(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.tensor(0.5))

    @torchops.elementwise
    def forward(self, x):
        return x + self.shift


@pytest.mark.slow
def test_functions_and_children_that_self_holds():
    x = torch.randn(2, 3, 4, requires_grad=True)
    for act in (
        F.silu,
        lambda y: y * 3,
        Average.double,
        nn.LeakyReLU(0.2),
        torchops.nn.GELU(),
        Shifted(),
    ):
        assert check(Snake(act=act), x) == [False, False]
    assert check(Snake(act=nn.Sequential(nn.PReLU(3), nn.Identity())), x) == [False, False]


def test_a_childs_hook_is_run():
    module, x = Snake(act=nn.Tanh()), torch.randn(3, 4, requires_grad=True)
    assert check(module, x) == [False, False]
    with module.act.register_forward_hook(lambda *args: args[2] * 2):
        assert check(module, x) == [True]
    assert check(module, x) == [False, False]


def test_instances_and_changing_numbers_share_a_trace(recwarn):
    class Scale:
        @torchops.elementwise
        def __call__(self, x):
            return x * self.factor**2

    for factor in range(100):
        scale = Scale()
        scale.factor = factor / 2
        assert_same(scale(torch.ones(1)), [factor**2 / 4])
    assert not recwarn


def test_a_call_makes_only_the_reads_that_it_needs():
    class Schedule:
        def __init__(self):
            self.training, self.draws, self.scales = True, 0, [*torch.arange(40.0)[:, None]]

        @property
        def noise(self):
            self.draws += 1
            return torch.zeros(())

        @torchops.elementwise
        def __call__(self, x, step):
            return x * self.scales[step] + (self.noise if self.training else 0)

    schedule = Schedule()
    for step in [*range(40), 0, 39]:
        schedule.training = step < 3
        assert_same(schedule(torch.ones(1), step), [step])
    assert schedule.draws == 4


def test_tests_of_what_self_holds():
    @torchops.elementwise
    def method(self, x):
        return x * (self.a is nn.ReLU) + 2 * callable(self.a) + 4 * (self.a is self.b)

    for a, b in ((nn.ReLU, nn.Tanh), ([], []), [[]] * 2, (nn.ReLU(), None)):
        owner, x = types.SimpleNamespace(a=a, b=b), torch.ones(1)
        assert_same(method(owner, x), method.__wrapped__(owner, x))


class Gate(nn.Module):
    def forward(self, x):
        return x * torch.sigmoid(1.702 * x)


def test_a_child_that_fuse_has_changed():
    act = Gate()
    assert torchops.fuse(act).fused
    module, x = Snake(act=act), torch.randn(3, 4)
    torch.testing.assert_close(module(x), module.forward.__wrapped__(x))


def test_copies_pickles_and_tools():
    module, x = Snake(), torch.randn(2, 3, 4)
    expected = module.forward.__wrapped__(x)
    assert [*inspect.signature(module.forward).parameters] == ["x", "gain"]
    torch.compiler.reset()
    for call in (
        copy.deepcopy(module),
        pickle.loads(pickle.dumps(module)),
        pickle.loads(pickle.dumps(module.forward)),
        lambda x: Snake.forward(module, x),
        torch.compile(module, backend="eager", fullgraph=True),
        torch.compile(module.forward, backend="eager", fullgraph=True),
        torch.fx.symbolic_trace(module),
        torch.export.export(module, (x,)).module(),
        torch.vmap(module),
        lambda x: (torchops.fuse(module), module(x))[1],
    ):
        torch.testing.assert_close(call(x), expected)
    zeros = torch.func.functional_call(module, {"keep": torch.zeros(3, dtype=torch.bool)}, x)
    assert not zeros.any()


def test_a_bound_method_of_a_class_that_is_not_ones_own():
    module, x = nn.PReLU(3), torch.randn(2, 3, 4, requires_grad=True)
    module.forward = torchops.elementwise(module.forward)
    assert check(module, x) == [False, False]
    twin = copy.deepcopy(module)
    twin.weight.data.zero_()
    assert_same(twin(x).detach(), x.detach().relu())


class Average:
    def __init__(self):
        self.decay, self.total = 0.75, torch.zeros(2)

    @torchops.elementwise
    def update(self, average, p):
        average.lerp_(p, 1 - self.decay)

    @torchops.elementwise
    def add(self, x):
        self.total += x

    @property
    def twice(self):
        return 2 * self.total

    @torchops.elementwise
    def add_and_read(self, x):
        self.total += x
        return self.twice + x

    @staticmethod
    @torchops.elementwise
    def double(x):
        return x * 2

    negated = torchops.elementwise(lambda x: -x)


def test_writes_lists_and_functions_that_are_not_methods():
    owner, averages = Average(), [torch.zeros(2), torch.zeros(3)]
    assert len(fused_ops(owner.update.foreach, averages, [torch.ones(2), torch.ones(3)])) == 1
    assert_same(averages[1], [0.25] * 3)
    owner.add(owner.negated(owner.double(averages[0])))
    assert_same(owner.total, [-0.5] * 2)
    assert_same(owner.add_and_read(averages[0]), [-0.25] * 2)  # the property sees the write
    assert owner.add == owner.add

    torch.compiler.reset()
    step = torch.compile(
        lambda p: owner.update.foreach(averages, p), backend="eager", fullgraph=True
    )
    step([torch.ones(2), torch.ones(3)])
    assert_same(averages[1], [0.4375] * 3)


@pytest.mark.parametrize(
    ("method", "error", "words"),
    [
        (lambda self, x: setattr(self, "last", x), RuntimeError, "assigns to `self.last`"),
        (lambda self, x: x * (self.config == 1), RuntimeError, "`self.config` is a SimpleName"),
        (lambda self, x: x * self.alpha.mean(), RuntimeError, "`mean` of `self.alpha`"),
        (lambda self, x: x * (type(self) is int), RuntimeError, "may not use `type`"),
        (lambda self, x: super().forward(x), RuntimeError, "`super` is not supported"),
        (lambda self, x: x * self.missing, AttributeError, "no attribute 'missing'"),
    ],
)
def test_refusals(method, error, words):
    with pytest.raises(error, match=words):
        torchops.elementwise(method)(Snake(), torch.ones(3))
