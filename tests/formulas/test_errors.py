"""What `torchops.elementwise` refuses. Each error names the operation and the user's line."""

import enum
import functools
import os
import random
import types

import pytest
import torch
import torch.nn.functional as F

import torchops
from tests.support.bounds import assert_same
from tests.support.published_formulas import snake
from tests.support.versions import needs_torchscript

WEIGHT = torch.ones(3)
SETTINGS = {"limit": 7.0}
CONFIG = types.SimpleNamespace(limit=7.0)
MODULE = types.ModuleType("settings")
MODULE.limit = 7.0
LAYER = torch.nn.LeakyReLU()


class Mode(enum.Enum):
    SOFT = 1

    def limit(self):
        return CONFIG.limit


REFUSED = [
    ("`mean`", lambda x: x - x.mean()),
    ("`sum`", lambda x: x / x.sum(-1, keepdim=True)),
    ("`softmax`", lambda x: F.softmax(x, -1)),
    ("`cumsum`", lambda x: x.cumsum(0)),
    ("`matmul`", lambda x: x @ x),
    ("`outer`", lambda x: torch.outer(x, x)),
    ("`max`", lambda x: x / x.max()),
    ("`glu`", lambda x: F.glu(x)),
    ("`flip`", lambda x: x.flip(0)),
    ("`rms_norm` of `x` .*not a supported", lambda x: F.rms_norm(x, (3,), x)),
    ("`layer_norm` of `x` .*not a supported", lambda x: F.layer_norm(x, (3,))),
    ("`cat` of `x`", lambda x: torch.cat([x, x])),
    ("`mean` of a value made from `x`.*Return that value", lambda x: x.exp().mean()),
    ("`expand_as`", lambda x: x.new_ones(()).expand_as(x)),
    ("indexing", lambda x: x[x > 0]),
    ("`rand_like`.* random", lambda x: x + torch.rand_like(x)),
    ("`randn`.* random", lambda x: x + torch.randn(())),
    ("`dropout`.* random", lambda x: F.dropout(x, 0.5)),
    ("`rrelu`.* random", lambda x: F.rrelu(x, training=True)),
    ("`if` on a tensor", lambda x: x if x > 0 else -x),
    ("`item`", lambda x: x * x.item()),
    ("`shape`", lambda x: x / x.shape[-1]),
    ("`size`", lambda x: x / x.size(0)),
    ("`dim`", lambda x: x * x.dim()),
    ("`numel`", lambda x: x / x.numel()),
    ("`__len__`", lambda x: x / len(x)),
    ("`requires_grad`", lambda x: x * x.requires_grad),
    ("`dim`", lambda x: torchops.add_bias(x, x, 0)),
    ("fixed shape", lambda x: x * torch.tensor([1.0, 2, 3])),
    ("fixed shape", lambda x: x + torch.zeros(3)),
    ("`i0` of `x` is not among.*pass it as an argument", lambda x: x.i0()),
    ("`polygamma`", lambda x: x.polygamma(2)),
    ("complex", lambda x: (x * 1j).real),
    ("`WEIGHT` is a captured tensor", lambda x: x * WEIGHT),
    ("`SETTINGS` is outside state", lambda x: x * SETTINGS["limit"]),
    ("`CONFIG.limit` is outside state", lambda x: x * CONFIG.limit),
    ("`MODULE.limit` is outside state", lambda x: x * MODULE.limit),
    ("`LAYER` is outside state", lambda x: LAYER(x)),
    ("`Mode.SOFT.limit` is outside state", lambda x: x * Mode.SOFT.limit()),
    ("`random.random` is outside state", lambda x: x * random.random()),
    ("`os.environ` is outside state", lambda x: x * float(os.environ["SCALE"])),
    ("`globals` reads outside state", lambda x: x * globals()["LIMIT"]),
    ("`torch.is_grad_enabled`", lambda x: x * torch.is_grad_enabled()),
    ("more than 2,000 operations", lambda x: sum(x.sin() for _ in range(10**9))),
    ("must return tensors, but returns a float", lambda x: (x, 1.0)),
    ("1 to 4 tensors", lambda x: (x,) * 5),
]


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize(("words", "fn"), REFUSED, ids=[words for words, _ in REFUSED])
def test_refused(device, words, fn, requires_grad):
    x = torch.ones(3, device=device, requires_grad=requires_grad) * 1
    op = torchops.elementwise(fn)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=words) as error:
            op(x)
    assert f'"{__file__}", line {fn.__code__.co_firstlineno}\n' in str(error.value)
    assert_same(x.detach(), [1, 1, 1])


def test_the_line_is_that_of_the_operation_even_if_the_formula_catches_the_error():
    def helper(x):
        return x.amax()

    def fn(x):
        try:
            return helper(x)
        except RuntimeError:
            return x

    with pytest.raises(
        RuntimeError, match=r"elementwise\(fn\): `amax`.*\n.*\n +return x.amax\(\)$"
    ):
        torchops.elementwise(fn)(torch.ones(3))


def test_state_behind_a_decorator_a_default_or_a_write_is_found():
    count = 0

    def counting(x):
        nonlocal count
        count += 1
        return x

    def importing(x):
        from torch import is_grad_enabled

        return x * is_grad_enabled()

    hidden = torch.no_grad()(lambda x: x * CONFIG.limit)
    for fn, words in (
        (counting, "`count` is outside state, and is written"),
        (importing, "`torch` is imported inside"),
        (lambda x: hidden(x), "CONFIG"),
        (lambda x, w=WEIGHT: x * w, "captured tensor"),
        (functools.partial(torch.mul, other=WEIGHT), "captured tensor"),
    ):
        with pytest.raises(RuntimeError, match=words):
            torchops.elementwise(fn)(torch.ones(3))


def test_a_reduction_in_a_custom_backward():
    class Centred(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad - grad.sum()

    with pytest.raises(RuntimeError, match=r"`sum`[^$]*grad - grad.sum"):
        torchops.elementwise(lambda x: Centred.apply(x))(torch.ones(3, requires_grad=True))


def test_an_operation_with_no_derivative():
    with pytest.raises(RuntimeError, match=r"floor_divide is not implemented. Detach[^$]*x // 2"):
        torchops.elementwise(lambda x: x // 2)(torch.ones(3, requires_grad=True))


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript():
    with pytest.raises(RuntimeError, match="`snake` is TorchScript"):
        torchops.elementwise(torch.jit.script(snake))(torch.ones(3), torch.ones(3))


def test_bad_arguments():
    op, x = torchops.elementwise(snake), torch.ones(2, 3)
    for error, words, arguments in (
        (
            RuntimeError,
            r"`alpha` of shape \[4\] meets earlier ones of shape \[2, 3\]",
            (x, torch.ones(4)),
        ),
        (RuntimeError, "1 to 20 tensors, but got 0", (1.0, 2.0)),
        (RuntimeError, "1 to 20 tensors, but got 21", (x,) * 21),
        (TypeError, "one is a list", (x, [1.0])),
        (TypeError, "alpha", (x,)),
    ):
        with pytest.raises(error, match=words):
            op(*arguments)
    torch.testing.assert_close(op(x, x), snake(x, x))


@pytest.mark.parametrize("name", ["snake", "a::b::c", "a::b(Tensor x)", "aten::snake", 3])
def test_bad_names(name):
    with pytest.raises(ValueError, match="name"):
        torchops.elementwise(snake, name=name)


def test_the_helper_op_takes_only_its_own_handles():
    with pytest.raises(RuntimeError, match="not a formula"):
        torch.ops.torchops._elementwise(torch.ones(1), [torch.ones(1)])


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: torch.ops.torchops.activation(x, "leaky_relu", param=[0.5]), "'param'"),
        (lambda x: torch.ops.torchops.activation(x), "'act'"),
        (lambda x: torch.ops.torchops.add_bias(x), "'bias'"),
        (lambda x: torch.ops.torchops.gated(x, x, residual=x), "'residual'"),
        (lambda x: torch.ops.torchops.add_bias(x, x, accumulate=True), "'accumulate'"),
        (lambda x: torch.ops.torchops.add_bias_(x * 1, x, out=x * 1), "'out'"),
        (lambda x: torch.ops.torchops.binary(x, x, "add", x), "too many"),
    ],
)
def test_a_built_in_op_must_be_called_as_its_schema_says(call, words):
    with pytest.raises(TypeError, match=words):
        torchops.elementwise(call)(torch.ones(3))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: torchops.activation(x, "clamp"),
        lambda x: torchops.activation(x, "threshold", (0.5,)),
        lambda x: torchops.activation(x, "celu", (0.0,)),
        lambda x: torchops.activation(x * 1, "leaky_relu", (0.1, 0.2), inplace=True),
        lambda x: torchops.activation(x, "relu", keep="input"),
        lambda x: torchops.bias_act(x, x, "gleu"),
        lambda x: torchops.gated(x, x, "softshrink", (-1.0,)),
        lambda x: torchops.add_bias(x, None),
        lambda x: torchops.binary(x, 2.0, "times"),
    ],
)
def test_a_built_in_op_raises_what_it_does_outside_a_formula(call):
    with pytest.raises((RuntimeError, TypeError, ValueError)) as outside:
        call(torch.ones(3))
    with pytest.raises(outside.type) as inside:
        torchops.elementwise(call)(torch.ones(3))
    assert str(inside.value) == str(outside.value)


def test_a_number_is_no_bias():
    with pytest.raises(RuntimeError, match="'Tensor' for argument 'bias'"):
        torchops.elementwise(lambda x: torchops.add_bias(x, 2.0))(torch.ones(3))
