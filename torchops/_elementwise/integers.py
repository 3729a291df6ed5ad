"""What each supported ATen op computes on integers. It is exact, and wraps as in PyTorch."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Union

import torch

from torchops._elementwise.graph import Graph, Node

INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)

Operand = Union["Integer", int]


def converted(graph: Graph, value: Node | float, dtype: torch.dtype) -> Node:
    """A cast to `dtype` of a node of any kind, or of a number."""
    if not isinstance(value, Node):
        return graph.integer(int(value), dtype)
    if value.dtype == dtype:
        return value
    if value.is_mask:
        return graph.node("select", value, *(graph.integer(i, dtype) for i in (1, 0)), dtype=dtype)
    if value.op in ("constant", "integer") and math.isfinite(value.detail):
        return graph.integer(int(value.detail), dtype)
    if value.op == "param":
        raise TypeError("a kernel's parameter is a float32, which cannot hold every integer")
    # PyTorch takes a float to a narrow type by way of a wide one.
    if value.dtype is None and dtype.itemsize < 4:
        value = converted(graph, value, torch.int64 if dtype == torch.uint8 else torch.int32)
    return graph.node("cast", value, dtype=dtype)


def _arithmetic(op: str) -> Callable[["Integer", Operand], "Integer"]:
    def method(self: "Integer", other: Operand) -> "Integer":
        graph, dtype = self.node.graph, self.dtype
        node = graph.node(op, self.node, self.like(other).node, dtype=dtype)
        return Integer(graph.node("cast", node, dtype=dtype) if dtype.itemsize < 4 else node)

    return method


@dataclass(frozen=True)
class Integer:
    """An integer node, with the operators of C++. A node's own operators are those of floats."""

    node: Node

    @property
    def dtype(self) -> torch.dtype:
        assert self.node.dtype is not None
        return self.node.dtype

    def like(self, other: Operand) -> "Integer":
        if isinstance(other, Integer):
            return other
        return Integer(self.node.graph.integer(other, self.dtype))

    def equals(self, other: Operand) -> Node:
        return self.node.graph.node("equal", self.node, self.like(other).node)

    def __gt__(self, other: Operand) -> Node:
        return self.node.graph.node("greater", self.node, self.like(other).node)

    def __lt__(self, other: Operand) -> Node:
        return self.like(other) > self

    def unless(self, mask: Node, other: Operand) -> "Integer":
        """`other` where the mask is set, and this elsewhere."""
        graph, chosen = self.node.graph, self.like(other).node
        return Integer(graph.node("select", graph.mask(mask), chosen, self.node, dtype=self.dtype))

    def __neg__(self) -> "Integer":
        return self.like(0) - self

    __add__, __sub__, __mul__ = _arithmetic("add"), _arithmetic("sub"), _arithmetic("mul")
    __and__, __or__, __xor__ = _arithmetic("and"), _arithmetic("or"), _arithmetic("xor")
    __lshift__, __rshift__ = _arithmetic("shift_left"), _arithmetic("shift_right")
    __truediv__ = _arithmetic("div")


def _quotient(a: Integer, b: Integer) -> Integer:
    """Rounded towards zero. A CPU would trap on the lowest integer over -1."""
    negates = b.equals(-1) & (b < 0)
    return (a / b.unless(negates, 1)).unless(negates, -a)


def _fmod(a: Integer, b: Integer) -> Integer:
    return a - _quotient(a, b) * b


def _rounds_up(a: Integer, b: Integer) -> Node:
    """Whether the quotient is negative and not whole, so that it was rounded up."""
    rest = _fmod(a, b)
    return ~rest.equals(0) & ((rest < 0) ^ (b < 0))


def _div(a: Integer, b: Integer, rounding_mode: str = "floor") -> Integer:
    quotient = _quotient(a, b)
    return quotient if rounding_mode == "trunc" else quotient.unless(_rounds_up(a, b), quotient - 1)


def _pow(base: Integer, exponent: Integer) -> Integer:
    """By squaring, with one step for each bit that the exponent may have."""
    known = exponent.node.detail if exponent.node.op == "integer" else None
    result, square = base.like(1), base
    for bit in range(8 * base.dtype.itemsize if known is None else known.bit_length()):
        if known is None:
            result = result.unless(~((exponent >> bit) & 1).equals(0), result * square)
        elif known >> bit & 1:
            result = result * square
        square = square * square
    # A negative power is a fraction, and so 0, unless the base is 1 or -1.
    return result.unless((exponent < 0) & ~(base.equals(1) | base.equals(-1)), 0)


def _is_too_far(shift: Integer) -> Node:
    return (shift < 0) | (shift > 8 * shift.dtype.itemsize - 1)


def _shift_left(a: Integer, shift: Integer) -> Integer:
    return (a << shift.unless(_is_too_far(shift), 0)).unless(_is_too_far(shift), 0)


def _shift_right(a: Integer, shift: Integer) -> Integer:
    sign = a.like(0).unless(a < 0, -1)
    return (a >> shift.unless(_is_too_far(shift), 0)).unless(_is_too_far(shift), sign)


def _maximum(a: Integer, b: Operand) -> Integer:
    return a.unless(a < b, b)


def _minimum(a: Integer, b: Operand) -> Integer:
    return a.unless(a > b, b)


def _clamp(x: Integer, min: Operand | None = None, max: Operand | None = None) -> Integer:
    x = x if min is None else _maximum(x, min)
    return x if max is None else _minimum(x, max)


def _sign(x: Integer) -> Integer:
    return x.like(0).unless(x > 0, 1).unless(x < 0, -1)


# By the op's name, as in lowering.py. Each operand has the dtype in which the op computes.
INTEGER_LOWERINGS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("floor", "ceil", "trunc", "round", "nan_to_num"), lambda x, *_: x),
    "add": lambda a, b, alpha=1: a + b * alpha,
    "sub": lambda a, b, alpha=1: a - b * alpha,
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "mul": operator.mul,
    "addcmul": lambda x, a, b, value=1: x + a * b * value,
    "neg": operator.neg,
    "abs": lambda x: x.unless(x < 0, -x),
    "sign": _sign,
    "sgn": _sign,
    "div": _div,
    "floor_divide": _div,
    "fmod": _fmod,
    "remainder": lambda a, b: a - _div(a, b) * b,
    "pow": _pow,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_not": lambda x: x ^ -1,
    "bitwise_left_shift": _shift_left,
    "bitwise_right_shift": _shift_right,
    "eq": Integer.equals,
    "ne": lambda a, b: ~a.equals(b),
    "gt": operator.gt,
    "ge": lambda a, b: ~(a < b),
    "lt": operator.lt,
    "le": lambda a, b: ~(a > b),
    "where": lambda mask, yes, no: no.unless(mask.node, yes),
    "masked_fill": lambda x, mask, value: x.unless(mask.node, value),
    "heaviside": lambda x, at_zero: x.like(0).unless(x > 0, 1).unless(x.equals(0), at_zero),
    **dict.fromkeys(("maximum", "fmax", "clamp_min"), _maximum),
    **dict.fromkeys(("minimum", "fmin", "clamp_max"), _minimum),
    "clamp": _clamp,
    "hardtanh": lambda x, low=-1, high=1: _clamp(x, low, high),
    "relu": lambda x: _maximum(x, 0),
    "threshold": lambda x, threshold, value: value.unless(x > threshold, x),
}


def lower(name: str, *args: Any, **kwargs: Any) -> Node:
    """Takes and gives plain nodes."""

    def wrapped(arg: Any) -> Any:
        return Integer(arg) if isinstance(arg, Node) else arg

    keywords = {key: wrapped(arg) for key, arg in kwargs.items()}
    result: Integer | Node = INTEGER_LOWERINGS[name](*map(wrapped, args), **keywords)
    return result.node if isinstance(result, Integer) else result
