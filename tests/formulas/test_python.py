"""A formula follows its Python: code that is edited, enums, and questions about its arguments."""

import enum
import math
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn

import torchops
from tests.support.bounds import assert_same

# Every formula here is x times a constant, so that few kernels are compiled.
X = torch.ones(2)
SCALE, DEFAULT = 2.0, 0.75


def test_code_and_defaults_that_are_replaced_as_by_autoreload(monkeypatch):
    def helper(x, scale=2.0, *, flip=False):
        return x * (-scale if flip else scale)

    def formula(x, gain=1.0):
        return helper(x, *([] if round(gain) == 1 else [5.0]))

    op = torchops.elementwise(formula)
    for edit in (
        lambda: None,
        lambda: setattr(helper, "__defaults__", (5.0,)),
        lambda: setattr(helper, "__kwdefaults__", {"flip": True}),
        lambda: setattr(helper, "__code__", (lambda x, scale, *, flip: x * scale).__code__),
        lambda: setattr(helper, "__defaults__", (2.0,)),
        lambda: setattr(formula, "__defaults__", (3.0,)),
        lambda: monkeypatch.setitem(globals(), "round", lambda number: 1),
    ):
        edit()
        assert_same(op(X), formula(X))


def test_a_backward_that_is_patched():
    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2.0)
        backward = staticmethod(lambda ctx, grad: -grad)

    op, x = torchops.elementwise(lambda x: Reverse.apply(x)), X.clone().requires_grad_()
    before = op(x)
    Reverse.backward = staticmethod(lambda ctx, grad: grad * 5.0)
    assert_same(torch.autograd.grad(op(x).sum(), x)[0], [5, 5])
    assert_same(torch.autograd.grad(before.sum(), x)[0], [-1, -1])


class Mode(enum.Enum):
    LOW, HIGH = 2.0, 5.0

    def __repr__(self):
        return "a mode"

    def __lt__(self, other):
        return self.value < other.value

    def scale(self):
        return SCALE

    @property
    def factor(self):
        return SCALE


class Lists(enum.Enum):
    A = [2.0]  # noqa: RUF012


class Options(NamedTuple):
    gain: float

    def scaled(self):
        return self.gain * SCALE


class Scaled(float):
    def __neg__(self):
        return SCALE


@pytest.mark.parametrize(
    ("words", "fn", "argument"),
    [
        ("Mode.scale", lambda x, m: x * m.scale(), Mode.LOW),
        ("Mode.scale", lambda x, m: x * m[0].scale(), (Mode.LOW,)),
        ("Mode.factor", lambda x, m: x * Mode.LOW.factor, None),
        ("Mode.factor", lambda x, m: x * getattr(Mode(2.0), "factor"), None),  # noqa: B009
        ("Mode.factor", lambda x, m: x * getattr(*m), (Mode.LOW, "factor")),
        ("Lists.value", lambda x, m: x * m.value[0], Lists.A),
        ("Options.scaled", lambda x, m: x * m.scaled(), Options(1.0)),
        ("Options.scaled", lambda x, m: x * Options(1.0).scaled(), None),
        ("Scaled.__neg__", lambda x, m: x * -m, Scaled(1)),
    ],
)
def test_what_a_constants_own_class_could_change_is_refused(words, fn, argument):
    with pytest.raises(RuntimeError, match=f"`{words}` is outside state"):
        torchops.elementwise(fn)(X, argument)


def test_enums_and_named_tuples_are_constants():
    op = torchops.elementwise(lambda x, m, o: x * (o._replace().gain if m is Mode.LOW else m.value))
    assert_same(op(X, Mode.LOW, Options(2.0)), [2, 2])
    assert_same(op(X, Mode.HIGH, Options(2.0)), [5, 5])


PARAMETER, NUMBER = nn.Parameter(X.clone(), requires_grad=False), 0.25 + 0.5
QUESTIONS = {
    "type": (lambda x, p: type(p) in (int, float), [5, 5.0, np.float32(5), True, X]),
    "NumPy": (lambda x, p: isinstance(p, np.floating), [5.0, np.float32(5), np.float64(5)]),
    "Parameter": (lambda x, p: isinstance(p, nn.Parameter), [X, PARAMETER]),
    "its type": (lambda x, p: type(p) is torch.Tensor, [PARAMETER, X, 1.0]),
    "same tensor": (lambda x, p: x is p, [X, X.clone(), X]),
    "id": (lambda x, p: id(x) != id(p), [X.clone(), X]),
    "set": (lambda x, p: len({x, p}) == 1, [X.clone(), X]),
    "NumPy's arithmetic": (lambda x, p: p + 1e-9 == 5, [5.0, np.float32(5)]),
    "sentinel": (lambda x, p: p is DEFAULT, [DEFAULT, NUMBER, DEFAULT]),
    "infinity": (lambda x, p: p is math.inf, [math.inf, float("inf")]),
}


@pytest.mark.parametrize("name", QUESTIONS)
def test_a_question_about_an_argument_gets_the_true_answer(name):
    ask, arguments = QUESTIONS[name]

    def formula(x, p):
        return x * (5.0 if ask(x, p) else 2.0)

    op = torchops.elementwise(formula)
    for p in arguments:
        assert_same(op(X, p), formula(X, p))


def test_a_differentiable_backward_gets_the_same_answer():
    op = torchops.elementwise(lambda x, y: x * (5.0 if x is y and type(y) is nn.Parameter else 2.0))
    x = nn.Parameter(X.clone())
    assert_same(torch.autograd.grad(op(x, x).sum(), x, create_graph=True)[0], [5, 5])


def test_a_question_leaves_numbers_as_run_time_values():
    op = torchops.elementwise(lambda x, a: x * a if isinstance(a, float) and x is not a else x)
    for a in (1.5, 2.5, 3.5):
        assert_same(op(X, a), [a, a])
    assert op._traces == 1


def test_an_attribute_that_was_set_on_a_tensor_is_refused():
    op, x = torchops.elementwise(lambda x, key="gain": x * getattr(x, key, 2.0)), X.clone()
    assert_same(op(x), [2, 2])
    x.gain = 5.0
    with pytest.raises(RuntimeError, match="`gain`, an attribute set on a tensor"):
        op(x)


class Level(enum.IntEnum):
    HIGH = 5


@pytest.mark.parametrize(
    ("fn", "argument"),
    [
        (lambda x, d: x * (5.0 if d is torch.float16 else 2.0), torch.float16),
        (lambda x, d=1: x * (5.0 if d is Level.HIGH else 2.0), Level.HIGH),
        (lambda x, d=torch.float16: x * (5.0 if d == 5 else 2.0), 5),
        (lambda x, gain=False: x * (gain or 2.0), 5.0),
        (lambda x, high=math.inf: x * (5.0 if high is None else 2.0), None),
    ],
    ids=["dtype", "enum", "int for dtype", "number for bool", "None for inf"],
)
def test_torch_ops_passes_an_argument_unchanged(fn, argument):
    torchops.elementwise(fn, name="tests::unchanged")
    assert_same(torch.ops.tests.unchanged(X, argument), [5, 5])
    if argument is Level.HIGH:  # which Dynamo itself puts in its graph as an int
        return
    torch.compiler.reset()
    compiled = torch.compile(lambda x: torch.ops.tests.unchanged(x, argument), backend="aot_eager")
    assert_same(compiled(X), [5, 5])
