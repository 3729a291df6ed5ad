"""The steps of a formula that depend on shapes: its views of arguments, and its checks of shapes.

A trace serves every shape, so these steps are taken again for each new one. They run on *blanks*:
meta tensors whose strides leave a gap after every axis. The strides and the offset of a blank's
view then tell which indices of the argument it has, which is how csrc/ops/formula/views.h wants it.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchops._elementwise.numbers import Tape
from torchops._torch_private import DisableTorchDispatch, DisableTorchFunction

_SHAPES_KEPT = 1024  # for each trace


@dataclass(frozen=True)
class TensorAt:
    """Stands for a tensor of the list that has the arguments, and then each view that is made."""

    index: int


@dataclass(frozen=True)
class ShapeOf:
    """Stands for a computed tensor. Its shape is the broadcast of these of the list, a bit each."""

    members: int


@dataclass(frozen=True)
class NumberAt:
    """Stands for a value of the tape."""

    index: int


def mapped(value: Any, convert: Callable[[Any], Any]) -> Any:
    """`value`, with each item converted that is not itself a container or a slice."""
    if type(value) in (tuple, list):
        return type(value)(mapped(item, convert) for item in value)
    if type(value) is dict:
        return {key: mapped(item, convert) for key, item in value.items()}
    if type(value) is slice:
        return slice(*mapped((value.start, value.stop, value.step), convert))
    return convert(value)


def tensors_in(value: Any) -> list[Tensor]:
    items: list[Any] = []
    mapped(value, items.append)
    return [item for item in items if isinstance(item, Tensor)]


def blank(shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    strides = [1] * len(shape)
    for axis in reversed(range(1, len(shape))):
        strides[axis - 1] = strides[axis] * (2 * shape[axis] + 1)
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta")


def broadcast_shape(tensors: Sequence[Tensor], members: int) -> torch.Size:
    chosen = [blank(x.shape) for i, x in enumerate(tensors) if members >> i & 1]
    # torch.broadcast_shapes would import sympy.
    return torch.broadcast_tensors(blank(()), *chosen)[0].shape  # type: ignore[no-any-return]


class Step(NamedTuple):
    """A call that gives views of its first argument. A check gives None, and a question a bool."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self, tensors: Sequence[Tensor], values: Sequence[Any]) -> Any:
        def given(item: Any) -> Any:
            if type(item) is ShapeOf:
                return blank(broadcast_shape(tensors, item.members))
            if type(item) is NumberAt:
                return values[item.index]
            return tensors[item.index] if type(item) is TensorAt else item

        return self.function(*mapped(self.args, given), **mapped(self.kwargs, given))


def views_in(result: Any) -> list[Tensor]:
    return (
        [result]
        if isinstance(result, Tensor)
        else [*result]
        if isinstance(result, Sequence)
        else []
    )


Outcome = list[bool] | bool


def outcome(result: Any) -> Outcome:
    """What a trace relies on of a step: its answer, or whether each of its views has an axis."""
    return result if isinstance(result, bool) else [view.dim() > 0 for view in views_in(result)]


def have_one_shape(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape


def is_view_of(view: Tensor, argument: Tensor) -> bool:
    """For blanks, on which a `reshape` that joins axes makes a copy."""
    return view.untyped_storage() is argument.untyped_storage() and view.dtype == argument.dtype


class View(NamedTuple):
    """Which indices of an argument a view has: as View in csrc/ops/formula/views.h."""

    # For each of its axes: its size, the argument's axis that it runs along or -1, and its step.
    axes: list[tuple[int, int, int]]
    starts: list[int]  # along each axis of the argument

    @classmethod
    def of(cls, view: Tensor, argument: Tensor) -> "View":
        """From a view of a blank."""
        units, axes, starts = argument.stride(), [], []
        for size, stride in zip(view.shape, view.stride(), strict=True):
            moves = view.numel() and size > 1 and stride
            along = next(axis for axis, unit in enumerate(units) if unit <= stride) if moves else -1
            axes.append((size, along, stride // units[along] if moves else 0))
        offset = int(view.storage_offset())
        for unit in units:
            start, offset = divmod(offset, unit)
            starts.append(start)
        return cls(axes, starts)

    def words(self) -> list[int]:
        axes, starts = self
        if any(size == 0 for size, _, _ in axes):  # an empty view lies nowhere
            axes, starts = [(size, -1, 0) for size, _, _ in axes], [0] * len(starts)
        return [len(axes), *itertools.chain(*axes), *starts]


class Description(list[int]):
    """The words that C++ takes for a call's `views`. An input that is an argument has None."""

    def __init__(self, views: list[View | None]) -> None:
        super().__init__(word for view in views for word in (view.words() if view else [-1]))
        self.views = views


class Shaping:
    """The steps of one trace, which holds while each has the same outcome."""

    def __init__(
        self,
        steps: list[tuple[Step, Outcome]],
        sources: list[int],
        inputs: list[int],
        tape: Tape,
    ) -> None:
        """`sources` has the argument behind each tensor of the list, and `inputs` are those of the
        list that the kernel takes."""
        self._steps, self._sources, self._inputs, self._tape = steps, sources, inputs, tape
        self._numbers: list[int] = []
        for step, _ in steps:
            mapped((step.args, step.kwargs), self._note_number)
        self.has_views = len(sources) > len({*sources})
        self._described: dict[object, Description | None] = {}

    def _note_number(self, item: Any) -> None:
        if type(item) is NumberAt:
            self._numbers.append(item.index)

    def _values(self, scalars: list[Any]) -> list[Any]:
        return (self._numbers and self._tape.evaluate(scalars)) or []

    def describe(self, arguments: list[Tensor], scalars: list[Any]) -> Description | None:
        """The kernel's inputs, for C++. None if the trace does not hold for these shapes."""
        values = self._values(scalars)
        key = (*[x.shape for x in arguments], *[values[i] for i in self._numbers])
        try:
            return self._described[key]
        except KeyError:
            if len(self._described) >= _SHAPES_KEPT:
                self._described.clear()
        shapes = key[: len(arguments)]
        with DisableTorchDispatch(), DisableTorchFunction():
            described = self._described[key] = self._describe(shapes, values)
        return described

    def _describe(self, shapes: Sequence[Sequence[int]], values: list[Any]) -> Description | None:
        tensors = [*map(blank, shapes)]
        for step, expected in self._steps:
            try:
                result = step.run(tensors, values)
            except (RuntimeError, ValueError, IndexError):
                return None  # a new trace will raise it at the user's line
            if outcome(result) != expected:
                return None
            tensors += views_in(result)
        pairs = [(x, tensors[i]) for x, i in zip(tensors, self._sources, strict=True)]
        if not all(is_view_of(*pair) for pair in pairs):
            return None
        return Description([View.of(*pairs[i]) if i >= len(shapes) else None for i in self._inputs])

    def make(self, arguments: list[Tensor], scalars: list[Any]) -> list[Tensor]:
        """The whole list, of real tensors, for a formula that returns a view."""
        tensors, values = arguments.copy(), self._values(scalars)
        for step, _ in self._steps:
            if type(step.args[0]) is TensorAt:
                tensors += views_in(step.run(tensors, values))
        return tensors
