"""Queued steps as a graph, which a run on tiny tensors labels with what the stock ops give."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from torchops._elementwise.graph import FLOATS
from torchops._fuse.ops import (
    CASTS,
    FLAT_PAIRS,
    HALF,
    LOSS,
    NORMS,
    ROW_NORMS,
    TURNS,
    Op,
    Product,
)
from torchops._torch_private import DisableTorchFunction, disable_dispatch_modes

_EXACT_CASTS = {(each, each) for each in FLOATS} | {(each, torch.float32) for each in FLOATS[:2]}
# Numbers that suit tiny tensors, by the name of their argument.
_USUAL = {"num_groups": 1, "ignore_index": -100, "label_smoothing": 0.0}


@dataclass(eq=False)
class Value:
    """A tensor, a number or another constant; or a step, which has an `op`, and its result."""

    slot: int
    constant: Any = ...  # left out for a number that may differ from call to call
    op: Op | None = None
    args: list["Value"] = field(default_factory=list)
    names: tuple[str, ...] = ()
    users: list["Value"] = field(default_factory=list)
    holders: int = 0  # of a step: its users, and the variables that may read it later
    product: Product | None = None  # that alone reads it
    narrow: torch.dtype | None = None  # what autocast will make of it there
    is_large: bool = False  # whether it, or what it is made from, is worth a compilation
    writes: bool = False
    # Of a tensor. The sizes are stand-ins: they tell only which are equal, and which are 1.
    dtype: torch.dtype | None = None
    device: torch.device | None = None
    shape: tuple[int, ...] = ()
    layout: tuple[int, ...] = ()  # the order of its axes in memory
    needs_grad: bool = False
    saved: list["Value"] = field(default_factory=list)  # by the stock op, for its backward

    @property
    def name(self) -> str:
        return self.op.name if self.op else ""

    @functools.cached_property
    def is_live(self) -> bool:
        """Whether the model may read it after these steps."""
        return self.holders > len(self.users)

    @property
    def is_private(self) -> bool:
        """Whether it is a step that one operand alone reads."""
        return self.holders == 1 == len(self.users)

    @property
    def is_contiguous(self) -> bool:
        *axes, _ = self.layout
        return axes == [axis for axis, size in enumerate(self.shape) if size > 1][::-1]

    def run(self, args: Sequence[Any]) -> Any:
        assert self.op
        return self.op(args, self.names)

    def is_inside(self, steps: Sequence["Value"]) -> bool:
        """Whether only these steps read it."""
        return not self.is_live and all(user in steps for user in self.users)

    def is_like(self, other: "Value") -> bool:
        """Whether a built-in op that takes its layout from this tensor can give `other`."""
        alike = (self.shape, self.layout, self.device) == (other.shape, other.layout, other.device)
        return alike and self.dtype in FLOATS and self.dtype in (other.dtype, other.narrow)


@dataclass
class Match:
    """Steps, in order, that `kernel(*inputs)` can stand for. With a `reason`, it does not."""

    pattern: str
    steps: list[Value]
    inputs: list[Value]
    kernel: Callable[..., Any]
    saves: Sequence[Value] = ()  # the inputs that the kernel's backward reads
    writes: bool = False  # whether it leaves in its first input what the stock ops would
    any_size: bool = True
    reason: str = ""
    also: Value | None = None  # an earlier step that others read, and the kernel's second result
    may_narrow: bool = False  # whether autocast widens its result, even if its steps are few


def picker(places: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """A function that gives a sequence's items at these places, with no loop in Python."""
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1 or None))


def whole(x: Value) -> Value:
    return x.args[1] if x.op is HALF else x


def operands(steps: Sequence[Value]) -> list[Value]:
    """What the steps take from outside themselves, other than constants."""
    found = (x for s in steps for x in ([whole(s)] if s.op is HALF else s.args))
    return list(dict.fromkeys(x for x in found if x not in steps and x.constant is ...))


def feeders(root: Value, may_join: Callable[[Value], bool], taken: Iterable[Value]) -> list[Value]:
    """`root`, and then the steps that only it needs. Each comes after all of its users."""
    steps = [root]
    pending = set(root.args) - set(taken)
    while pending:
        pending.remove(x := max(pending, key=lambda each: each.slot))
        if x.op and x.is_inside(steps) and may_join(x):
            steps.append(x)
            pending |= set(x.args) - set(taken)
    return steps


def _is_float_cast(x: Value) -> bool:
    """Between float types on one device. Not to float64, which asks for wider arithmetic."""
    if x.name not in CASTS or (source := x.args[0]).device != x.device:
        return False
    is_wider = x.dtype is torch.float64 and source.dtype is not torch.float64
    return x.dtype in FLOATS and source.dtype in FLOATS and not is_wider


def cast_from(x: Value, steps: list[Value], last: Value | None = None) -> Value:
    """What x is a cast of, where only one operand reads the cast. Adds the casts to `steps`."""
    while _is_float_cast(x) and (x is last or x.is_private):
        steps.append(x)
        x = x.args[0]
    return x


def widened_from(x: Value, casts: list[Value]) -> Value:
    """What x is a cast of, where no cast rounds. Adds the casts to `casts`."""
    while _is_float_cast(x) and (x.args[0].dtype, x.dtype) in _EXACT_CASTS:
        casts.append(x)
        x = x.args[0]
    return x


def needed_of(
    last: Value, steps: list[Value], casts: list[Value], taken: set[Value]
) -> list[Value]:
    """The steps of a site in order, or none if other code reads one before the last, or one writes.

    Of the `casts` of its inputs, it has those that nothing else needs.
    """
    found: list[Value] = []
    for step in sorted({*steps, *casts}, key=lambda each: -each.slot):
        if step not in taken and not step.writes and (step is last or step.is_inside(found)):
            found.append(step)
        elif step in steps:
            return []
    return found[::-1] if found[:1] == [last] else []


def probe(entries: Sequence[tuple[Any, ...]]) -> tuple[list[Value], bool]:
    """The values that `Pending.take` described, and whether their steps could be run."""
    values = [Value(slot) for slot in range(len(entries))]
    for value, (kind, *details) in zip(values, entries, strict=True):
        if kind is Op:
            value.op, slots, value.names, value.holders, product, any_size = details
            value.args, value.product = [values[slot] for slot in slots], product or None
            value.is_large = any_size or any(x.is_large for x in value.args)
            for x in value.args:
                x.users.append(value)
        elif kind is Tensor:
            *_, value.is_large = details
        elif details:
            (value.constant,) = details
    examples: list[Any] = []
    try:
        with disable_dispatch_modes(), DisableTorchFunction(), torch.inference_mode(False):
            for value, entry in zip(values, entries, strict=True):
                examples.append(x := _example(value, entry, examples))
                if entry[0] in (Op, Tensor):
                    _label(value, x)
                    value.narrow = _autocast(x) if value.product else None
    except Exception:  # the real steps will raise it, in their order
        return values, False
    return values, True


def _label(value: Value, x: Tensor) -> None:
    value.dtype, value.device, value.needs_grad = x.dtype, x.device, x.requires_grad
    value.shape = tuple(x.shape)
    long = (axis for axis in range(x.dim()) if x.shape[axis] > 1 and x.stride(axis))
    # A convolution looks at the strides of axes of size 1 too, to see if channels come last.
    value.layout = (*sorted(long, key=x.stride), x.dim() > 3 and x.stride(1) < x.stride(-2))


def _autocast(x: Tensor) -> torch.dtype | None:
    is_cast = torch.is_autocast_enabled(x.device.type) and x.dtype in FLOATS[:3]
    return torch.get_autocast_dtype(x.device.type) if is_cast else None


def _fitted(step: Value, args: list[Any]) -> list[Any]:
    """A norm's or a loss's arguments, made to fit its tiny input."""
    assert step.op
    lead, fitted = args[0], [*args]
    for name, i in step.op.named(range(len(args)), step.names).items():
        if name == "normalized_shape":
            fitted[i] = lead.shape[-len(args[i]) :]
        elif name == "target":
            fitted[i] = args[i].new_zeros(lead.size(0))
        elif i and isinstance(x := args[i], Tensor) and step.name not in ROW_NORMS:
            fitted[i] = x.new_ones(lead.size(1)).requires_grad_(x.requires_grad)
        elif name in _USUAL and type(args[i]) in (int, float):
            fitted[i] = _USUAL[name]
    return fitted


@torch.enable_grad()
def _example(value: Value, entry: tuple[Any, ...], examples: list[Any]) -> Any:
    if entry[0] is Tensor:
        _, dtype, device, needs_grad, shape, strides, _ = entry
        if device.type not in ("cpu", "cuda"):
            raise NotImplementedError
        x = torch.ones(torch.Size(shape).numel(), dtype=dtype, device=device)
        return x.requires_grad_(needs_grad).clone().as_strided(shape, strides)
    if entry[0] is None:  # a tensor that is not dense
        raise NotImplementedError
    if value.op is None:  # numbers rise, as the bounds of hardtanh must
        return entry[0](value.slot) if value.constant is ... else value.constant
    args = [examples[x.slot] for x in value.args]
    if value.op in TURNS:  # The tiny halves do not add up to their whole.
        join = value.args[0] if value.op is FLAT_PAIRS else value
        return examples[whole(join.args[1]).slot].clone(memory_format=torch.contiguous_format)
    if value.name in (*NORMS, *ROW_NORMS, LOSS):
        args = _fitted(value, args)
    saved: list[Tensor] = []
    with saved_tensors_hooks(lambda x: saved.append(x.detach()), lambda x: x):
        result = value.run(args)
    value.writes = result is args[0] and value.name not in (*CASTS, HALF.name)
    known = [*zip((value, *value.args), (result, *args), strict=True)]
    for x in saved:  # one that is neither the result nor an argument is a cast or a copy
        same = (v for v, y in known if isinstance(y, Tensor) and y.data_ptr() == x.data_ptr())
        if (found := next(same, None)) is None:
            _label(found := Value(-1, args=value.args), x)
        value.saved.append(found)
    return result
