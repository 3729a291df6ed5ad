"""A sum of two tensors, and then relu or one of its kin.

With any other activation the op would save both terms, where the stock ops save their sum.
"""

from collections.abc import Iterator

from torch import Tensor

from torchops._fuse.graph import Match, Value
from torchops._fuse.sites.activation import TWO_SLOPES, ending_in
from torchops._ops.activation import BIAS_ACT


def matches(last: Value, taken: set[Value]) -> Iterator[Match]:
    act = ending_in(last, taken)
    if not (act and act.name in TWO_SLOPES and act.x.name == "add" and act.x.is_inside([last])):
        return
    add, name, keep = act.x, act.name, act.keep
    x, y, *options = add.args
    writes = add.writes and last.writes
    bias_act = BIAS_ACT.in_place if writes else BIAS_ACT.new

    def kernel(x: Tensor, y: Tensor, *params: float) -> Tensor:
        return bias_act(x, None, name, [*params] or None, None, y, keep)

    is_alike = (x.dtype, x.shape, x.device) == (y.dtype, y.shape, y.device) and x.is_like(last)
    if is_alike and not options and add not in taken:
        yield Match(f"residual + {name}", [add, last], [x, y, *act.params], kernel, writes=writes)
