"""Finds the schedule for a queue's steps, and recognises those steps when they come again.

A training loop queues the same steps at each turn. Describing them would take the host longer than
running them, so a plan has a test for its steps that is a few calls into C.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchops._elementwise.trace import autocast_dtypes
from torchops._fuse.deferred import Deferred
from torchops._fuse.graph import picker
from torchops._fuse.ops import REDUCTIONS, TENSORS, Op, Product, is_dense
from torchops._fuse.schedule import Action, schedule
from torchops._torch_private import is_any_autocast_enabled, test_for_tensors_like

# Numbers of the built-in activations that code tends to compute or to store, and not to write out.
_KNOWN = frozenset((math.sqrt(2), 1 / math.sqrt(2), math.sqrt(0.5), math.sqrt(2 / math.pi), 1.702))
# The most keys in `_plans`, and the most plans that share one.
_MOST_KEYS, _MOST_ALIKE = 4096, 8
_plans: dict[tuple[Any, ...], list["_Plan"]] = {}
_kind_of = operator.attrgetter("op", "names", "holders", "step.any_size", "step.literals")


def describe(
    nodes: list[Deferred],
    fed: Deferred | None = None,
    by: Product | None = None,
    tensor_types: frozenset[type] = TENSORS,
) -> tuple[list[Any], tuple[Any, ...]]:
    """Puts steps and their arguments in slots. Returns their values, and an entry for each.

    A step's slot has its `Deferred`. `fed` is a step whose result is read only `by` a product.

    - A tensor's entry is (Tensor, dtype, device, whether it needs a gradient, shape, strides), or
      (None,) if it is not dense.
    - A constant's is (its type, its value), or (its type,) for a number that may change.
    - A step's is (Op, its op, its arguments' slots, its keywords, holders, its product, any_size).
    """
    values: list[Any] = []
    entries: list[Any] = []
    slots: dict[int, int] = {}
    for node in nodes:
        operands = []
        for x in node.args:
            if (slot := slots.get(id(x))) is None:
                slot, is_tensor = len(values), type(x) in tensor_types
                if is_tensor:
                    slots[id(x)] = slot
                values.append(x)
                entries.append(_of_tensor(x) if is_tensor else _of_constant(x, node))
            operands.append(slot)
        slots[id(node)] = len(values)
        values.append(node)
        details = node.names, node.holders, node is fed and by, node.step.any_size
        entries.append((Op, node.op, (*operands,), *details))
    return values, (*entries,)


def _of_tensor(x: Tensor) -> tuple[Any, ...]:
    if not is_dense(x):
        return (None,)
    needs_grad = x.requires_grad and torch.is_grad_enabled()
    return Tensor, x.dtype, x.device, needs_grad, x.shape, x.stride()


def _of_constant(x: Any, node: Deferred) -> tuple[Any, ...]:
    if type(x) not in (int, float) or node.op.name in REDUCTIONS:  # whose numbers are axes
        return type(x), x
    return (type(x), x) if x and (x in node.step.literals or x in _KNOWN) else (type(x),)


class _Plan:
    """A schedule, and a test that passes only for items whose entries would give that schedule.

    The items are each step's arguments and then the step, with repeats.
    """

    def __init__(self, items: list[Any], entries: Any, nodes: list[Deferred]) -> None:
        self.actions = schedule(entries)
        firsts: dict[int, int] = {}
        slots: list[int] = []  # the place of each among the items
        repeats: list[int] = []
        for place, x in enumerate(items):
            is_constant = type(x) is not Deferred and type(x) not in TENSORS
            is_first = is_constant or firsts.setdefault(id(x), place) == place
            (slots if is_first else repeats).append(place)
        self.values_of = picker(slots)
        self._types = (*map(type, items),)
        self._repeats_of = picker(repeats)
        self._firsts_of = picker([firsts[id(items[place])] for place in repeats])

        self._special = _KNOWN.union(*(node.step.literals for node in nodes)) - {0}
        tensors: list[int] = []
        constants: list[int] = []
        numbers: list[int] = []  # which may change
        for place, (kind, *details) in zip(slots, entries, strict=True):
            if kind is Tensor:
                tensors.append(place)
            elif kind is not Op:
                (constants if details or items[place] in self._special else numbers).append(place)
        self._tensors_of, self._constants_of = picker(tensors), picker(constants)
        self._numbers_of, self._constants = picker(numbers), self._constants_of(items)
        self._are_alike: Callable[..., bool] = test_for_tensors_like(self._tensors_of(items))

    def fits(self, items: list[Any]) -> bool:
        return (
            (*map(type, items),) == self._types
            and self._are_alike(*self._tensors_of(items))
            and self._constants_of(items) == self._constants
            and self._special.isdisjoint(self._numbers_of(items))
            and all(map(operator.is_, self._repeats_of(items), self._firsts_of(items)))
        )


def planned(
    nodes: list[Deferred], size: int, fed: Deferred | None, by: Product | None
) -> tuple[list[Any], Sequence[Action]]:
    """The values of the slots, and what to run on them. `size` only shortens the search."""
    items: list[Any] = []
    for node in nodes:
        items += node.args
        items.append(node)
    key = (
        size,
        by and (by, nodes.index(fed)),  # type: ignore[arg-type]
        torch.is_grad_enabled(),
        torch.get_default_dtype(),
        is_any_autocast_enabled() and autocast_dtypes(),
        *map(_kind_of, nodes),
    )
    for plan in (known := _plans.get(key, ())):
        if plan.fits(items):
            return [*plan.values_of(items)], plan.actions
    values, entries = describe(nodes, fed, by)
    if (None,) in entries:
        return values, schedule(entries)
    if len(_plans) >= _MOST_KEYS:
        _plans.clear()
    plan = _Plan(items, entries, nodes)
    _plans[key] = [plan, *known[: _MOST_ALIKE - 1]]
    return values, plan.actions
