"""Turns the ATen ops that a formula and its backward dispatch into nodes of a graph.

The tensors of a trace have one element, and no meaningful value. Each op runs on stand-ins on the
CPU, to learn the dtype of its result, so tracing launches nothing on a GPU.
"""

import math
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from torchops._elementwise import integers
from torchops._elementwise.decompositions import DECOMPOSITIONS
from torchops._elementwise.graph import DTYPES, FLOATS, Graph, Node
from torchops._elementwise.integers import INTEGER_LOWERINGS, INTEGERS
from torchops._elementwise.losses import LOSSES
from torchops._elementwise.lowering import LOWERINGS, Lowering
from torchops._elementwise.refusal import Place
from torchops._elementwise.stand_ins import Input, StandIns, Value
from torchops._elementwise.stored import SATURATING, SATURATING_BACKWARDS
from torchops._rounding import SHORT_FLOATS, rounds_limit
from torchops._torch_private import (
    EagerDispatchMode,
    current_autograd_node,
    schema_of,
)

_ALIASES = ("detach", "alias", "lift_fresh")
# Autograd reshapes and sums between a 0-d tensor and the others, which is no change to one element.
_RESHAPES = ("view", "expand", "squeeze", "unsqueeze")
_COPIES = ("clone", "_to_copy", "copy", "sum")
# Ops that make a tensor of one value: which argument that is, or the value itself.
_FILLS: dict[str, int | float] = {
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "zero", "empty_like"), 0.0),
    "_efficientzerotensor": 0.0,
    **dict.fromkeys(("ones", "ones_like", "new_ones"), 1.0),
    **{"scalar_tensor": 0, "full": 1, "full_like": 1, "fill": 1, "new_full": 2},
}
_COMPARISONS = ("eq", "ne", "gt", "ge", "lt", "le")
_OVERFLOW_TESTS = ("isinf", "isposinf", "isneginf", "nan_to_num")
_DIVISIONS = ("div", "floor_divide", "remainder", "fmod")
_OPS: dict[str, Lowering] = {**LOWERINGS, **DECOMPOSITIONS, **LOSSES}
# Operators that reach the dispatcher under a name of their own.
_OPERATORS = {
    "__lshift__": "bitwise_left_shift", "__ilshift__": "bitwise_left_shift_",
    "__rshift__": "bitwise_right_shift", "__irshift__": "bitwise_right_shift_",
}  # fmt: skip


class Recorder(StandIns, EagerDispatchMode):
    """`in_float64` says that the kernel will be. Narrower steps then have to round themselves."""

    def __init__(
        self, name: str, device: torch.device, definition: Place | None, *, in_float64: bool
    ) -> None:
        StandIns.__init__(self, name, device, definition)
        EagerDispatchMode.__init__(self)  # type: ignore[no-untyped-call]
        self._in_float64 = in_float64
        self.graph = Graph()
        self.may_reshape = False  # for this call
        self.op_has_raised = False  # in this call, and so for its dtypes and not its shapes
        self.busy = False  # within an op, whose own torch calls are not the user's
        self.computed = 0  # ops so far, aliases aside
        self.has_custom_backward = False
        # Of each result in the forward: its dtype, and whether it is 0-d.
        self.dtypes: set[tuple[torch.dtype, bool]] = set()
        self.divisors = 0  # the inputs that an integer is divided by, which raises for a zero
        # The 16-bit results of saturating ops, with each one's op, and those of them that the
        # present backward must round. See stored.py.
        self.saturating: dict[Node, str] = {}
        self.stored: set[Node] = set()
        self.wide: set[Node] = set()  # wider results of those ops, which may be the same nodes
        self._markers: dict[float, Node] = {}

    def add_input(self, x: Input) -> Tensor:
        """Its stand-in is no leaf, or autograd would refuse a write first, and name no line."""
        slot, dtypes = len(self.inputs), self.dtypes.copy()
        leaf = self.tensor(x.dtype, x.rank, Value(self.graph.slot(slot, x.dtype), 1 << slot))
        with self, torch.enable_grad():
            tensor = leaf.requires_grad_(x.requires_grad).clone()
        self._register(x, tensor)
        if not x.rank:  # a 0-d input does not set the precision
            self.dtypes = dtypes
        return tensor

    def marker(self, number: float, param: int) -> float:
        """A float that is next to `number`, by which an op's argument is known to be `param`."""
        node = self.graph.param(param)
        # Towards zero, so that it fits wherever the number does; and never subnormal.
        step = -math.copysign(max(math.ulp(number), 1e-300), number or -1)
        marker = number + 1000 * step
        while self._markers.setdefault(marker, node) is not node:
            marker += step
        return marker

    def __torch_dispatch__(
        self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        self.busy = True
        try:
            return self._record(func, args, kwargs or {})
        finally:
            self.busy = False

    def _record(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = op.overloadpacket.__name__ if op.namespace == "aten" else op.name()
        name = _OPERATORS.get(name, name)
        in_place = torch.Tag.inplace_view not in op.tags and name.endswith("_")
        name = name.removesuffix("_") if in_place else name
        internal = self.call is None or self.may_reshape
        if name == "lift_fresh":
            self._lift(args[0])
        if (
            name in _ALIASES
            or name in ("promote_types", "can_cast")
            or (name in _RESHAPES and internal)
        ):
            return op(*args, **kwargs)
        if not self._is_supported(op, name, args, internal=internal):
            self._refuse_op(op, name)
        if schema_of(op).is_mutable and not in_place:
            self.refuse(f"`{self.call}` is given `out=`. Write `out.copy_(...)`")

        tensors = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, Tensor)]
        self.note_reads(tensors[1:] if in_place else tensors)
        if in_place:
            self._note_write(name, tensors)
        results = self._stand_in(op, args, kwargs)
        self._check_type(results[0])
        # A bool or an integer does not show that float64 went into it.
        if results[0].dtype not in FLOATS and not self.in_backward:
            read = (
                [torch.result_type(*args)] if name in _COMPARISONS else [x.dtype for x in tensors]
            )
            self.dtypes |= {(torch.float64, True)} if torch.float64 in read else set()
        shaped_by = 0
        for tensor in tensors:
            shaped_by |= 0 if name.startswith("new_") else self.value(tensor).shaped_by
        nodes = self._lower(op, name, args, kwargs, results[0].dtype)
        self.computed += 1
        self.has_custom_backward |= self.in_backward and self.call is not None

        rounds = name not in _COPIES and not self._in_derived_backward()
        made = []
        for result, node in zip(
            results, nodes if isinstance(nodes, tuple) else (nodes,), strict=True
        ):
            rounded = self._in_precision_of(result.dtype, node) if rounds else node
            value = Value(self._as_dtype(rounded, result.dtype), shaped_by)
            if name in SATURATING and not self.in_backward:
                if result.dtype in SHORT_FLOATS:
                    self.saturating[value.node] = name
                else:
                    self.wide.add(value.node)
            if in_place:
                self._assign(args[0], value)
                return args[0]
            made.append(self.tensor(result.dtype, result.dim(), value))
        return made[0] if len(made) == 1 else tuple(made)

    def _is_supported(self, op: Any, name: str, args: tuple[Any, ...], *, internal: bool) -> bool:
        if name in LOSSES:
            names = [argument.name for argument in schema_of(op).arguments]
            return dict(zip(names, args, strict=False)).get("reduction") == 0
        if name == "polygamma":
            return isinstance(args[0], int) and args[0] < 2
        known = any(name in table for table in (_OPS, INTEGER_LOWERINGS, _FILLS, _COPIES))
        return known and (name != "sum" or internal)

    def _as_dtype(self, node: Node, dtype: torch.dtype) -> Node:
        if dtype in INTEGERS:
            return integers.converted(self.graph, node, dtype)
        return self.graph.mask(node) if dtype == torch.bool else self.graph.value(node)

    def _in_derived_backward(self) -> bool:
        """There, a gradient is rounded once, after its sum, and not each time it is handed on."""
        return self.in_backward and self.call is None

    def _in_precision_of(self, dtype: torch.dtype, node: Node) -> Node:
        return node.rounded(torch.float32) if self._in_float64 and dtype in FLOATS[:3] else node

    def _refuse_op(self, op: Any, name: str) -> NoReturn:
        if not self.call:
            self.refuse(
                f"its backward needs `{name}`, which is not supported. Detach the arguments of the "
                "operation that has this in its derivative"
            )
        what = self.what()
        if self.call.strip("_") != name and torch.Tag.pointwise in op.tags:
            what += f" (in `{name}`)"
        if torch.Tag.nondeterministic_seeded in op.tags:
            self.refuse(
                f"{what} is random, and a backward could not repeat it. Draw the numbers or the "
                "mask before the call, and pass them as an argument"
            )
        if name == "_local_scalar_dense":
            self.refuse(f"{what} needs a tensor's value in Python. Pass that number as an argument")
        if torch.Tag.pointwise in op.tags:
            self.refuse(f"{what} is not among the supported operations. {self.remedy()}")
        self.refuse(f"{what} is not a supported elementwise operation. {self.remedy()}")

    def _lift(self, constant: Tensor) -> None:
        """Takes in what torch.tensor() made."""
        self._check_shape(constant.shape)
        node = self._converted(constant.item(), constant.dtype)
        self._assign(constant, Value(self._as_dtype(node, constant.dtype), 0))

    def _check_shape(self, shape: Sequence[int]) -> None:
        if tuple(shape) not in ((), (1,)):
            self.refuse(f"`{self.call}` makes a tensor of a fixed shape. Pass that as an argument")

    def _stand_in(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        """The op's results on the CPU."""

        def on_cpu(arg: Any) -> Any:
            if isinstance(arg, list) and self.call:
                self._check_shape(arg)
            if isinstance(arg, torch.device):
                stays = arg.type == self.device.type and arg.index in (None, self.device.index)
                if not stays and isinstance(args[0], Tensor) and args[0].dim():
                    self.refuse(f"{self.what()} moves it to another device. {self.remedy()}")
                return torch.device("cpu")
            return torch.ones(arg.shape, dtype=arg.dtype) if isinstance(arg, Tensor) else arg

        args, kwargs = (*map(on_cpu, args),), {key: on_cpu(arg) for key, arg in kwargs.items()}
        try:
            results = op(*args, **kwargs)
        except Exception:
            self.op_has_raised = True
            raise
        return list(results) if isinstance(results, tuple) else [results]

    def _check_type(self, result: Tensor) -> None:
        dtype = result.dtype
        if dtype not in DTYPES:
            self.refuse(f"{self.what()} gives {dtype}, which is not supported. {self.remedy()}")
        if not self.in_backward:
            self.dtypes.add((dtype, result.dim() == 0))

    def _node(self, operand: Any) -> Node:
        if isinstance(operand, Tensor):
            node = self.value(operand).node
            as_stored = (
                node in self.stored and operand.dtype in SHORT_FLOATS and self._reads_result()
            )
            return node.rounded(operand.dtype) if as_stored else node
        return self._markers[operand] if operand in self._markers else self.graph.value(operand)

    def _reads_result(self) -> bool:
        """Whether the backward that is running is a saturating op's, or the user's own."""
        running = current_autograd_node()
        return self.call is not None or bool(running and running.name() in SATURATING_BACKWARDS)

    def _converted(self, operand: Any, dtype: torch.dtype) -> Node:
        """An operand of an op that computes in `dtype`, converted to that if it is an integer."""
        if dtype not in INTEGERS:
            return self._node(operand)
        if not isinstance(operand, Tensor) and operand not in self._markers:
            return integers.converted(self.graph, operand, dtype)
        node = self._node(operand)
        # As an int32, a GPU makes 0 of a float32 NaN, but the lowest integer of a float64 one.
        is_widened = self._in_float64 and getattr(operand, "dtype", None) in FLOATS[:3]
        if is_widened and self.device.type == "cuda" and dtype != torch.int64:
            node = node.equals(node).select(node, 0)
        return integers.converted(self.graph, node, dtype)

    def _lower(
        self, op: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], dtype: torch.dtype
    ) -> Any:
        if name in _FILLS:
            fill = _FILLS[name]
            return self._converted(args[fill] if isinstance(fill, int) else fill, dtype)
        if name in _COPIES:
            return self._cast(args[1] if name == "copy" else args[0], dtype)
        if name == "nan_to_num" and dtype in FLOATS:
            defaults = (None, 0.0, torch.finfo(dtype).max, torch.finfo(dtype).min)
            given = (*args, None, None, None)
            args = tuple(d if a is None else a for a, d in zip(given, defaults, strict=False))

        types = {argument.name: str(argument.type) for argument in schema_of(op).arguments}
        compares = name in _COMPARISONS
        computed_in = torch.result_type(*args) if compares else _computed_in(op, args, dtype)
        # These must see the infinity that a 16-bit step overflows to. isfinite is a comparison.
        tests_overflow = name in _OVERFLOW_TESTS or (
            compares and isinstance(args[1], float) and math.isinf(args[1])
        )
        limit_is_rounded = rounds_limit(name.removesuffix("_backward"), self.device)

        def operand(key: str, arg: Any) -> Any:
            if arg is None or not ("Tensor" in types[key] or "number" in types[key]):
                return self._markers.get(arg, arg) if type(arg) is float else arg
            node, own = self._converted(arg, computed_in), getattr(arg, "dtype", None)
            if tests_overflow and own in SHORT_FLOATS:
                return node.rounded(own)
            is_compared = compares or (limit_is_rounded and key in ("lambd", "threshold"))
            # PyTorch compares both sides in 16 bits. A kink's derivative, though, must be that of
            # the side which the forward took, and the forward did not round its argument.
            as_is = own == computed_in and (node.op == "slot" or self._in_derived_backward())
            if is_compared and computed_in in SHORT_FLOATS and not as_is:
                return node.rounded(computed_in)
            return node if own in FLOATS[:3] else self._in_precision_of(computed_in, node)

        operands = [*map(operand, types, args)]
        keywords = {key: operand(key, arg) for key, arg in kwargs.items()}
        if name == "sub" and dtype in SHORT_FLOATS and not self.in_backward:
            operands[:2] = _with_rounded_sum(operands[0], operands[1], dtype)
        if name in ("binary_cross_entropy", "binary_cross_entropy_backward"):
            keywords["dtype"] = dtype
        if computed_in not in INTEGERS and name in _OPS:
            return _OPS[name](*operands, **keywords)
        if name not in INTEGER_LOWERINGS or computed_in not in INTEGERS:
            self.refuse(f"{self.what()} is not supported for {computed_in}. Cast it to a float")
        if name in _DIVISIONS:
            self.divisors |= operands[1].slots
        return integers.lower(name, *operands, **keywords)

    def _cast(self, source: Any, dtype: torch.dtype) -> Node:
        node = self._converted(source, dtype)
        old = source.dtype if isinstance(source, Tensor) else torch.float64
        if dtype not in FLOATS[:3] or old in (dtype, torch.bool):
            return node
        if old in INTEGERS and dtype == torch.float32:
            return self._in_precision_of(dtype, node)
        widens = dtype == torch.float32 and old.itemsize == 2
        if widens or self._in_derived_backward():
            return node
        return node.rounded(dtype)


def _with_rounded_sum(a: Node, b: Node, dtype: torch.dtype) -> list[Node]:
    """The operands of `a - b`. If one is a sum of which the other is a term, it is rounded.

    Such a difference, as in Kahan summation, is written to find what rounding took from the sum.
    """
    return [
        x.rounded(dtype) if x.op in ("add", "sub") and other in x.args else x
        for x, other in ((a, b), (b, a))
    ]


def _computed_in(op: Any, args: tuple[Any, ...], dtype: torch.dtype) -> torch.dtype:
    """The dtype of an op's arithmetic. In place on integers, that may be wider than its result."""
    if op.__name__.startswith("logical_"):
        return torch.bool
    for arg in args if dtype in INTEGERS and schema_of(op).is_mutable else ():
        if isinstance(arg, Tensor) and arg.dtype in INTEGERS:
            dtype = torch.promote_types(dtype, torch.result_type(args[0], arg))
    return dtype
