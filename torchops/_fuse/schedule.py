"""Divides queued steps into sites and stock ops. Calls that look alike share the answer."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from torchops._elementwise.trace import autocast_dtypes
from torchops._fuse import report
from torchops._fuse.graph import Match, Value, picker, probe, whole
from torchops._fuse.ops import NORMS
from torchops._fuse.sites import (
    activation,
    bias,
    formula,
    gate,
    loss,
    norm,
    residual,
    rotary,
    row_norm,
)
from torchops._fuse.sizes import FORMULA

# Each round offers its matches for a last step. The longest wins, and of equals the first.
_ROUNDS = (
    (norm.matches, row_norm.matches, rotary.matches, loss.matches),
    (bias.matches, residual.matches, activation.matches, gate.matches, formula.matches),
)


@dataclass(slots=True)
class Action:
    """A site, or one stock op if there is no `kernel`. Its numbers are slots."""

    steps: list[Value]
    kernel: Callable[..., Any] | None
    inputs: list[int]
    pattern: str = ""
    reason: str = ""  # why a stock op is no part of the `pattern` that ends in it
    any_size: bool = True
    may_narrow: bool = False  # whether autocast could make its result wider than a product needs
    overwritten: tuple[int, ...] = ()  # the kernel skips a write to these, so none may see them
    # The kernel saves these and the stock ops do not, so the model may yet write to them. Each
    # comes with whether a step outside the site reads it.
    exposed: tuple[tuple[int, bool], ...] = ()
    keeps_inputs: bool = False  # for its backward, so that its result could be made again
    also: Value | None = None  # as in `Match`
    frees: tuple[int, ...] = ()
    # These follow from the others. Each run reads them, so they are worked out once.
    first: int = field(init=False)
    last: int = field(init=False)
    is_live: bool = field(init=False)
    inputs_of: Callable[[Sequence[Any]], Sequence[Any]] = field(init=False)
    make: Callable[..., Any] = field(init=False)  # of the inputs

    def __post_init__(self) -> None:
        step = self.steps[-1]
        self.first, self.last, self.is_live = self.steps[0].slot, step.slot, step.is_live
        self.inputs_of = picker(self.inputs)
        self.make = self.kernel or (lambda *inputs: step.run(inputs))


def schedule(entries: tuple[Any, ...]) -> list[Action]:
    """For what `plans.describe` gives. Sizes count only where they are equal, or 1, or large."""
    seen: dict[int, list[int]] = {}
    tiny = tuple(_tiny(e, seen) if e[0] is Tensor else e for e in entries)
    return _schedule(tiny, (autocast_dtypes(), torch.get_default_dtype()))


def _tiny(entry: tuple[Any, ...], seen: dict[int, list[int]]) -> tuple[Any, ...]:
    """A tensor's entry with small sizes, which are equal, or 1, where the real ones are.

    `seen` has the real sizes so far along each axis, counted from the last.
    """
    *rest, shape, strides = entry
    sizes, steps, count = [], [0] * len(shape), 1
    for axis, size in enumerate(shape, -len(shape)):
        known = seen.setdefault(axis, [1])
        known += [size] * (size not in known)
        sizes.append(1 + known.index(size))
    long = [stride for size, stride in zip(shape, strides, strict=True) if size > 1]
    for axis in sorted(range(len(shape)), key=lambda axis: (strides[axis], shape[axis])):
        # Axes that overlap have no order, like one that is expanded.
        is_ordered = strides[axis] and (shape[axis] == 1 or long.count(strides[axis]) < 2)
        steps[axis], count = count if is_ordered else 0, count * sizes[axis]
    return *rest, (*sizes,), (*steps,), shape.numel() >= FORMULA.cpu


@functools.lru_cache(1024)
def _schedule(entries: tuple[Any, ...], modes: object) -> list[Action]:
    values, is_valid = probe(entries)
    steps = [value for value in values if value.op]
    actions = {step: _stock(step) for step in steps}
    taken: set[Value] = set()
    for kinds, last in ((kinds, last) for kinds in _ROUNDS * is_valid for last in steps[::-1]):
        found = [] if last in taken else [m for matches in kinds for m in matches(last, taken)]
        for match in sorted(found, key=lambda match: -len(match.steps)):
            action = _site(match)
            if not action.reason:
                taken.update(match.steps)
                actions = {s: a for s, a in actions.items() if s not in match.steps[:-1]}
                actions[last] = action
                break
            if not actions[last].reason:
                actions[last] = replace(actions[last], pattern=match.pattern, reason=action.reason)
    *earlier, final = actions.values()
    last_use = {x: a for a in (*earlier, final) for step in a.steps for x in step.args}
    for x, action in last_use.items():
        action.frees += (x.slot,) * (action is not final and not x.is_live)
    return [*earlier, final]


def _stock(step: Value) -> Action:
    tensors = [x for x in step.args if x.dtype]
    keeps = bool(step.saved) and all(x in step.saved for x in tensors)
    keeps = keeps and not step.writes and step.name not in NORMS
    return Action([step], None, [x.slot for x in step.args], step.name, keeps_inputs=keeps)


def _site(match: Match) -> Action:
    steps, last = match.steps, match.steps[-1]
    stock = {whole(x) if x in steps else x for step in steps for x in step.saved}
    exposed = [x for x in match.saves if x not in stock and last.needs_grad]
    overwritten = [s.args[0] for s in steps if s.writes and s.args[0] not in steps]
    overwritten = [] if match.writes else overwritten

    def size(x: Value) -> int:
        """In bytes for each element of the result. What broadcasts is next to nothing."""
        halves = [half for half in x.users if half in steps and whole(half) is x]
        return (
            x.dtype.itemsize * (len(halves) or math.prod(x.shape) == math.prod(last.shape))
            if x.dtype
            else 0
        )

    keeps = last.needs_grad and all(x in match.saves for x in match.inputs if x.dtype)
    # The next layer is likely to save the result, so it does not count.
    freed = [x for x in stock if x is not last and (x in steps or x.slot < 0)]
    reason = match.reason
    if sum(map(size, exposed)) > sum(map(size, freed)):
        reason = reason or report.MEMORY
    elif not (match.any_size or last.is_large):
        reason = reason or report.TOO_SMALL
    elif any(len(x.users) > 1 for x in overwritten):
        reason = reason or report.VISIBLE
    return Action(
        steps,
        match.kernel,
        [x.slot for x in match.inputs],
        match.pattern,
        reason,
        any_size=match.any_size,
        may_narrow=match.may_narrow or len(steps) > 2 or not match.any_size,
        also=match.also,
        overwritten=tuple(x.slot for x in overwritten),
        exposed=tuple((x.slot, not x.is_inside(steps)) for x in exposed),
        keeps_inputs=keeps
        and steps[0].name not in NORMS,  # which would update its statistics again
    )
