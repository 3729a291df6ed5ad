"""Views of a formula's arguments: they copy nothing, and their gradients are packed."""

import random

import pytest
import torch
import torch.nn.functional as F

import torchops
from tests.support.bounds import assert_same
from tests.support.observing import ops_seen
from tests.support.published_formulas import (
    ada_ln,
    assert_matches,
    interleaved_swiglu,
    packed_lstm_cell,
)


def leaves(*shapes, device="cpu", dtype=torch.float32):
    return [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]


PUBLISHED = {
    ada_ln: [(3, 40, 264), (3, 40, 264), (3, 792)],
    packed_lstm_cell: [(37, 1056), (37, 1056), (1056,), (37, 264)],
    interleaved_swiglu: [(3, 37, 530)],
}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("fn", PUBLISHED)
def test_published_formulas(device, fn, dtype):
    assert_matches(fn, *leaves(*PUBLISHED[fn], device=device, dtype=dtype))


@pytest.mark.parametrize("fn", PUBLISHED)
def test_nothing_is_copied_zeroed_or_added(device, fn):
    op, inputs = torchops.elementwise(fn), leaves(*PUBLISHED[fn], device=device)
    y = op(*inputs)
    y = y[0] if isinstance(y, tuple) else y
    grad = torch.ones_like(y)
    with torch.profiler.profile() as profile:
        op(*inputs)
        torch.autograd.grad(y, inputs, grad)
    names = {event.name for event in profile.events()}
    assert "torchops::_elementwise_backward" in names
    assert not names & {"aten::copy_", "aten::cat", "aten::zero_", "aten::add_", "aten::sum"}


VIEWS = {
    "gaps": lambda x: x[1:, ::3] * x[:-1, 1::3].sin(),
    "overlaps": lambda x: (x[:, 1:] - x[:, :-1]).square() * x[:, :1],
    "the whole and a part": lambda x: x * x[0] + x[..., None, 2],
    "outer": lambda x: x[:, None, :].cos() * x[:, :, None],
    "split": lambda x: (lambda a, b, c: (a * c, b.exp()))(*x.split([3, 6, 3], dim=-1)),
    "unbind": lambda x: sum(part.tanh() * i for i, part in enumerate(x.unbind(0))),
    "0-d": lambda x: x[2, 3] * x[-1] + x[0][0].double(),
    "expand": lambda x: x[:, :1].expand(2, -1, 5).exp(),
    "expand_as": lambda x: x[0].expand_as(x.sin()) * 2,
    "view": lambda x: (lambda a, b: a * b.sigmoid())(*x.view(-1, 2, 2, 3).unbind(2)),
    "unflatten": lambda x: x.unflatten(1, (6, 2))[..., 0] * x.unflatten(1, (2, 6))[:, 1],
    "transposes": lambda x: x.t()[:6] * x.permute(1, 0).narrow(0, 6, 6) + torch.select(x.T, 0, 1),
    "squeeze": lambda x: torch.unsqueeze(x, 0).squeeze().sin(),
    "detached": lambda x: x.detach()[:, :1] * x,
    "of a sum": lambda x: torch.mul(*(x.sin() + x[0] * x[0, 0]).chunk(2, 1)),
    "of casts": lambda x: x[0].double()[:, None] * (1 + x[1].detach().double().exp()).unsqueeze(0),
    "of views of values": lambda x: ((x * 2)[1:] + x[:-1]).tanh()[:, 3],
    "empty": lambda x: x[:, 5:5] * x[:, :1],
}
LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.t().contiguous().t(),
    "sliced": lambda x: x.repeat(2, 2)[1:7, ::2],
    "expanded": lambda x: x[0].expand(6, 12),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", VIEWS)
def test_each_kind_of_view_in_each_layout(device, name):
    op = torchops.elementwise(VIEWS[name])
    for layout in LAYOUTS.values():
        x = layout(torch.randn(6, 12, device=device)).detach().requires_grad_()
        assert_matches(VIEWS[name], x, op=op)


@pytest.mark.slow
@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_even_and_odd_elements_are_read_and_written_as_pairs(device, dtype):
    def rotate(x, cos, sin):
        even, odd = x[..., ::2], x[..., 1::2]
        return even * cos - odd * sin, even * sin + odd * cos

    def swap(x):
        even, odd = x[..., ::2], x[..., 1::2]
        kept = even.clone()
        even.copy_(odd)
        odd.copy_(kept)

    memory, cos, sin = leaves((70, 532), (264,), (70, 1), device=device, dtype=dtype)
    for start, is_aligned in ((0, True), (2, True), (1, False)):
        x = memory.detach()[:, start : start + 528].requires_grad_()
        assert_matches(rotate, x, cos, sin)
        expected = x.detach().unflatten(1, (-1, 2)).flip(2).flatten(1)
        (launch,) = torchops.explain(torchops.elementwise(swap), x.detach())
        assert (launch.kernel != "strided") == is_aligned
        assert_same(x.detach(), expected)


def test_a_packed_gradient_has_its_arguments_layout(device):
    x = torch.randn(2, 8, 5, 5, device=device).to(memory_format=torch.channels_last)
    _, gradient = assert_matches(lambda x: torch.mul(*x.chunk(2, 1)), x.requires_grad_())
    assert gradient.stride() == x.stride()


def test_a_part_whose_result_has_no_gradient_gets_zeros(device):
    (x,) = leaves((4, 6), device=device)
    first, _ = torchops.elementwise(lambda x: [part * 2 for part in x.chunk(2, 1)])(x)
    assert_same(torch.autograd.grad(first.sum(), x)[0][0], [2, 2, 2, 0, 0, 0])


def test_second_derivatives(device):
    inputs = leaves((3, 8), (3, 8), (8,), (3, 2), device=device, dtype=torch.float64)
    assert torch.autograd.gradgradcheck(torchops.elementwise(packed_lstm_cell), inputs)


def test_views_are_made_again_for_each_shape():
    def fn(x, width):
        parts = x.split(width, -1)
        return sum(part[..., 0] * (i + 1) for i, part in enumerate(parts)).bfloat16() * x[0, ...]

    op = torchops.elementwise(fn)
    for shape, width in (((4,), 2), ((4, 4), 2), ((6, 6), 3), ((6, 6), 2), ((9,), 4), ((4, 4), 2)):
        x = torch.randint(9, shape).float()
        torch.testing.assert_close(op(x, width), fn(x, width))


def test_a_changing_slice_is_traced_once():
    op, x = torchops.elementwise(lambda x, n: x[: n + 1] * 2), torch.arange(100.0)
    for n in range(100):
        assert_same(op(x, n), 2 * x[: n + 1])
    assert op._traces == 1


def test_a_view_that_is_returned_is_one():
    x = torch.randn(2, 4)
    first, y = torchops.elementwise(lambda x: (x[:, :2], x[:, 2:].exp()))(x)
    assert (first.data_ptr(), first.shape) == (x.data_ptr(), (2, 2))
    torch.testing.assert_close(y, x[:, 2:].exp())


@pytest.mark.parametrize("first", [lambda x: x[0], lambda x: x.exp()])
def test_a_result_whose_hook_would_be_passed_by_is_refused(first):
    def fn(x, copy):
        y = first(x)
        return y.clone() if copy else y, y[0] * y

    op, (x,) = torchops.elementwise(fn), leaves((2, 2))
    with pytest.raises(RuntimeError, match="makes another result from it by way of a view"):
        op(x, False)
    assert_matches(fn, x, op=op, copy=True)


def test_a_mode_sees_one_op_each_way():
    op, (x,) = torchops.elementwise(interleaved_swiglu), leaves((2, 4))
    grad = torch.ones(2, 2)
    seen = ops_seen(lambda: torch.autograd.grad(op(x), x, grad))
    assert [name for name in seen if name != "detach"] == [
        "_elementwise_forward",
        "_elementwise_backward",
    ]


def test_the_weight_of_prelu_may_have_other_uses():
    def fn(x, weight):
        return F.prelu(x, weight) + weight[:, None] * torchops.prelu(-x, weight)

    assert_matches(fn, *leaves((2, 3, 4), (3,)))


def random_view(generator, shape):
    index = []
    for size in shape:
        start = generator.randrange(size)
        whole = slice(generator.choice([None, start]), None, generator.choice([1, 1, 2, 3]))
        index += [generator.choice([start - size, whole, whole])]
        index += [None] * (generator.random() < 0.3)
    return tuple(index)


def test_random_slices_have_the_plain_gradient(device):
    """One kernel serves them all, since the formula is the same to it."""
    generator = random.Random(0)
    for _ in range(60):
        shape = [generator.randint(1, 6) for _ in range(generator.randint(1, 4))]
        order = generator.sample(range(len(shape)), len(shape))
        x = torch.empty_permuted(shape, order, device=device).normal_().requires_grad_()
        text = ", ".join(f"x[{random_view(generator, shape)}] * 2" for _ in range(2))
        assert_matches(eval(f"lambda x: ({text})"), x)


@pytest.mark.parametrize(
    ("fn", "error", "words"),
    [
        (lambda x: x.chunk(4, 2)[0] * 2, IndexError, r"`chunk` of `x` fails: .*\[-2, 1\]"),
        (lambda x: x[7] * 2, IndexError, "indexing `x` fails: index 7"),
        (lambda x: (x + 1).mul_(2).chunk(2)[0], RuntimeError, "`chunk` of a value made from `x`"),
        (lambda x: (y := x * 2, y.data.round_(), y[0])[2], RuntimeError, "written in place"),
        (lambda x: (x.half() == x[0, 0])[0, 0], RuntimeError, "which operands are 0-d"),
        (lambda x: (x[0, 0] * torch.ones(1))[0], RuntimeError, "a constant"),
        (lambda x: x.sin()[0].add_(1), RuntimeError, "writes in place to a value that is viewed"),
        (lambda x: x[: x[0, 0].long()] * 2, RuntimeError, "a tensor as an index.*Pass an int"),
        (lambda x: x[x > 0] * 2, RuntimeError, "indexing `x` by a tensor.*torch.where"),
        (lambda x: x[[0, 1]] * 2, RuntimeError, "indexing `x` by a tensor or a list"),
        (lambda x: x.view(-1) * 2, RuntimeError, "`view` of `x` joins axes.*before the call"),
        (lambda x: x.flatten() * 2, RuntimeError, "`flatten` of `x` joins axes"),
        (lambda x: x.view(torch.int32) * 2, RuntimeError, "changes the dtype"),
        (lambda x: sum(x[i, j] for i in range(4) for j in range(6)), RuntimeError, "24 tensors"),
    ],
)
def test_refusals(fn, error, words):
    with pytest.raises(error, match=words) as raised:
        torchops.elementwise(fn)(torch.ones(4, 6))
    assert f'"{__file__}", line {fn.__code__.co_firstlineno}\n' in str(raised.value)


def test_a_view_that_fails_for_a_later_shape():
    op = torchops.elementwise(lambda x: x.reshape(-1) * x[2])
    assert_same(op(torch.arange(3.0)), [0, 2, 4])
    with pytest.raises(IndexError, match="index 2 is out of bounds"):
        op(torch.ones(2))
    with pytest.raises(RuntimeError, match="joins axes"):
        op(torch.ones(3, 3))
