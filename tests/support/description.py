"""The parts of a family's description. Each file in tests/support/ops is one description."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from tests.support.bounds import assert_within, sum_tolerance, tolerance


class Op(NamedTuple):
    """How to call one dispatcher op, and what it must return."""

    # Takes a `Draw`, and returns a valid call: CPU tensors and constants, by their names in the
    # schema. A name that the op lacks is ignored, and an argument that is left out has its default.
    draw: Callable
    # Takes those arguments that it names, and raises if they mean nothing. It returns a list with
    # an entry for each result: a `Near`, a plain value, or a function that checks all the results.
    answer: Callable
    # How often the op is drawn. The default is 1.5 for a public op, and 0.4 for a private one.
    weight: float | None = None
    # A public op's overload of `_check`, if that is not the op's own name.
    check: str | None = None
    # It hands its arguments to stock ops unchecked, so only its valid calls have an answer.
    stock: bool = False
    # It never looks at a tensor's elements, so it may take a tensor that has no memory.
    blind: bool = False
    # It returns False or no results for a tensor that the fused kernels cannot take.
    may_decline: bool = False
    # As `answer`, for the arguments that it updates besides: a `Near` for each, by its name.
    updates: Callable | None = None
    # The arguments that can fail a GPU's assertion, after which the process cannot use that GPU.
    # The `_check` twin reads no elements, and so cannot refuse all of those.
    asserts_on: tuple[str, ...] = ()


class Example(NamedTuple):
    """A small use of a public function, beside the same in stock ops.

    Both take float tensors, and return a tensor or a tuple of tensors that broadcast against the
    first operand. Each operand's shape is "ND", "D" or "1", and the first is "ND". A suite chooses
    the sizes: N stands for any leading axes, and D for the last one, whose size is even.
    """

    ours: Callable
    stock: Callable
    shapes: list[str]

    def sized(self, rows, width):
        sizes = {"N": rows, "D": width, "1": 1}
        return [tuple(sizes[axis] for axis in shape) for shape in self.shapes]


def as_tuple(result):
    return (result,) if isinstance(result, torch.Tensor) else tuple(result)


@dataclass
class Near:
    """A tensor within `bound` of `exact`. Without a bound, only its shape and dtype are defined."""

    exact: torch.Tensor
    dtype: torch.dtype
    bound: torch.Tensor | float | None
    size: torch.Tensor | float = 0  # of the values that stock ops round on the way

    def check(self, actual, by_stock_ops=False, what="result"):
        assert (actual.shape, actual.dtype) == (self.exact.shape, self.dtype), what
        if actual.is_meta or self.bound is None:
            return
        exact, bound = self.exact, self.bound
        if by_stock_ops:  # each rounds, and to the tensor's own dtype
            eps = torch.finfo(self.dtype if self.dtype.is_floating_point else torch.float32).eps
            bound = bound + 4 * eps * (1 + self.size + exact.abs())
        if not self.dtype.is_floating_point:
            limits = torch.iinfo(self.dtype)
            exact = exact.nan_to_num(0).clamp(limits.min, limits.max)
            bound = torch.as_tensor(bound).nan_to_num(0).clamp(max=0.01) + 0.5
        assert_within(actual.cpu().to_dense(), exact, bound, what)


def near(exact, dtype, size):
    """`exact`, within rule 2 of docs/reference.md. `size` is that of the values on the way."""
    return Near(exact, dtype, tolerance(exact, dtype, size), size)


def near_sum(terms, shape, dtype, compute, size=None):
    """`terms` summed to `shape` in `compute`, within rule 7, and then stored as `dtype`.

    `size` is that of the values which make each term, if they may cancel.
    """
    total, size = (t.sum_to_size(shape) for t in (terms, terms.abs() if size is None else size))
    return Near(total, dtype, sum_tolerance(total, size, dtype, compute))


def promoted(*operands):
    """The common dtype of those tensors and dtypes that are not None."""
    dtypes = (getattr(each, "dtype", each) for each in operands if each is not None)
    return functools.reduce(torch.promote_types, dtypes)
