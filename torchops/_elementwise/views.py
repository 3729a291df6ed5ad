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
from torchops._elementwise.recipes import Recipes
from torchops._elementwise.recorder import Recorder
from torchops._elementwise.shapes import NumberAt, ShapeOf, Step, TensorAt
from torchops._elementwise.stand_ins import Input, Value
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
        self.recipes = Recipes(recorder)
        self.steps: list[tuple[Step, shapes.Outcome]] = []

    def blank_like(self, tensor: Tensor) -> Tensor:
        """A meta tensor with the dtype of a stand-in, and the shape that it has in this call."""
        shape = shapes.broadcast_shape(self._blanks, self._recorder.value(tensor).shaped_by)
        blank = torch.empty(shape, dtype=tensor.dtype, device="meta")
        return blank.requires_grad_(tensor.requires_grad).clone()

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
        if recorder.in_backward:
            recorder.refuse(f"{what} is not supported in a backward. {recorder.remedy()}")
        if not name.endswith("_as") and shapes.tensors_in((rest, kwargs)):
            recorder.refuse(f"{what} is given a tensor as an index or a size. Pass an int")
        index = self.index_of(tensor)
        if index is None:
            return self._view_of_computed(
                tensor, lambda x: self.view(function, name, (x, *rest), kwargs), what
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

    def _view_of_computed(self, tensor: Tensor, view: Callable[[Tensor], Any], what: str) -> Any:
        """Computes `tensor` again, from that view of each input in it. See recipes.py."""
        recorder = self._recorder
        shaped_by = recorder.value(tensor).shaped_by

        def is_viewed(x: Tensor) -> bool:
            """Not a constant, nor a tensor that only lends its dtype or has one value."""
            own = recorder.value(x).shaped_by
            return bool(own) and not own & ~shaped_by and (x.dim() > 0 or not tensor.dim())

        def is_leaf(x: Tensor) -> bool:
            return self.index_of(x) is not None or not is_viewed(x)

        steps = self.recipes.steps(tensor, is_leaf) or []
        leaves = {id(x): x for x in steps if is_leaf(x)}
        if not any(map(is_viewed, leaves.values())):
            recorder.refuse(
                f"{what} is not supported: that or its operand was written in place, or it comes "
                "from a loss, prelu, a custom Function, a constant or another autocast. View the "
                "arguments first, or the result after the call"
            )
        views = {}
        with torch.enable_grad():
            for x in filter(is_viewed, leaves.values()):
                is_smaller = recorder.value(x).shaped_by != shaped_by
                full = (
                    self.view(Tensor.expand_as, "expand_as", (x, tensor), {}) if is_smaller else x
                )
                views[id(x)] = given = view(full)
        parts = []
        for i, like in enumerate(shapes.views_in(given)):
            own = {
                key: self._as_read(shapes.views_in(each)[i], leaves[key], what)
                for key, each in views.items()
            }
            part = self.recipes.repeat(steps, leaves | own)
            if part is None or part.dim() != like.dim():
                recorder.refuse(
                    f"{what} is not supported, as it would change which operands are 0-d, and so "
                    "their dtypes. View the arguments first"
                )
            parts.append(part if torch.is_grad_enabled() else part.detach())
        recorder.forbid_writes(tensor, *parts)
        return parts[0] if isinstance(given, Tensor) else tuple(parts)

    def _as_read(self, view: Tensor, leaf: Tensor, what: str) -> Tensor:
        """A view of a leaf, with the values that it had when the leaf was read."""
        recorder = self._recorder
        index = recorder.input_behind(view)
        if index is None or index not in recorder.written:
            return view
        if recorder.input_behind(leaf) in recorder.written[index].read_later:
            recorder.refuse(
                f"{what} is not supported, as {recorder.name_of(leaf)} was read after a write to "
                "part of it. Read it in one call, and write it in another"
            )
        before = Value(recorder.graph.slot(index, view.dtype), 1 << index)
        return recorder.tensor(view.dtype, view.dim(), before)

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
