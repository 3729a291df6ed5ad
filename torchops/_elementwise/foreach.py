"""One formula over lists of tensors.

A *member* is one place of the lists. Members are sorted into kinds, which share a trace and its
numbers, so Python does little for each. csrc/ops/formula/foreach.cpp checks and launches them all.
"""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from torchops._elementwise import sharded
from torchops._elementwise.arguments import is_number
from torchops._elementwise.variants import Selection
from torchops._interop import dtensor, local_tensor
from torchops._native import ops
from torchops._torch_private import function_of

_elementwise_foreach = function_of(ops._elementwise_foreach.default)

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def is_list(value: object) -> bool:
    """Whether it has an item for each member. A tuple of constants is one argument for them all."""
    if isinstance(value, tuple):
        return not value or any(isinstance(item, Tensor) for item in value)
    return isinstance(value, (list, torch.nn.ParameterList))


class Lists:
    """The arguments of `foreach`. The lists among them are its *columns*, by place or keyword."""

    def __init__(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], name_of: Callable[..., str]
    ) -> None:
        self._args, self._kwargs = args, kwargs
        self.columns: dict[int | str, Sequence[Any]] = {}
        for place, value in (*enumerate(args), *kwargs.items()):
            if is_list(value):
                self.columns[place] = list(value)
        lengths = [len(column) for column in self.columns.values()]
        if not lengths:
            raise TypeError(
                f"{name}: foreach needs a list of tensors, and got none. Put `list(...)` around "
                "an iterator such as `model.parameters()`"
            )
        if min(lengths) != max(lengths):
            found = [f"`{name_of(place)}` has {len(each)}" for place, each in self.columns.items()]
            raise ValueError(f"{name}: the lists must have one length, but {', '.join(found)}")
        self.count = lengths[0]

    def member(self, index: int) -> Arguments:
        own = {place: column[index] for place, column in self.columns.items()}
        args = tuple([own.get(place, value) for place, value in enumerate(self._args)])
        return args, {place: own.get(place, value) for place, value in self._kwargs.items()}


def _kind_of(value: Any) -> Hashable:
    if dtensor.is_distributed(value):
        return (type(value), value.dtype, not value.ndim, value.requires_grad, value.get_device())
    return (type(value), repr(value)) if is_number(value) else id(value)


def _kinds_in(column: Sequence[Any]) -> list[Hashable]:
    """Equal for items that select the same trace and numbers, unless shapes play a part."""
    if {*map(type, column)} <= {Tensor, Parameter}:
        return [(x.dtype, not x.ndim, x.requires_grad, x.get_device()) for x in column]
    return [*map(_kind_of, column)]


def _select_all(
    lists: Lists, select: Callable[..., Selection | None]
) -> tuple[list[Selection | None], list[int]]:
    """The selection of each kind, and the kind of each member."""
    selections: list[Selection | None] = []
    known: dict[Hashable, int] = {}
    kinds = []
    for index, key in enumerate(zip(*map(_kinds_in, lists.columns.values()), strict=True)):
        if (kind := known.get(key)) is None:
            kind = len(selections)
            try:
                args, kwargs = lists.member(index)
                selections.append(selection := select(args, kwargs))
            except (RuntimeError, TypeError, ValueError, IndexError) as error:
                error.args = (f"{error} (member {index} of the lists)",)
                raise
            if selection is None or not selection[0].depends_on_more_than_kinds:
                known[key] = kind
        kinds.append(kind)
    return selections, kinds


def launch(
    name: str, selections: Sequence[Any], kinds: list[int], members: list[list[Tensor]]
) -> list[Any] | None:
    """What the formula returns for each member, none of which may need a gradient.

    None if a member is for the plain function. Nothing has then been written.
    """
    given, wrappers = members, []
    if any(is_sharded for *_, is_sharded in selections):
        given = []
        for kind, tensors in zip(kinds, members, strict=True):
            variant, *_, is_sharded = selections[kind]
            shards = (
                sharded.shards_to_write(name, variant.trace, tensors) if is_sharded else tensors
            )
            if shards is None:
                return None
            given.append(shards)
            wrappers += [tensors[i] for i in variant.trace.written_arguments if is_sharded]

    has_run, outputs = _elementwise_foreach(
        [variant.handle for variant, *_ in selections],
        [numbers or () for _, _, numbers, *_ in selections],
        [() if is_sharded else views or () for *_, views, is_sharded in selections],
        kinds,
        [*itertools.chain.from_iterable(given)],
    )
    if not has_run:
        return None
    if wrappers:  # a DTensor has a version of its own
        torch.autograd.graph.increment_version(wrappers)
    if all(variant.trace.results.is_none for variant, *_ in selections):
        return [None] * len(kinds)
    returned, remaining = [], iter(outputs)
    for kind, tensors in zip(kinds, members, strict=True):
        variant, _, numbers, *_ = selections[kind]
        own = [*itertools.islice(remaining, len(variant.trace.results.outputs))]
        returned.append(variant.trace.returned(own, tensors, numbers))
    return returned


def run(
    name: str, lists: Lists, select: Callable[..., Selection | None], call: Callable[..., Any]
) -> list[Any]:
    """What `call` would return for each member. `select` is the first half of that call."""
    for place, column in lists.columns.items():
        if not {*map(type, column)} <= {Tensor, Parameter}:
            lists.columns[place] = [*map(local_tensor.awaited, column)]
    selections, kinds = _select_all(lists, select)

    # The kinds that are launched together: each of their tensors comes from a column, or is shared.
    sources: dict[int, list[tuple[Sequence[Tensor] | None, Tensor]]] = {}
    for kind, selection in enumerate(selections):
        if selection is not None:
            variant, tensors, *_, is_sharded = selection
            if variant.trace.written or not (is_sharded or variant.trace.has_gradients):
                sources[kind] = [*zip(map(lists.columns.get, variant.places), tensors, strict=True)]
    members = {
        index: [column[index] if column else shared for column, shared in sources[kind]]
        for index, kind in enumerate(kinds)
        if kind in sources
    }

    def together(members: dict[int, list[Tensor]]) -> dict[int, Any] | None:
        renumbered = {kind: i for i, kind in enumerate(sources)}
        chosen = [selections[kind] for kind in sources]
        found = launch(name, chosen, [renumbered[kinds[i]] for i in members], [*members.values()])
        return None if found is None else dict(zip(members, found, strict=True))

    returned = together(members) if len(members) == lists.count else None
    if returned is None:
        _refuse_sparse(name, lists)
        fusable = {i: tensors for i, tensors in members.items() if sharded.can_fuse(tensors)}
        returned = (fusable and together(fusable)) or {}
    return [
        returned[index] if index in returned else _called(call, lists.member(index))
        for index in range(lists.count)
    ]


def _called(call: Callable[..., Any], arguments: Arguments) -> Any:
    return call(*arguments[0], **arguments[1])


def _refuse_sparse(name: str, lists: Lists) -> None:
    """The plain function could fail on such a member, after others had been written."""
    for column in lists.columns.values():
        for index, x in enumerate(column):
            if isinstance(x, Tensor) and x.layout not in (torch.strided, torch.jagged):
                raise RuntimeError(
                    f"{name}: foreach takes dense tensors, but member {index} of the lists has "
                    f"one of layout {x.layout}. Pass its `to_dense()`"
                )
