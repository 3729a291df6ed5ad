"""Gives each view of an argument a stand-in of its own, while a formula is traced.

To the rest of the trace a view is then one more input. shapes.py makes it again on each call.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from torchops._elementwise import shapes
from torchops._elementwise.numbers import Number, Tape
from torchops._elementwise.recorder import Input, Recorder
from torchops._elementwise.shapes import NumberAt, ShapeOf, Step, TensorAt
from torchops._torch_private import DisableTorchDispatch

NAMES = {
    "__getitem__", "unsqueeze", "squeeze", "chunk", "split", "split_with_sizes", "tensor_split",
    "unbind", "expand", "expand_as", "broadcast_to", "narrow", "select", "transpose", "swapaxes",
    "t", "T", "mT", "permute", "movedim", "moveaxis", "view", "view_as", "reshape", "reshape_as",
    "unflatten", "flatten",
}  # fmt: skip

_MOST_VIEWS = 256


def _as_tuple(index: Any) -> tuple[Any, ...]:
    return index if type(index) is tuple else (index,)


def _is_whole(index: Any) -> bool:
    return index is Ellipsis or (
        type(index) is slice and all(end is None for end in (index.start, index.stop, index.step))
    )


class Viewer:
    def __init__(self, recorder: Recorder, tape: Tape) -> None:
        self._recorder, self._tape = recorder, tape
        self._blanks = [shapes.blank(x.shape) for x in recorder.inputs]
        self._made: dict[str, Any] = {}  # what each step gave, so that a repeat gives the same
        self.steps: list[tuple[Step, shapes.Outcome]] = []

    def blank_like(self, tensor: Tensor) -> Tensor:
        """A meta tensor with the dtype of a stand-in, and the shape that it has in this call."""
        shape = shapes.broadcast_shape(self._blanks, self._recorder.value(tensor).shaped_by)
        return torch.empty(shape, dtype=tensor.dtype, device="meta")

    def index_of(self, tensor: Tensor) -> int | None:
        """Which input it is, or is a detached alias of, unless that has been written to."""
        index = self._recorder.input_behind(tensor)
        if index is None or index in self._recorder.written:
            return None
        return index if tensor is self._recorder.stand_ins[index] or not tensor.grad_fn else None

    def item(self, tensor: Tensor, index: Any) -> Any:
        """tensor[index]."""
        items = _as_tuple(index)
        if any(isinstance(item, (Tensor, list, tuple, range, bool)) for item in items):
            self._recorder.refuse(
                f"indexing {self._recorder.name_of(tensor)} by a tensor or a list is not "
                "elementwise. To choose by a mask, use torch.where or masked_fill. To gather, "
                "index before the call"
            )
        if all(map(_is_whole, items)):
            return tensor
        return self.view(Tensor.__getitem__, "__getitem__", (tensor, index), {})

    def view(
        self, function: Callable[..., Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        recorder, (tensor, *rest) = self._recorder, args
        what = f"indexing {recorder.name_of(tensor)}" if name == "__getitem__" else recorder.what()
        index = self.index_of(tensor)
        if index is None or recorder.in_backward:
            recorder.refuse(
                f"{what} is not supported: only an argument can be viewed, before it is used. View "
                "the arguments, and compute with those views. Or view the result after the call"
            )
        step = Step(function, (TensorAt(index), *self._template(rest)), self._template(kwargs))
        if repr(step) not in self._made:
            result, views = self._run(step, what)
            made = self._stand_ins(views, index, name, what, is_list=not torch.is_tensor(result))
            self._made[repr(step)] = made[0] if isinstance(result, Tensor) else tuple(made)
        found = self._made[repr(step)]
        if tensor.requires_grad and torch.is_grad_enabled():
            return found
        return shapes.mapped(found, lambda x: x.detach() if x.requires_grad else x)

    def check(self, function: Callable[..., None], *tensors: Tensor) -> None:
        """Calls `function` now, and for each new shape, with tensors of these ones' shapes."""
        step = Step(function, self._template(tensors), {})
        if len(set(step.args)) > 1 and self._made.setdefault(repr(step), step) is step:
            self._run(step, self._recorder.what())

    def ask(self, question: Callable[..., bool], *tensors: Tensor) -> bool:
        """Its answer for these tensors' shapes. The trace holds only where that is the same."""
        return bool(self._run(Step(question, self._template(tensors), {}), "a shape")[0])

    def _template(self, value: Any) -> Any:
        def standing_for(item: Any) -> Any:
            if type(item) is Number:
                return NumberAt(item.index)
            if isinstance(item, Tensor):
                return ShapeOf(self._recorder.value(item).shaped_by)
            return item

        return shapes.mapped(value, standing_for)

    def _run(self, step: Step, what: str) -> tuple[Any, list[Tensor]]:
        try:
            with DisableTorchDispatch():
                result = step.run(self._blanks, self._tape.values)
        except (RuntimeError, ValueError, IndexError, TypeError) as error:
            if "view size is not compatible" in str(error):
                self._refuse_copy(what)
            self._recorder.refuse(f"{what} fails: {error}", kind=type(error))
        self.steps.append((step, shapes.outcome(result)))
        return result, shapes.views_in(result)

    def _refuse_copy(self, what: str) -> NoReturn:
        self._recorder.refuse(
            f"{what} joins axes or changes the dtype, which a view in a formula may not. Do that "
            "before the call"
        )

    def _stand_ins(
        self, views: list[Tensor], index: int, name: str, what: str, *, is_list: bool
    ) -> list[Tensor]:
        recorder = self._recorder
        if len(self._blanks) + len(views) > _MOST_VIEWS:
            recorder.refuse(f"{what} makes over {_MOST_VIEWS} views. Slice out those that are used")
        if not all(shapes.is_view_of(view, self._blanks[index]) for view in views):
            self._refuse_copy(what)
        self._blanks += views
        base: Input = recorder.inputs[index]
        text = base.name + ("[...]" if name == "__getitem__" else f".{name}(...)")
        return [
            recorder.add_input(
                replace(
                    base,
                    rank=min(view.dim(), 1),
                    shape=view.shape,
                    name=f"{text}[{i}]" if is_list else text,
                )
            )
            for i, view in enumerate(views)
        ]


def along_channels(weight: Tensor, input: Tensor) -> Tensor:
    """The view of its weight that prelu broadcasts."""
    channels = input.size(1) if input.dim() > 1 else 1
    if weight.shape not in ((1,), (channels,)):
        raise RuntimeError(
            f"the weight of prelu must have 1 or {channels} elements, but has shape "
            f"{list(weight.shape)}"
        )
    return weight.view([-1, *[1] * (input.dim() - 2)] if input.dim() > 1 else [])
