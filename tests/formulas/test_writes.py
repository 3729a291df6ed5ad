"""A formula that writes to its arguments does what its plain function does, or writes nothing."""

import pytest
import torch
import torch.nn.functional as F

import torchops
from tests.support.bounds import assert_same
from tests.support.observing import fused_ops, ops_seen
from tests.support.published_formulas import lion


def write_to(out, x, bias):
    out.copy_(F.silu(x + bias))


def add_to(out, x, bias):
    out += F.silu(x + bias)
    return out


def swap(out, x, bias):
    old = out.clone()
    out[:] = x * bias
    x[...] = old
    return old + out


def parts(out, x, bias):
    out[:, ::2] += x[:, 1::2]
    out[:, 1::2] = 3.0
    x[:1, ::2].mul_(bias[::2])


def from_a_copy(out, x, bias):
    old = out.double()
    out[:, :35] = old[:, :35] * bias[35:] - old[:, 35:]
    out[:, 35:] = old[:, :35] + old[:, 35:]


def with_out(out, x, bias):
    torch.maximum(out, x, out=out)
    torch.mul(out, bias, out=x)


def smaller_too(out, x, bias):
    out.mul_(bias)
    bias.add_(1)
    x.sub_(bias)


def fills(out, x, bias):
    out.zero_().add_(bias)
    x.masked_fill_(x > 0, 2).clamp_(min=-1)
    F.relu(bias, inplace=True)


@pytest.mark.parametrize(
    "fn", [write_to, add_to, swap, parts, from_a_copy, with_out, smaller_too, fills]
)
def test_writes_match_the_plain_function(device, fn):
    def operands():
        torch.manual_seed(1)
        return [torch.randn(shape).to(device) for shape in ((67, 70), (67, 70), (70,))]

    op, found, expected, returned = torchops.elementwise(fn), operands(), operands(), []
    assert set(fused_ops(lambda: returned.append(op(*found)))) == {f"elementwise({fn.__name__})"}
    torch.testing.assert_close([returned[0], *found], [fn(*expected), *expected])
    assert [x._version > 0 for x in found] == [x._version > 0 for x in expected]
    assert (returned[0] is found[0]) == (fn is add_to)


def test_a_destination_may_have_any_layout_and_dtype(device):
    x, bias = torch.randn(9, 8, device=device), torch.randn(8, device=device)
    memory = torch.zeros(8, 20, dtype=torch.bfloat16, device=device)
    torchops.elementwise(write_to)(memory[:, 1:19:2].t(), x, bias)
    torch.testing.assert_close(memory[:, 1:19:2].t(), F.silu(x + bias).bfloat16())
    assert not memory[:, ::2].any()


def kahan_in_place(p, rest, update):
    rest.add_(update)
    old = p.clone()
    p.add_(rest)
    rest.add_(old.sub_(p))


def kahan_as_in_books(p, error, update):
    y = update - error
    total = p + y
    error.copy_((total - p) - y)
    p.copy_(total)


@pytest.mark.parametrize("kahan", [kahan_in_place, kahan_as_in_books])
def test_compensated_sums_see_the_rounding_to_16_bits(device, kahan):
    op = torchops.elementwise(kahan)
    p, rest, update = (torch.full((3,), x).to(device, torch.bfloat16) for x in (1, 0, 2**-10))
    for _ in range(256):
        op(p, rest, update)
    assert_same(p, [1.25] * 3)


def test_a_backward_notices_a_write(device):
    p = torch.ones(3, device=device, requires_grad=True)
    loss = p.square().sum()
    with torch.no_grad():
        torchops.elementwise(lion)(p, torch.ones_like(p), torch.zeros_like(p), 0.5)
    assert_same(p.detach(), [0.5] * 3)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def hidden(p, g):
    with torch.no_grad():
        p -= g


def by_data(p, g):
    p.data -= g.data


@pytest.mark.parametrize("fn", [hidden, by_data, lambda p, g: p.data.sub_(g.detach())])
def test_a_write_that_autograd_does_not_see_needs_no_gradient(fn):
    p = torch.ones(2, requires_grad=True)
    torchops.elementwise(fn)(p, torch.ones(2, requires_grad=True))
    assert_same(p.detach(), [0, 0])


class Dirty(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def beside_a_result(out, x):
    out.add_(1)
    return x * 2


@pytest.mark.parametrize(
    ("fn", "name"),
    [
        (lambda out, x: out.copy_(x), "out"),
        (lambda out, x: (out.add_(1), x.mul_(2)), "x"),
        (lambda out, x: Dirty.apply(x), "x"),
        (beside_a_result, "out"),
    ],
)
def test_with_a_gradient_nothing_is_written(fn, name):
    out, x = torch.zeros(2), torch.ones(2, requires_grad=True) * 1
    with pytest.raises(RuntimeError, match=f"in place to `{name}`, but a gradient is needed"):
        torchops.elementwise(fn)(out, x)
    assert (out.tolist(), x.tolist()) == ([0, 0], [1, 1])
    with torch.no_grad():  # the remedy
        torchops.elementwise(fn)(out, x)
    assert (out.tolist(), x.tolist()) != ([0, 0], [1, 1])


def test_a_destination_may_also_be_an_argument_that_is_read_first(device):
    x, bias = torch.randn(2, 300, device=device)
    expected = F.silu(x + bias)
    torchops.elementwise(write_to)(x, x, bias)
    torch.testing.assert_close(x, expected)


def reads_later(out, x):
    out += 1
    out *= x


@pytest.mark.parametrize(
    ("fn", "operands", "words"),
    [
        (reads_later, lambda m: (m, m), "`x` overlaps `out`, which is written. Pass a clone"),
        (lambda out, x: (out.add_(1), x.detach()), lambda m: (m, m), "`x` overlaps `out`"),
        (lambda out, x: out.copy_(x), lambda m: (m[1:], m[:-1]), "`x` overlaps `out`"),
        (lambda out, x: out.add_(x), lambda m: (m, m[0]), "`x` overlaps `out`"),
        (lambda out, x: out.add_(x), lambda m: (m, m.t()), "`x` overlaps `out`"),
        (lambda a, b: (a.add_(1), b.add_(1)), lambda m: (m, m), "a call of its own"),
        (lambda x: x[1:].add_(x[:-1]), lambda m: (m,), r"`x\[...\]` overlaps"),
        (lambda out: out.add_(1), lambda m: (m[0].expand(2, 4),), "`out`, which overlaps itself"),
        (lambda x: x.expand(2, 4, 4).add_(1), lambda m: (m,), "overlaps itself"),
        (lambda out, x: out.add_(x), lambda m: (m[0], m[1:]), r"`out` has shape \[4\], but"),
        (lambda out, x: out.add_(x), lambda m: (m[0, 0], m[1]), "`out`, which has no axes"),
        (lambda out, x: torch.neg(x, out=out), lambda m: (m[1:], m[0]), "never resizes"),
        (lambda x: x.contiguous().add_(1), lambda m: (m,), "may or may not copy"),
        (lambda x: x.add_(1)[0].add_(1), lambda m: (m,), "was written in place"),
        (lambda x: (x[0].zero_(), (x * 2)[0]), lambda m: (m,), "read after a write to part"),
        (lambda x: None, lambda m: (m,), "writes to no argument"),
    ],
)
def test_a_refused_write_leaves_all_as_it_was(device, fn, operands, words):
    memory = torch.arange(16.0, device=device).view(4, 4)
    with pytest.raises(RuntimeError, match=words):
        torchops.elementwise(fn)(*operands(memory))
    assert memory.flatten().tolist() == [*range(16)]
    assert memory._version == 0


def test_inference_tensors():
    op = torchops.elementwise(lambda x: x.add_(1))
    with torch.inference_mode():
        x = op(torch.zeros(2))
    with pytest.raises(RuntimeError, match="`x`, which is an inference tensor"):
        op(x)
    assert_same(x, [1, 1])


def test_a_mode_sees_the_write_as_a_copy(device):
    out, x, bias = torch.ones(3, 5, device=device).clone().unbind()
    op = torchops.elementwise(add_to)
    assert ops_seen(op, out, x, bias) == ["_elementwise_forward", "copy_"]
    torch.testing.assert_close(out, 1 + F.silu(x + bias))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_named_formula_says_in_its_schema_that_it_writes():
    torchops.elementwise(lion, name="writes::lion")
    assert torch.ops.writes.lion.default._schema.is_mutable
    step = lambda p, g, m: torch.ops.writes.lion(p, g, m, 0.25)  # noqa: E731
    for call in (step, torch.compile(step, backend="aot_eager")):
        p, g, m = torch.ones(2), torch.ones(2), torch.zeros(2)
        assert call(p, g, m) is None
        assert_same(p, [0.75] * 2)

    def undeclared(x) -> torch.Tensor:
        return x.add_(1)

    with pytest.raises(RuntimeError, match=r"writes to `x`, which its schema"):
        torchops.elementwise(undeclared, name="writes::undeclared")(torch.ones(2))
