"""An activation of the catalogue that is written out, such as x * sigmoid(1.702 * x); or gelu."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torchops._fuse.graph import Match, Value, feeders, operands
from torchops._fuse.sites.algebra import Sum, X, expand, function
from torchops._ops.activation import ACTIVATION, Keep

# Their backward needs only a mask or their output, and not their input.
TWO_SLOPES = ("relu", "relu6", "leaky_relu", "hardtanh")
_WRITTEN_OUT = {
    "gelu": X * 0.5 * (function("erf", X * math.sqrt(0.5)) + 1),
    "gelu_tanh": X * function("sigmoid", (X + X * X * X * 0.044715) * math.sqrt(8 / math.pi)),
    "quick_gelu": X * function("sigmoid", X * 1.702),
    "silu": X * function("sigmoid", X),
    "mish": X * function("tanh", function("softplus", X)),
    "relu2": function("relu", X) * function("relu", X),
}
SMOOTH = (*_WRITTEN_OUT, "hardswish")
_PARAMETERS = {"leaky_relu": ("negative_slope",), "hardtanh": ("min_val", "max_val")}


@dataclass
class Activation:
    name: str  # in the catalogue
    x: Value
    steps: list[Value]
    params: list[Value]

    @property
    def keep(self) -> Keep:
        """The output where the stock op saves it too. Otherwise the model may yet write to it."""
        last = self.steps[-1]
        return "output" if self.name in TWO_SLOPES and last in last.saved else "mask"


def ending_in(last: Value, taken: set[Value]) -> Activation | None:
    """The activation whose result is `last`, in one step or in several."""
    if last.op is None or last in taken:
        return None
    steps = feeders(last, lambda x: True, taken)
    for count in range(len(steps), 1, -1):
        run = steps[:count][::-1]
        if len(inputs := operands(run)) == 1 and not any(step.writes for step in run):
            found: Sum | None = expand(run, inputs[0])
            for name in (name for name, form in _WRITTEN_OUT.items() if form == found):
                return Activation(name, inputs[0], run, [])
    given: dict[str, Any] = last.op.named(last.args, last.names)
    name = last.name + "_tanh" * (
        "approximate" in given and given["approximate"].constant == "tanh"
    )
    params = [given.get(each) for each in _PARAMETERS.get(name, ())]
    params = params if any(params) else []
    if name not in (*TWO_SLOPES, *SMOOTH, "sigmoid", "hardsigmoid", "tanh") or any(
        not x or x.dtype for x in params
    ):
        return None
    return Activation(name, last.args[0], [last], params)  # type: ignore[arg-type]


def matches(last: Value, taken: set[Value]) -> Iterator[Match]:
    act = ending_in(last, taken)
    if not (act and act.x.is_like(last)):
        return
    name, is_lone = act.name, len(act.steps) == 1
    # PyTorch's gelu is the one lone activation that is bound by its arithmetic.
    if not is_lone or name.startswith("gelu"):
        yield Match(
            name,
            act.steps,
            [act.x],
            lambda x: ACTIVATION.new(x, name),
            [act.x],
            any_size=not is_lone,
        )
