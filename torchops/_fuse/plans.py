"""Finds the schedule for a queue's steps, and recognises those steps when they come again.

A training loop queues the same steps at each turn. Describing them would take the host longer than
running them, so each plan has a guard.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchops._elementwise.trace import autocast_dtypes
from torchops._fuse.deferred import Deferred
from torchops._fuse.guards import Guard, unpacking
from torchops._fuse.ops import REDUCTIONS, TENSORS, Op, Product, is_dense
from torchops._fuse.schedule import Action, schedule
from torchops._torch_private import is_any_autocast_enabled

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


class _Plan(NamedTuple):
    actions: Sequence[Action]
    # Given each step's arguments and then the step, it returns the values of the slots. It returns
    # None unless their entries would give these actions.
    values_of: Callable[[list[Any]], list[Any] | None]


def _values_of(items: list[Any], entries: Any, nodes: list[Deferred]) -> Any:
    guard, tensors = Guard(), {}
    slots: list[str] = []
    names: dict[int, str] = {}  # of the tensors and the steps so far, by id
    special = _KNOWN.union(*(node.step.literals for node in nodes)) - {0}
    for place, item in enumerate(items):
        x = f"x{place}"
        if id(item) in names:
            guard.require(f"{x} is {names[id(item)]}")
            continue
        kind, *details = entries[len(slots)]
        slots.append(x)
        if kind is Op or kind is Tensor:
            names[id(item)] = x
        if kind is Tensor:
            tensors[x] = item
        elif kind is Op:
            guard.require_type(x, Deferred)
        elif details or item in special:
            guard.require_constant(x, item)
        else:
            guard.require_type(x, kind)
            guard.require(f"{x} not in {guard.name(special)}")
    guard.require_tensors_like(tensors)
    return guard.function(
        "items",
        f"if len(items) == {len(items)}:",
        f"    {unpacking(len(items), 'items')}",
        f"    if {guard.holds}:",
        f"        return [{', '.join(slots)}]",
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
        if values := plan.values_of(items):
            return values, plan.actions
    values, entries = describe(nodes, fed, by)
    if (None,) in entries:
        return values, schedule(entries)
    if len(_plans) >= _MOST_KEYS:
        _plans.clear()
    plan = _Plan(schedule(entries), _values_of(items, entries, nodes))
    _plans[key] = [plan, *known[: _MOST_ALIKE - 1]]
    return values, plan.actions
