"""Keeps a formula's integer arithmetic exact, although a kernel holds its integers in floats.

Each integer has a range, found from the dtypes, constants and clamps before it. float32 holds every
integer up to 2²⁴ and float64 up to 2⁵³, so the ranges decide the kernel's type. A result that may
leave its dtype is wrapped, as in PyTorch. What could still come out wrong is refused.
"""

import itertools
import math
import operator
import platform
from collections.abc import Callable
from typing import NamedTuple, NoReturn

import torch

from torchops._elementwise.graph import Node, ancestors

INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)

_EXACT_IN_FLOAT32, _EXACT_IN_FLOAT64 = 2**24, 2**53
# An int64 past 2⁵³ is rounded. Adding or dividing by numbers up to this size keeps its relative
# error that of a float64, so it still converts to the right float, and compares rightly with them.
_SMALL = 2**40

_MONOTONIC: dict[str, Callable[[float, float], float]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "at_least": max,
    "at_most": min,
}
_ROUNDINGS = ("floor", "ceil", "trunc", "nearest")
# Each result of these is one of the operands, or its negative.
_CHOICES = ("at_least", "at_most", "select", "abs", "neg", *_ROUNDINGS)


class Range(NamedTuple):
    low: float
    high: float
    exact: bool = True  # false if the values past 2⁵³ may have been rounded

    @property
    def size(self) -> float:
        return max(-self.low, self.high)


def _limits(dtype: torch.dtype) -> Range:
    info = torch.iinfo(dtype)
    return Range(info.min, info.max)


def _float_range(node: Node) -> Range:
    """What the clamps by constants at the end of a float expression leave of it."""
    low, high = -math.inf, math.inf
    if node.constant is not None and math.isfinite(node.constant):
        low = high = node.constant
    elif node.op in _ROUNDINGS:
        low, high, _ = _float_range(node.args[0])
    elif node.op in ("at_least", "at_most"):
        (a, b), choose = map(_float_range, node.args), _MONOTONIC[node.op]
        low, high = choose(a.low, b.low), choose(a.high, b.high)
    # A limit may be rounded to 16 bits, by at most 1/128 of it, and then to a whole number.
    return (
        Range(low - abs(low) / 128 - 1, high + abs(high) / 128 + 1)
        if node.args
        else Range(low, high)
    )


class Integers:
    """The ranges of one trace. `refuse` takes the reason for an operation that cannot be exact."""

    def __init__(self, device: torch.device, refuse: Callable[[str], NoReturn]) -> None:
        self._on_x86 = device.type == "cpu" and platform.machine() == "x86_64"
        self._refuse = refuse
        self._ranges: dict[Node, Range] = {}
        self.need_float64 = False

    def from_float(self, node: Node, dtype: torch.dtype) -> Node:
        """A cast. C++ leaves one that overflows undefined, and this does as the device does."""
        # PyTorch goes to a narrow type by way of a wide one.
        wide = torch.int64 if dtype in (torch.int64, torch.uint8) else torch.int32
        (low, high, _), given = _limits(wide), _float_range(node)
        whole = node.apply("trunc")
        if self._on_x86:
            whole = (abs(whole) < high + 1).select(whole, low)
        else:
            nan = low if wide == torch.int64 else 0
            whole = node.equals(node).select(
                whole.apply("at_least", low).apply("at_most", high), nan
            )
        fits = low <= given.low and given.high <= high
        self._ranges[whole] = (
            Range(math.floor(given.low), math.ceil(given.high)) if fits else Range(low, high)
        )
        return self.wrapped(whole, dtype)

    def check_constant(self, number: int) -> None:
        if float(number) != number:
            self._inexact()

    def result(self, node: Node, dtype: torch.dtype) -> Node:
        """What an op leaves in a tensor of `dtype`."""
        node = self.wrapped(node, dtype)
        result = node + 0  # which is never -0
        self._ranges[result] = self._ranges[node]
        return result

    def wrapped(self, node: Node, dtype: torch.dtype) -> Node:
        """`node`, an expression of integers, as a value of `dtype`."""
        found, limits = self.range_of(node), _limits(dtype)
        # No float64 lies within 1,024 of 2⁶³, so a small step past that is not a real overflow.
        slack = _SMALL if dtype == torch.int64 else 0
        if limits.low - slack <= found.low and found.high <= limits.high + slack:
            return node
        if not found.exact:
            self._inexact()
        # Each step is exact, as the period is a power of two.
        period = limits.high - limits.low + 1
        rest = node - (node / period).apply("nearest") * period
        rest = (rest >= limits.high + 1).select(rest - period, rest)
        if limits.low == 0:
            rest = (rest < 0).select(rest + period, rest)
        self._ranges[rest] = limits
        return rest

    def check_comparison(self, a: Node, b: Node) -> None:
        ranges = self.range_of(a), self.range_of(b)
        if not all(each.exact for each in ranges) and min(each.size for each in ranges) > _SMALL:
            self._inexact()

    def range_of(self, root: Node) -> Range:
        root = root.graph.value(root)
        for node in ancestors([root], lambda node: node.is_mask or node in self._ranges):
            if not node.is_mask and node not in self._ranges:
                self._ranges[node] = self._derive(node)
        return self._ranges[root]

    def _derive(self, node: Node) -> Range:
        args = [self._ranges[arg] for arg in node.args if not arg.is_mask]
        low, high = self._ends(node, args)
        size, exact = max(-low, high), all(arg.exact for arg in args)
        if node.op in _CHOICES:
            return Range(low, high, exact or size <= _SMALL)
        if not exact and (node.op in ("mul", "fmod") or min(arg.size for arg in args) > _SMALL):
            self._inexact()
        self.need_float64 |= size > _EXACT_IN_FLOAT32
        return Range(low, high, exact and (size <= _EXACT_IN_FLOAT64 or not args))

    def _ends(self, node: Node, args: list[Range]) -> tuple[float, float]:
        if node.constant is not None:
            return int(node.constant), int(node.constant)
        if node.op in _MONOTONIC:
            corners = [
                *itertools.starmap(_MONOTONIC[node.op], itertools.product(*(a[:2] for a in args)))
            ]
            return min(corners), max(corners)
        if node.op == "select":
            return min(arg.low for arg in args), max(arg.high for arg in args)
        if node.op in _ROUNDINGS:
            return args[0][:2]
        if node.op == "neg":
            return -args[0].high, -args[0].low
        if node.op == "abs":
            return 0, args[0].size
        if node.op == "div":
            size = math.ceil(args[0].size / max(1, args[1].low, -args[1].high))
            return -size, size
        if node.op == "fmod":
            smaller = min(arg.size for arg in args)
            return -smaller, smaller
        return self._inexact()

    def _inexact(self) -> NoReturn:
        self._refuse(
            "cannot be exact: a kernel holds integers up to 2**53, and these may be larger. Clamp "
            "them after the cast, as in `x.long().clamp(-1000, 1000)`"
        )
