"""Writes a traced formula, or its backward, as a program for the loops in csrc/.

The source is this file's own words, slot numbers and constants. No text of the user's is in it.
"""

import ctypes
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from torchops._elementwise.graph import DTYPES, FLOATS, Node, ancestors
from torchops._elementwise.shortcuts import shorten
from torchops._elementwise.traced import Trace

_OPERATORS = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "neg": "-", "greater": ">", "at_or_above": ">=",
    "equal": "==", "and": "&", "or": "|", "xor": "^", "not": "~",
    "shift_left": "<<", "shift_right": ">>",
}  # fmt: skip
_C_TYPES: dict[torch.dtype | None, str] = {
    torch.uint8: "unsigned char", torch.int8: "signed char", torch.int16: "short",
    torch.int32: "int", torch.int64: "long long",
}  # fmt: skip
_BUILT_IN = {"gelu": "Gelu", "gelu_tanh": "GeluTanh", "silu": "Silu"}
# The C++ function for each other op, and about how many instructions it takes.
_FUNCTIONS: dict[str, tuple[str, int]] = {
    **{op: (op, 1) for op in ("abs", "select", "at_least", "at_most", "fma", "fnma")},
    **{op: (op, 1) for op in ("copysign", "nearest", "reciprocal", "to_float")},
    **{op: (f"library_{op}", 1) for op in ("floor", "ceil", "trunc")},
    **{op: (f"library_{op}", 10) for op in ("sqrt", "exp2")},
    **{op: (f"elementary::{op}", 15) for op in ("exp", "expm1", "tanh", "sin", "cos")},
    "small_angle": ("elementary::small_angle", 2),
    "log1p": ("elementary::log1p", 30),
    "erf": ("elementary::erf", 25),
    "power_of_number": ("elementary::power_of_number", 100),
    **{op: (f"{name}::value", 12) for op, name in _BUILT_IN.items()},
    **{f"{op}_slope": (f"{name}::derivative", 18) for op, name in _BUILT_IN.items()},
    **{op: (f"library_{op}", 30) for op in ("log", "log2", "log10", "asin", "acos")},
    **{
        op: (f"library_{op}", 30)
        for op in ("atan", "sinh", "cosh", "asinh", "acosh", "atanh", "hypot")
    },
    **{op: (f"library_{op}", 100) for op in ("tan", "erfc", "pow", "atan2", "fmod", "lgamma")},
    **{op: (f"special::{op}", 200) for op in ("digamma", "trigamma", "erfinv")},
}

# In instructions per element: a program past the first hides its own loads on a GPU, and one past
# the second takes too long to compile if it is unrolled.
_LONG, _TOO_LONG_TO_UNROLL = 80, 500
# More values than this would not stay in registers.
_MOST_HOISTED = 8


@dataclass(frozen=True)
class Request:
    """Which program of a trace: as in csrc/ops/formula/formula.h."""

    outputs: int
    wanted: int = 0


def results(trace: Trace, request: Request) -> dict[int, Node]:
    """What the program writes, by slot."""
    inputs, outputs = len(trace.inputs), len(trace.outputs)
    if request.wanted:
        gradients = trace.gradients[request.outputs].items()
        return {inputs + outputs + i: node for i, node in gradients if request.wanted >> i & 1}
    chosen = (j for j in range(outputs) if request.outputs >> j & 1)
    return {inputs + j: trace.outputs[j].node for j in chosen}


def reads(nodes: dict[int, Node]) -> int:
    slots = 0
    for node in nodes.values():
        slots |= node.slots
    return slots


class ProgramSource:
    """A program as C++. `text` defines `Program`, and `dtype` is that of the call.

    `broadcast` is a set of inputs, and `pairs` one of slots, as in Note [Pairs] in csrc/runtime/.
    """

    def __init__(
        self, trace: Trace, request: Request, broadcast: int, pairs: int = 0, *, on_gpu: bool
    ) -> None:
        written = results(trace, request)
        dtypes = [x.dtype for x in trace.inputs] + trace.dtypes
        self._broadcast = broadcast | broadcast << len(dtypes)
        later = dtypes if trace.saved else dtypes[: len(trace.inputs)]  # gradients, then outputs
        self._dtypes = dtypes + later if request.wanted else dtypes
        self._pairs = [slot for slot in range(len(self._dtypes) - 1) if pairs >> slot & 1]
        self._device = "cuda" if on_gpu else "cpu"
        self._is_backward = bool(request.wanted)
        self._read, self._written = reads(written), list(written)

        # The dtype that the kernel is for, as FormulaCall::launch in csrc/ops/formula/ finds it.
        first = trace.dtypes[(request.outputs & -request.outputs).bit_length() - 1]
        self.dtype = (
            torch.float64 if trace.in_float64 else first if first in FLOATS else torch.float32
        )
        for slot, dtype in enumerate(self._dtypes):
            if self._role(slot) in ("kInput", "kOutput"):
                self.dtype = torch.promote_types(self.dtype, dtype)
        self.coarse = trace.coarse and self.dtype.itemsize == 2

        roots = [self._unrounded(slot, node) for slot, node in written.items()]
        roots = shorten(roots, ~broadcast, trace.stored, on_gpu=on_gpu) if self.coarse else roots
        self.text = "\n".join(self._lines(roots)) + "\n"

    def _role(self, slot: int) -> str:
        is_broadcast = self._broadcast >> slot & 1
        if self._read >> slot & 1:
            return "kBroadcast" if is_broadcast else "kInput"
        if slot in self._written:
            return "kReduced" if is_broadcast else "kOutput"
        return "kUnused"

    def _unrounded(self, slot: int, node: Node) -> Node:
        """Without a last cast that the store will do."""
        stored = self._role(slot) == "kOutput" and node.op == "rounded"
        return node.args[0] if stored and node.detail == self._dtypes[slot] else node

    def _hoisted(self, roots: list[Node]) -> list[Node]:
        """The values that depend on broadcast operands alone, and so can leave the inner loop."""

        def is_invariant(node: Node) -> bool:
            return bool(node.args and node.slots) and not (
                node.is_mask or node.dtype or node.slots & ~self._broadcast
            )

        hoisted = [node for node in ancestors(roots, is_invariant) if is_invariant(node)]
        return hoisted if len(hoisted) <= _MOST_HOISTED else []

    def _lines(self, roots: list[Node]) -> Iterator[str]:
        nodes, slots = ancestors(roots), len(self._dtypes)
        cost = sum(_cost(node) for node in nodes if node.slots & ~self._broadcast)
        compact = sum(map(_cost, nodes)) > _TOO_LONG_TO_UNROLL
        hoisted = (
            {} if compact else {node: slots + i for i, node in enumerate(self._hoisted(roots))}
        )
        roles, dtypes = [*map(self._role, range(slots))], self._dtypes.copy()
        for slot in self._pairs:
            roles[slot + 1] = "kUnused"
            dtypes[slot] = torch.int32 if dtypes[slot].itemsize == 2 else torch.int64
        used = {slot: dtype for slot, dtype in enumerate(dtypes) if roles[slot] != "kUnused"}
        integers = sum(1 << slot for slot, dtype in used.items() if dtype not in FLOATS)
        needs_registers = self._is_backward or cost > _LONG or torch.int64 in used.values()

        yield '#include "functions/activations.h"'
        if any(_FUNCTIONS.get(node.op, ("",))[0].startswith("special::") for node in nodes):
            yield '#include "math/special.h"'
        yield '#include "program.h"'
        yield "using namespace torchops;"
        calls = {}
        for node in nodes if compact else ():
            if node.op not in calls and node.op in _FUNCTIONS and _cost(node) > 1:
                calls[node.op] = f"call_{node.op}"
                names = ["a", "b"][: len(node.args)]
                yield f"template <class V> TORCHOPS_OUTLINE V call_{node.op}"
                yield f"(V {', V '.join(names)}) {{ return {self._expression(node, names, {})}; }}"
        yield "struct Formula : ProgramDefaults {"
        yield f"static constexpr int kSlots = {slots}, kHoisted = {len(hoisted)};"
        yield f"static constexpr bool kApproximates = {self.coarse:d}, kLong = {cost > _LONG:d};"
        yield f"static constexpr bool kNeedsRegisters = {needs_registers:d};"
        yield f"static constexpr unsigned long long kIntegerSlots = {integers:d};"
        yield "static constexpr Role roles[kSlots] = {"
        yield ", ".join(f"Role::{role}" for role in roles) + "};"
        yield "static constexpr DType dtypes[kSlots] = {"
        yield ", ".join(f"DType({DTYPES.index(dtype)})" for dtype in dtypes) + "};"
        yield "template <int kSlot, DType> static constexpr DType kStored = dtypes[kSlot];"
        yield from self._function(
            "prepare", {slot: node for node, slot in hoisted.items()}, {}, calls
        )
        yield from self._function(
            "apply", dict(zip(self._written, roots, strict=True)), hoisted, calls
        )
        yield "};"
        yield f"using Program = {'Compact<Formula>' if compact else 'Formula'};"

    def _function(
        self, name: str, writes: dict[int, Node], hoisted: dict[Node, int], calls: dict[str, str]
    ) -> Iterator[str]:
        yield "template <class F, class V = typename F::V>"
        yield f"static TORCHOPS_INLINE void {name}(F& f) {{"
        pairs = self._pairs if name == "apply" else []
        yield from (self._on_pair("split", slot) for slot in pairs if slot not in writes)
        names: dict[Node, str] = {}
        for node in ancestors(writes.values(), hoisted.__contains__):
            if node in hoisted:
                names[node] = f"f[{hoisted[node]}]"
                continue
            expression = self._expression(node, [names[arg] for arg in node.args], calls)
            names[node] = f"v{len(names)}" if node.args else expression
            if node.args:
                yield f"  const auto {names[node]} = {expression};"
        for slot, node in writes.items():
            yield f"  {_slot(slot, node)} = {names[node]};"
        yield from (self._on_pair("join", slot) for slot in pairs if slot in writes)
        yield "}"

    def _on_pair(self, verb: str, slot: int) -> str:
        function = f"{self._device}::{verb}_pairs<DType({DTYPES.index(self._dtypes[slot])})>"
        return f"  {function}(f[Slot<{slot}>()], f[{slot}], f[{slot + 1}]);"

    def _expression(self, node: Node, args: list[str], calls: dict[str, str]) -> str:
        op = node.op
        if op == "slot":
            return _slot(node.detail, node)
        if op == "integer":
            return f"{_integers(node)}(static_cast<long long>({node.detail % 2**64:d}ull))"
        if op == "cast":
            return f"{_integers(node)}::template from<{_C_TYPES[node.dtype]}>({args[0]})"
        if op == "param":
            return f"V(f.params[{node.detail:d}])"
        if op == "constant":
            wide = self.dtype == torch.float64
            return f"V({_literal(node.detail if wide else ctypes.c_float(node.detail).value)})"
        if op == "rounded":
            return f"V::template rounded<DType({FLOATS.index(node.detail)})>({args[0]})"
        if op in _OPERATORS:
            return f" {_OPERATORS[op]} ".join(args) if len(args) == 2 else _OPERATORS[op] + args[0]
        if op in calls:
            return f"{calls[op]}({', '.join(args)})"
        return f"{_FUNCTIONS[op][0]}({', '.join(args)})"


def _slot(index: int, value: Node) -> str:
    return f"f[Slot<{index:d}>()]" if value.dtype else f"f[{index:d}]"


def _integers(node: Node) -> str:
    """The C++ type of an integer node."""
    return f"Integers<{'long long' if node.dtype == torch.int64 else 'int'}, V>"


def _cost(node: Node) -> int:
    if node.op in _FUNCTIONS:
        return _FUNCTIONS[node.op][1]
    return 10 if node.op == "div" else bool(node.args)


def _literal(value: float) -> str:
    if math.isnan(value):
        return "0 * elementary::infinity()"
    return value.hex().replace("inf", "elementary::infinity()")
