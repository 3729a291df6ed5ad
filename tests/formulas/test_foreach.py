"""One formula over lists of tensors."""

import copy
import runpy

import pytest
import torch

import torchops
from tests.support.bounds import assert_same
from tests.support.published_formulas import adamw, ema, lion

SHAPES = [(300, 257), (1,), (0,), (7,), (5, 0, 3), (64, 3, 3, 3), (), (40_001,), (4096,)]


def lists(count, device, shapes=SHAPES, dtype=torch.float32):
    return [[torch.rand(shape).to(device, dtype) for shape in shapes] for _ in range(count)]


def check(fn, *arguments, op=None, **keywords):
    """Compares with the plain function on each member, in float64. Returns the launches."""

    def wide(value):
        if isinstance(value, list):
            return [*map(wide, value)]
        is_float = torch.is_tensor(value) and value.is_floating_point()
        return value.to("cpu", torch.float64, copy=True) if is_float else copy.deepcopy(value)

    exact = wide([*arguments])
    exact = [x.cpu() if torch.is_tensor(x) else x for x in exact]
    for i in range(len(arguments[0])):
        fn(*(x[i] if isinstance(x, list) else x for x in exact), **keywords)
    report = torchops.explain((op or torchops.elementwise(fn)).foreach, *arguments, **keywords)
    for found, wanted in zip(arguments, exact, strict=True):
        for x, y in zip(found, wanted, strict=True) if isinstance(found, list) else ():
            if torch.is_tensor(x):
                # A 16-bit moment is rounded before the step reads it. The steps are at most 1.
                short = {"rtol": 2**-8, "atol": 2**-8} if x.itemsize == 2 else {}
                torch.testing.assert_close(
                    x.cpu().double() if short else x.cpu(),
                    y.to("cpu", torch.float64 if short else x.dtype),
                    **short,
                )
    return [launch.kernel for launch in report]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("fn", "count", "numbers"), [(adamw, 4, (3, 0.1)), (lion, 3, (0.125,)), (ema, 2, (0.9,))]
)
def test_optimizer_steps(device, fn, count, numbers, dtype):
    kernels = check(fn, *lists(count, device, dtype=dtype), *numbers)
    assert set(kernels) == {"list"}
    assert len(kernels) <= 2  # the 0-d member has a trace of its own


def test_a_long_list_takes_few_launches(device):
    shapes = [(1 + i * 37 % 700,) for i in range(1500)]
    assert len(check(lion, *lists(3, device, shapes), 0.125)) <= (1 if device == "cpu" else 3)


@pytest.mark.kernels
def test_members_that_are_large_or_start_anywhere(device):
    sizes = [3_000_001, 511, 512, 513, 1, 9_000_000, 2047]
    split = [list(torch.rand(sum(sizes), device=device).split(sizes)) for _ in range(2)]
    assert check(ema, *split, 0.75) == ["list"]


def test_dtypes_layouts_and_devices_may_be_mixed(device):
    def tensors():
        return [
            torch.rand(9, 5, device=device),
            torch.rand(33, dtype=torch.bfloat16, device=device),
            torch.rand(2, 6, 4, 4, device=device).to(memory_format=torch.channels_last),
            torch.rand(9, 10, device=device)[:, ::2],
            torch.rand(70, dtype=torch.float64),
            torch.rand(4, 3, device=device),
        ]

    average, p = tensors(), tensors()
    p[-1] = p[-1][0]
    assert sorted(check(ema, average, p, 0.5)).count("list") == 3


def test_a_list_of_numbers_and_a_shared_tensor(device):
    def step(p, g, lr, scale, flip=False):
        p -= (-lr if flip else lr) * g * scale

    rates = [0.5**i for i in range(len(SHAPES))]
    for scale in (torch.tensor(3.0, device=device), torch.tensor(3), torch.tensor(3).to(device)):
        assert len(check(step, *lists(2, device), rates, scale, flip=True)) <= 2


def test_each_member_may_count_its_own_steps(device):
    def counted(p, g, m, v, step, lr):
        step += 1
        adamw(p, g, m, v, step, lr, 0.5, 0.75)

    steps = [torch.tensor(float(i), device=device) for i in range(len(SHAPES))]
    assert set(check(counted, *lists(4, device), steps, 0.1)) == {"list"}


def test_results_and_gradients(device):
    op = torchops.elementwise(lambda x, a: (x.sin() * a, x > 0.5))
    (xs,) = lists(1, device)
    expected = [op.__wrapped__(x, 2.0) for x in xs]
    torch.testing.assert_close(op.foreach(xs, a=2.0), expected)
    assert len(torchops.explain(op.foreach, tuple(xs), 2.0)) <= 2

    xs[0].requires_grad_()
    op.foreach(xs, 2.0)[0][0].sum().backward()
    torch.testing.assert_close(xs[0].grad, 2 * xs[0].cos())
    assert op.foreach([], 2.0) == []
    assert torchops.elementwise(ema).foreach(*lists(2, device), 0.5) is None


def test_views_in_a_list(device):
    def fn(x, scale):
        first, second = x.chunk(2)
        first += second * scale[:, None]

    xs = [torch.rand(2 * n, 3, device=device) for n in (1, 4, 5)]
    check(fn, xs, [torch.rand(n, device=device) for n in (1, 4, 5)])


def freed():
    x = torch.ones(3)
    x.untyped_storage().resize_(0)
    return x


def made_in_inference_mode():
    with torch.inference_mode():
        return torch.ones(3)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda p, g: g.pop(), "`average` has 4, `p` has 3"),
        (lambda p, g: g.__setitem__(3, torch.ones(4)), "(?s)must broadcast.*member 3"),
        (lambda p, g: g.__setitem__(3, torch.ones(2, 3)), "(?s)what is written.*member 3"),
        (lambda p, g: g.__setitem__(3, None), "(?s)lerp_.*member 3"),
        (lambda p, g: g.__setitem__(3, torch.ones(3).to_sparse()), "(?s)member 3"),
        (lambda p, g: g.__setitem__(3, torch.ones(3) * 1j), "(?s)complex.*member 3"),
        (lambda p, g: g.__setitem__(3, freed()), "no memory behind it"),
        (lambda p, g: p.__setitem__(3, made_in_inference_mode()), "inference tensor"),
        (lambda p, g: p[3].requires_grad_(), "(?s)a gradient is needed.*member 3"),
        (lambda p, g: p.__setitem__(3, p[1]), "of member 3 overlaps `average` of member 1"),
        (lambda p, g: g.__setitem__(3, p[0]), "`p` of member 3 overlaps `average` of member 0"),
    ],
)
def test_a_refusal_for_one_member_leaves_all_unwritten(spoil, words):
    p, g = lists(2, "cpu", [(3,)] * 4)
    spoil(p, g)
    before = [x.clone() for x in p]
    with pytest.raises((RuntimeError, TypeError, ValueError), match=words):
        torchops.elementwise(ema).foreach(p, g, 0.5)
    torch.testing.assert_close(p, before, rtol=0, atol=0)


def test_an_iterator_is_no_list():
    with pytest.raises(TypeError, match=r"Put `list\(...\)` around"):
        torchops.elementwise(ema).foreach(iter([torch.ones(1)]), torch.ones(1), 0.5)
    with pytest.raises(TypeError, match=r"`average`\. For lists, call its `foreach`"):
        torchops.elementwise(ema)([torch.ones(1)], [torch.ones(1)], 0.5)


def test_a_member_of_a_subclass_takes_the_plain_function():
    class Marked(torch.Tensor):
        pass

    average, p = lists(2, "cpu", [(3,)] * 3)
    p[1] = p[1].as_subclass(Marked)
    assert check(ema, average, p, 0.5) == ["flat", "reference", "flat"]

    before, p[2] = [x.clone() for x in average], torch.ones(4)
    with pytest.raises(RuntimeError, match=r"(?s)must broadcast.*member 2"):
        torchops.elementwise(ema).foreach(average, p, 0.5)
    torch.testing.assert_close(average, before, rtol=0, atol=0)


def test_under_torch_compile_and_force():
    op = torchops.elementwise(ema)
    average, p = [torch.zeros(2), torch.zeros(3)], [torch.ones(2), torch.ones(3)]
    torch.compile(lambda: op.foreach(average, p, 0.5), backend="aot_eager", fullgraph=True)()
    assert_same(average[1], [0.5] * 3)
    for kernel in ("reference", "strided"):
        with torchops.force(kernel):
            assert check(ema, average, p, 0.5, op=op) == [kernel] * 2


@pytest.mark.gpu
def test_a_cuda_graph_reads_the_learning_rate_as_it_replays():
    op, lr = torchops.elementwise(lion), torch.tensor(0.0, device="cuda")
    p, g, m = lists(3, "cuda")
    op.foreach(p, g, m, lr)
    start, graph = [x.clone() for x in p], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        op.foreach(p, g, m, lr)
    for rate in (0.5, 0.25):
        lr.fill_(rate)
        graph.replay()
    torch.testing.assert_close(p, [x - 0.75 for x in start])


def test_training_follows_pytorchs_adamw(device):
    def model():
        torch.manual_seed(0)
        layers = [torch.nn.Linear(8, 33), torch.nn.Tanh(), torch.nn.Linear(33, 1)]
        return torch.nn.Sequential(*layers).to(device)

    ours, stock, op = model(), model(), torchops.elementwise(adamw)
    optimizer = torch.optim.AdamW(stock.parameters(), lr=0.01)
    p = list(ours.parameters())
    m, v = ([torch.zeros_like(x) for x in p] for _ in range(2))
    x = torch.randn(64, 8, device=device)
    for step in range(1, 101):
        losses = [(each(x) - x[:, :1].sin()).square().mean() for each in (ours, stock)]
        grads = torch.autograd.grad(losses[0], p)
        with torch.no_grad():
            op.foreach(p, grads, m, v, step, 0.01)
        optimizer.zero_grad()
        losses[1].backward()
        optimizer.step()
    assert losses[0] < 0.01
    torch.testing.assert_close(p, list(stock.parameters()), rtol=1e-3, atol=1e-4)
    assert op._traces == 1


def test_the_example(pytestconfig, capsys):
    runpy.run_path(pytestconfig.rootpath / "examples/optimizer.py")["main"]()
    stock, ours, with_lion = (float(x.split()[-1]) for x in capsys.readouterr().out.splitlines())
    assert ours == pytest.approx(stock, rel=0.01)
    assert with_lion < 0.05
