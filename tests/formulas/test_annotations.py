"""From Python 3.14 on, annotations are evaluated on demand, and may name what is undefined."""

import copy
import pickle
import sys
from typing import TYPE_CHECKING, NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchops
from tests.support.bounds import assert_same

if TYPE_CHECKING:
    from typing import Optional

    from torch import Tensor

if sys.version_info < (3, 14):
    pytest.skip("annotations are evaluated at once", allow_module_level=True)

X = torch.ones(2)
Gain = float


class Pair(NamedTuple):
    left: torch.Tensor
    right: torch.Tensor


@torchops.elementwise
def scaled(x: Tensor, gain: float = 2.0) -> Tensor:
    return x * gain


def test_a_formula():
    assert_same(scaled(X), [2, 2])
    assert_same(pickle.loads(pickle.dumps(scaled))(X, 3.0), [3, 3])


def test_a_formula_as_a_module():
    assert_same(torchops.nn.Elementwise(scaled, gain=3.0)(X), [3, 3])


def test_a_function_within_a_formula():
    def formula(x):
        def double(y: Tensor) -> Tensor:
            return y * 2.0

        return double(x)

    assert_same(torchops.elementwise(formula)(X), [2, 2])


def test_a_schema_follows_annotations_that_are_undefined():
    def two(x: Tensor, y: Tensor | None, z: Optional[Tensor], gain: Gain) -> tuple[Tensor, Tensor]:  # noqa: UP045
        return x * gain, x * gain

    def pair(x: Tensor) -> Pair:
        raise NotImplementedError  # so that only the annotation can tell the count of results

    torchops.elementwise(two, name="annotated::two")
    torchops.elementwise(pair, name="annotated::pair")
    ops = torch.ops.annotated
    assert str(ops.two.default._schema) == (
        "annotated::two(Tensor x, Tensor? y, Tensor? z, Scalar gain) -> (Tensor, Tensor)"
    )
    assert str(ops.pair.default._schema) == "annotated::pair(Tensor x) -> (Tensor, Tensor)"


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(2, 4), nn.Linear(2, 4)

    def forward(self, x: Tensor) -> Tensor:
        def product(gate: Tensor, up: Tensor) -> Tensor:
            return F.silu(gate) * up

        return product(self.gate(x), self.up(x))


def test_a_forward_that_is_fused():
    stock = Gated()
    model = copy.deepcopy(stock)
    assert len(torchops.fuse(model).fused) == 1
    assert torchops.explain(model, X)
    torch.testing.assert_close(model(X), stock(X))
