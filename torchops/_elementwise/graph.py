"""A formula as a graph of the operations that csrc/functions/ offers, each value in it once."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Union

import torch

from torchops._native import constants
from torchops._rounding import rounded

Operand = Union["Node", float]

# The types that a tensor may have, in the order of DType in csrc/common.h. The floats come first.
DTYPES: tuple[torch.dtype, ...] = tuple(getattr(torch, name) for name in constants.dtypes())
FLOATS = tuple(dtype for dtype in DTYPES if dtype.is_floating_point)

_MASKS = {"greater", "at_or_above", "equal", "and", "or", "xor", "not"}


class Graph:
    def __init__(self) -> None:
        self._nodes: dict[tuple[object, ...], Node] = {}

    def node(
        self, op: str, *args: "Node", detail: Any = None, dtype: torch.dtype | None = None
    ) -> "Node":
        # repr tells 0.0 from -0.0, and makes NaN equal to itself.
        key = (op, repr(detail), dtype, *args)
        if key not in self._nodes:
            self._nodes[key] = Node(self, len(self._nodes), op, args, detail, dtype)
        return self._nodes[key]

    def slot(self, index: int, dtype: torch.dtype = torch.float32) -> "Node":
        if dtype == torch.bool:
            return self.mask(self.slot(index, torch.uint8))
        return self.node("slot", detail=index, dtype=None if dtype.is_floating_point else dtype)

    def integer(self, value: int, dtype: torch.dtype) -> "Node":
        """A constant, wrapped to `dtype`."""
        info = torch.iinfo(dtype)
        return self.node(
            "integer", detail=(value - info.min) % 2**info.bits + info.min, dtype=dtype
        )

    def param(self, index: int) -> "Node":
        return self.node("param", detail=index)

    def value(self, operand: Operand) -> "Node":
        if not isinstance(operand, Node):
            return self.node("constant", detail=float(operand))
        if operand.op == "integer":
            return self.value(operand.detail)
        if operand.dtype is not None:
            return self.node("to_float", operand)
        return operand.select(1, 0) if operand.is_mask else operand

    def mask(self, operand: Operand) -> "Node":
        if isinstance(operand, Node) and operand.is_mask:
            return operand
        if isinstance(operand, Node) and operand.dtype is not None:
            one, zero = (self.integer(i, operand.dtype) for i in (1, 0))
            if operand.op == "select" and operand.args[1:] == (one, zero):
                return operand.args[0]
            return ~self.node("equal", operand, zero)
        return ~self.value(operand).equals(0)


def _arithmetic(op: str, *, swap: bool = False) -> Callable[["Node", Operand], "Node"]:
    def method(self: "Node", other: Operand) -> "Node":
        value = self.graph.value
        a, b = (value(other), value(self)) if swap else (value(self), value(other))
        if op in ("mul", "div") and b.constant == 1:
            return a
        if op == "mul" and a.constant == 1:
            return b
        if op in ("add", "mul") and a.index > b.index:
            a, b = b, a
        return a.apply(op, b)

    return method


def _logic(op: str) -> Callable[["Node", Operand], "Node"]:
    return lambda a, b: a.graph.node(op, a.graph.mask(a), a.graph.mask(b))


class Node:
    """A float, a mask or an integer for each element. Only an integer has a `dtype`.

    The operators here compute on floats and masks, and convert whatever else they are given.
    """

    def __init__(
        self,
        graph: Graph,
        index: int,
        op: str,
        args: tuple["Node", ...],
        detail: Any,
        dtype: torch.dtype | None,
    ) -> None:
        self.graph, self.index, self.op, self.args, self.detail = graph, index, op, args, detail
        self.dtype = dtype
        self.is_mask = op in _MASKS and dtype is None
        self.constant: float | None = detail if op == "constant" else None
        # The slots that it depends on, one bit each.
        self.slots: int = 1 << detail if op == "slot" else 0
        for arg in args:
            self.slots |= arg.slots

    def apply(self, op: str, *others: Operand) -> "Node":
        return self.graph.node(op, *map(self.graph.value, (self, *others)))

    def with_args(self, args: Iterable["Node"]) -> "Node":
        return self.graph.node(self.op, *args, detail=self.detail, dtype=self.dtype)

    def select(self, yes: Operand, no: Operand) -> "Node":
        graph = self.graph
        mask = graph.mask(self)
        if mask.op == "not":
            return mask.args[0].select(no, yes)
        return graph.node("select", mask, graph.value(yes), graph.value(no))

    def rounded(self, dtype: torch.dtype) -> "Node":
        if self.is_mask or (self.op == "rounded" and self.detail == dtype):
            return self
        value = self.graph.value(self)
        if value.constant is not None:
            return self.graph.value(rounded(value.constant, dtype))
        return self.graph.node("rounded", value, detail=dtype)

    def equals(self, other: Operand) -> "Node":
        return self.apply("equal", other)

    __add__, __radd__ = _arithmetic("add"), _arithmetic("add", swap=True)
    __sub__, __rsub__ = _arithmetic("sub"), _arithmetic("sub", swap=True)
    __mul__, __rmul__ = _arithmetic("mul"), _arithmetic("mul", swap=True)
    __truediv__, __rtruediv__ = _arithmetic("div"), _arithmetic("div", swap=True)
    __and__, __or__, __xor__ = _logic("and"), _logic("or"), _logic("xor")

    def __neg__(self) -> "Node":
        return self.apply("neg")

    def __abs__(self) -> "Node":
        return self.apply("abs")

    def __invert__(self) -> "Node":
        mask = self.graph.mask(self)
        return mask.args[0] if mask.op == "not" else self.graph.node("not", mask)

    def __gt__(self, other: Operand) -> "Node":
        return self.apply("greater", other)

    def __ge__(self, other: Operand) -> "Node":
        return self.apply("at_or_above", other)

    def __lt__(self, other: Operand) -> "Node":
        return self.graph.value(other) > self

    def __le__(self, other: Operand) -> "Node":
        return self.graph.value(other) >= self

    def __bool__(self) -> bool:
        raise TypeError("a node has no truth value")


def ancestors(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """The roots and what they depend on, each after its arguments. None is sought past `stop`.

    The order follows from the roots alone, so equal programs get equal source.
    """
    ordered: dict[Node, None] = {}
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        node, ready = pending.pop()
        if ready or stop(node):
            ordered[node] = None
        elif node not in ordered:
            pending += [(node, True), *((arg, False) for arg in reversed(node.args))]
    return list(ordered)


def renumbered(
    roots: Iterable[Node], slots: Mapping[int, int], replaced: Mapping[Node, Node]
) -> dict[Node, Node]:
    """Each of the roots and of their ancestors, once the slots have these new numbers, and some
    nodes have been replaced."""
    new = dict(replaced)
    for node in ancestors(roots, replaced.__contains__):
        if node in replaced:
            continue
        if node.op == "slot":
            new[node] = node.graph.node("slot", detail=slots[node.detail], dtype=node.dtype)
        else:
            new[node] = node.with_args(new[arg] for arg in node.args)
    return new


def is_linear(root: Node, slots: int) -> bool:
    """Whether `root` is a sum of terms, each one of these slots times something free of them."""
    linear: set[Node] = set()
    for node in ancestors([root]):
        flags = [arg in linear for arg in node.args]
        free = [not arg.slots & slots for arg in node.args]
        if (
            node.constant == 0
            or (node.op == "slot" and node.slots & slots)
            or (node.op in ("add", "sub", "neg") and all(flags))
            or (node.op in ("mul", "div") and flags[0] and free[1])
            or (node.op == "mul" and flags[1] and free[0])
            or (node.op == "select" and free[0] and flags[1] and flags[2])
            or (node.op == "rounded" and flags[0])
        ):
            linear.add(node)
    return root in linear
