"""Tells which built-in function a step, or a run of steps, computes."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchops._fuse import formulas
from torchops._fuse.kernels import Builtin
from torchops._fuse.program import Activation, Method, Ref, Step
from torchops._ops.activation import activation
from torchops._torch_private import disable_dispatch_modes

# A function's name in the catalogue, and its further arguments with their defaults.
_STOCK: dict[Callable[..., Any], tuple[str, dict[str, Any]]] = {
    **{f: ("relu", {}) for f in (torch.relu, torch.relu_, Method("relu"), Method("relu_"))},
    **{f: ("sigmoid", {}) for f in (torch.sigmoid, F.sigmoid, Method("sigmoid"))},
    **{f: ("tanh", {}) for f in (torch.tanh, F.tanh, Method("tanh"))},
    **{f: (f.__name__, {"inplace": False}) for f in (F.relu, F.relu6, F.silu, F.mish, F.hardswish)},
    F.gelu: ("gelu", {"approximate": "none"}),
    F.leaky_relu: ("leaky_relu", {"negative_slope": 0.01, "inplace": False}),
    F.hardtanh: ("hardtanh", {"min_val": -1.0, "max_val": 1.0, "inplace": False}),
}
_IN_PLACE = (torch.relu_, Method("relu_"))

COMPOSITES = ("gelu", "gelu_tanh", "quick_gelu", "silu", "mish", "relu2")
# Formulas made of these are analytic on each side of 0, so two that agree on a grid are the same
# function. One with a clamp or a `where` could differ between the grid's points.
_ANALYTIC = {"add", "sub", "mul", "div", "truediv", "neg", "pow", "square", "exp", "log1p", "erf"}
_ANALYTIC |= {"tanh", "sigmoid", "softplus"}


def single(
    target: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Activation | None:
    if target not in _STOCK or not args or type(args[0]) is not Ref:
        return None
    name, defaults = _STOCK[target]
    given = {**defaults, **dict(zip(defaults, args[1:], strict=False)), **kwargs}
    if len(args) > 1 + len(defaults) or len(given) > len(defaults):
        return None
    inplace = given.pop("inplace", target in _IN_PLACE)
    if given.get("approximate") in ("none", "tanh"):
        name += "_tanh" * (given.pop("approximate") == "tanh")
    if type(inplace) is not bool or any(type(v) not in (int, float) for v in given.values()):
        return None
    if name == "hardtanh" and not given["min_val"] < given["max_val"]:
        return None
    return Activation(name, tuple(map(float, given.values())), inplace)


def collapse(steps: list[Step], x: Ref, result: Ref, module: Ref | None = None) -> Step | None:
    """One step for all of `steps`, if they take `x` to `result` by a built-in function."""
    if not steps or steps[-1].result != result:
        return None
    last = steps[-1]
    if len(steps) == 1:
        if not last.act or last.args[0] != x:
            return None
        return replace(last, act=last.act._replace(module=module or last.act.module))
    if formulas.operands(steps) != [x] or not all(_is_analytic(step, x) for step in steps):
        return None
    formula = formulas.as_function(steps)
    name = _identify(formula)
    if name is None:
        return None
    act = Activation(name, composite=True, module=module)
    return replace(last, target=Builtin(name, formula), args=(x,), kwargs={}, act=act)


def _is_analytic(step: Step, x: Ref) -> bool:
    if step.act and step.act.name == "relu":
        return not step.act.inplace and step.args[0] == x
    return formulas.pointwise_name(step) in _ANALYTIC


@functools.cache
def _identify(formula: Callable[[Tensor], Tensor]) -> str | None:
    with disable_dispatch_modes(), torch.no_grad():
        right = torch.logspace(-6, 6, 481, dtype=torch.float64, device="cpu")
        grid = torch.cat([-right, right.new_zeros(1), right])
        values = formula(grid)
        # Loose enough for sqrt(2 / pi) to 10 digits, and tighter than float32's rounding.
        bound = 1e-9 * torch.maximum(grid.abs(), values.abs().nan_to_num(0, 0, 0))
        fits = (n for n in COMPOSITES if ((activation(grid, n) - values).abs() <= bound).all())
        return next(fits, None)
