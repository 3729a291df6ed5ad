"""act(gate) * up, for two tensors of one shape or for the halves of one tensor."""

from collections.abc import Iterator
from functools import partial

from torch import Tensor

from torchops._fuse.graph import Match, Value, whole
from torchops._fuse.ops import HALF
from torchops._fuse.sites.activation import ending_in
from torchops._ops.activation import GATED


def matches(last: Value, taken: set[Value]) -> Iterator[Match]:
    if last.name != "mul" or last.writes:
        return
    for activated, up in (last.args, last.args[::-1]):
        act = ending_in(activated, taken)
        if not (act and activated.is_inside([last]) and activated is not up):
            continue
        gate, steps, pattern = act.x, [*act.steps, last], f"gate with {act.name}"
        if not gate.is_like(last) or (gate.dtype, gate.shape) != (up.dtype, up.shape):
            continue  # a formula may take it
        halves = [x for x in (gate, up) if x.op is HALF and x.is_inside(steps)]
        places = [x.args[2].constant for x in halves]
        both = whole(gate)
        if places == [(-1, 0, False), (-1, 1, False)] and both is whole(up):
            steps = sorted([*halves, *steps], key=lambda step: step.slot)
            yield Match(pattern, steps, [both, *act.params], partial(_packed, act.name), [both])
        else:
            inputs = [gate, up, *act.params]
            yield Match(pattern, steps, inputs, partial(_apart, act.name), [gate, up])


def _apart(name: str, gate: Tensor, up: Tensor | None, *params: float) -> Tensor:
    return GATED.new(gate, up, name, [*params] or None)


def _packed(name: str, both: Tensor, *params: float) -> Tensor:
    return _apart(name, both, None, *params)
