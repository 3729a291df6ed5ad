"""One formula over lists of tensors.

A *member* is one place of the lists. Members are sorted into kinds, which share a trace and its
numbers, so Python does little for each. csrc/ops/formula/foreach.cpp checks and launches them all.
"""

import contextlib
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from torchops._elementwise import sharded
from torchops._elementwise.variants import Selection
from torchops._interop import dtensor
from torchops._native import ops
from torchops._torch_private import function_of

_elementwise_foreach = function_of(ops._elementwise_foreach.default)
_dtype, _requires_grad = operator.attrgetter("dtype"), operator.attrgetter("requires_grad")

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def _is_list(value: object) -> bool:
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
        given: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
        self.columns = {place: list(value) for place, value in given if _is_list(value)}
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


def _traits(column: list[Any]) -> Iterator[list[Any]]:
    """What selects a trace and its numbers, shapes aside: a list for each trait, by member.

    Each is made by a builtin, since this is most of what Python does for a long list.
    """
    types = {*map(type, column)}
    if types <= {Tensor, Parameter} or (len(types) == 1 and dtensor.is_distributed(column[0])):
        yield [*map(_dtype, column)]
        yield [*map(Tensor.get_device, column)]
        yield [*map(operator.not_, map(Tensor.dim, column))]
        if torch.is_grad_enabled():
            yield [*map(_requires_grad, column)]
    elif types <= {int, float}:
        yield column if types == {int} else [*map(repr, column)]
    else:
        yield [*map(id, column)]


@contextlib.contextmanager
def _naming_member(index: int) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        error.args = (f"{error}\n  In member {index} of the lists",)
        raise


def _select_all(
    lists: Lists, select: Callable[..., Selection | None]
) -> tuple[list[Selection | None], list[int]]:
    """The selection of each kind, and the kind of each member."""
    traits = [trait for column in lists.columns.values() for trait in _traits(column)]
    varying = [trait for trait in traits if trait.count(trait[0]) < lists.count]
    selections: list[Selection | None] = []
    known: dict[object, int] = {}
    kinds = []
    for index, key in enumerate(zip(*varying, strict=True) if varying else [()] * lists.count):
        if (kind := known.get(key)) is None:
            kind = len(selections)
            with _naming_member(index):
                selections.append(selection := select(*lists.member(index)))
            if selection is None or not selection[0].depends_on_more_than_kinds:
                known[key] = kind
        kinds.append(kind)
    return selections, kinds


def _tensors_of(
    lists: Lists, selections: Sequence[Any], kinds: list[int]
) -> list[Sequence[Tensor]]:
    """Each member's, in the order of its selection's. Those that come from no list are shared."""
    if len(selections) == lists.count:  # each has its own, with any pending collective awaited
        return [selection[1] for selection in selections]
    sources = [
        [*zip(map(lists.columns.get, selection[0].places), selection[1], strict=True)]
        for selection in selections
    ]
    if len(sources) == 1:
        return [*zip(*[column or [x] * lists.count for column, x in sources[0]], strict=True)]
    return [[column[i] if column else x for column, x in sources[k]] for i, k in enumerate(kinds)]


def _is_batched(selection: Selection | None) -> bool:
    """Whether a kind is launched with the others. Autograd and results that are DTensors take a
    call for each member."""
    if selection is None:
        return False
    variant, *_, is_sharded = selection
    return bool(variant.trace.written) or not (is_sharded or variant.trace.gradients)


def launch(
    name: str, selections: Sequence[Any], kinds: list[int], members: Sequence[Sequence[Tensor]]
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
        returned.append(variant.trace.returned(own, [*tensors], numbers))
    return returned


def run(
    name: str, lists: Lists, select: Callable[..., Selection | None], call: Callable[..., Any]
) -> list[Any]:
    """What `call` would return for each member. `select` is the first half of that call."""
    if not lists.count:
        return []
    selections, kinds = _select_all(lists, select)
    if all(map(_is_batched, selections)):
        returned = launch(name, selections, kinds, _tensors_of(lists, selections, kinds))
        if returned is not None:
            return returned

    # One call for each member, in order. Any may yet fail, so what they write is backed up.
    returned = []
    with contextlib.ExitStack() as restore:
        for index, kind in enumerate(kinds):
            args, kwargs = lists.member(index)
            for x in _destinations(selections[kind], dict([*enumerate(args), *kwargs.items()])):
                restore.callback(_restore, x, x.detach().clone())
            with _naming_member(index):
                returned.append(call(*args, **kwargs))
        restore.pop_all()
    return returned


def _destinations(selection: Selection | None, given: dict[Any, Any]) -> list[Tensor]:
    """The tensors that a member's call may write to. Without a trace, that is all of them."""
    if selection is None:
        return [x for x in given.values() if isinstance(x, Tensor)]
    variant, tensors, *_ = selection
    return [given.get(variant.places[i], tensors[i]) for i in variant.trace.written_arguments]


def _restore(x: Tensor, backup: Tensor) -> None:
    # By way of `data`, which leaves the version alone. What cannot be written was not, before.
    with contextlib.suppress(RuntimeError):
        x.data.copy_(backup)
