"""x * cos + turn(x) * sin, where `turn` swaps the halves of x, or its neighbours, and negates one.

A `cat` or a `stack` becomes a step only if it is such a turn: see `Pending.is_turn`.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from torchops._elementwise.graph import FLOATS
from torchops._fuse import report
from torchops._fuse.graph import Match, Value, cast_from, needed_of, widened_from
from torchops._fuse.ops import FLAT_PAIRS, HALF, TURNS
from torchops._ops.rotary import ROTARY


def matches(last: Value, taken: set[Value]) -> Iterator[Match]:
    casts: list[Value] = []
    add = cast_from(last, casts, last)
    if add.name != "add" or [x.name for x in add.args] != ["mul", "mul"]:
        return
    for straight, crossed in (add.args, add.args[::-1]):
        for turned, sin in (crossed.args, crossed.args[::-1]):
            turn = widened_from(turned, steps := [*casts, add, straight, crossed])
            if turn.op not in TURNS:
                continue
            join = turn.args[0] if turn.op is FLAT_PAIRS else turn
            negated, first = join.args
            steps += turn, join, negated, negated.args[0], first
            optional: list[Value] = []
            x = _source(first.args[1], optional)
            for same, cos in (straight.args, straight.args[::-1]):
                more = [*optional]
                given = widened_from(same, more)
                if _source(given, []) is x and _are_tables(x, cos, sin, last):
                    if run := needed_of(last, steps, more, taken):
                        yield _match(run, given, cos, sin, turn.op is FLAT_PAIRS)
                    break


def _source(x: Value, casts: list[Value]) -> Value:
    """The part that is turned may be half of a tensor itself."""
    x = widened_from(x, casts)
    return x.args[0] if x.op is HALF else x


def _are_tables(x: Value, cos: Value, sin: Value, last: Value) -> bool:
    tensors = x, cos, sin
    return x.shape == last.shape and all(
        each.dtype in FLOATS and each.shape[-1:] == x.shape[-1:] for each in tensors
    )


def _match(steps: list[Value], x: Value, cos: Value, sin: Value, interleaved: bool) -> Match:
    last = steps[-1]
    return Match(
        "rotary",
        steps,
        [x, cos, sin],
        partial(_rotary, interleaved, last.dtype),
        [cos, sin, *[x] * (cos.needs_grad or sin.needs_grad)],
        reason="" if x.layout == last.layout else report.LAYOUT,
    )


def _rotary(interleaved: bool, dtype: torch.dtype | None, *tensors: Tensor) -> Tensor:
    return ROTARY.new(*tensors, interleaved, dtype)
