"""Turns the elementwise steps of a module into one function, for `torchops.elementwise`."""

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from torchops._fuse.program import Method, Ref, Step, branch, finish, map_leaves, unpack

_ARITHMETIC = ("add", "sub", "mul", "pow", "neg", "abs")
_NAMES = (
    *_ARITHMETIC,
    *("div", "square", "sqrt", "rsqrt", "reciprocal", "exp", "expm1", "log", "log1p", "erf"),
    *("sin", "cos", "atan", "sinh", "cosh", "tanh", "sigmoid", "relu", "sign"),
    *("clamp", "clip", "clamp_min", "clamp_max", "maximum", "minimum", "where"),
)
_FUNCTIONAL = (
    *("relu", "relu6", "leaky_relu", "hardtanh", "hardsigmoid", "hardswish", "elu", "gelu"),
    *("silu", "mish", "softplus", "logsigmoid", "sigmoid", "tanh"),
)
_POINTWISE: dict[Callable[..., Any], str] = {
    **{getattr(operator, n): n for n in (*_ARITHMETIC, "truediv", "lt", "le", "gt", "ge")},
    **{getattr(torch, name): name for name in _NAMES},
    **{Method(name): name for name in _NAMES},
    **{getattr(F, name): name for name in _FUNCTIONAL},
}
_KEYWORDS = {"min", "max", "min_val", "max_val", "negative_slope", "alpha", "beta", "threshold"}
_KEYWORDS |= {"approximate", "inplace"}
_COMPARISONS = ("lt", "le", "gt", "ge")
_VIEWS = (operator.getitem, *map(Method, ("view", "reshape", "unsqueeze", "squeeze", "view_as")))
_LOOKS = (getattr, Method("size"), Method("dim"), len, isinstance, operator.eq, operator.ne, branch)
# Steps that change nothing, so that making them twice does no harm.
HARMLESS = {*_LOOKS, operator.getitem, operator.mod, unpack}
HARMLESS |= {getattr(operator, name) for name in (*_ARITHMETIC, *_COMPARISONS)}

_functions: dict[str, Callable[..., Tensor]] = {}  # by source, so that layers share a kernel


def pointwise_name(step: Step) -> str | None:
    """None if the step is not elementwise, or writes to an argument."""
    flags = (step.kwargs.get("inplace"), *step.args)
    if not _KEYWORDS.issuperset(step.kwargs) or any(flag is True for flag in flags):
        return None
    return _POINTWISE.get(step.target)


def operands(steps: list[Step]) -> list[Ref]:
    """What `steps` take from outside themselves."""
    inner = {step.result for step in steps}
    return list(dict.fromkeys(ref for step in steps for ref in step.uses() if ref not in inner))


def find(steps: list[Step], inputs: list[Ref]) -> list[Step] | None:
    """The passes over the inputs, if a forward is elementwise and they have one result.

    Views, and arithmetic on parameters alone, are left out: they cost no pass.
    """
    large, found = set(inputs), []
    for step in steps:
        if step.target in _LOOKS or step.target is finish:
            continue
        if step.target not in _VIEWS and not pointwise_name(step):
            return None
        if step.target in _VIEWS:
            if step.args[0] in large:
                large.add(step.result)
        elif large.intersection(step.uses()):
            large.add(step.result)
            found.append(step)
    inner = {step.result for step in found[:-1]}
    results = {step.result for step in found}
    if any(inner.intersection(step.uses()) for step in steps if step.result not in results):
        return None
    if len({step.path for step in found}) > 1:
        return None
    return found if _is_floating(found) else None


def _is_floating(steps: list[Step]) -> bool:
    """Whether each comparison only selects among floats, so that the result is a float."""
    masks = {step.result for step in steps if pointwise_name(step) in _COMPARISONS}
    for step in steps:
        floats = [ref for ref in step.uses() if ref not in masks]
        selects = pointwise_name(step) == "where"
        if selects and len(step.args) != 3:
            return False
        if masks.intersection(step.uses()) and not (
            floats and (selects or pointwise_name(step) == "mul")
        ):
            return False
    return not steps or steps[-1].result not in masks


def holds_output_alone(steps: list[Step], inputs: list[Ref]) -> bool:
    """Whether the stock ops may hold only the result, where one op would hold its inputs."""
    *body, last = steps
    large = {*inputs, *(step.result for step in body)}
    return pointwise_name(last) in ("relu", "sigmoid", "tanh", "exp", "sqrt", "rsqrt") and all(
        pointwise_name(step) in ("add", "sub", "neg")
        or (
            pointwise_name(step) in ("mul", "div", "truediv")
            and sum(ref in large for ref in step.uses()) < 2
        )
        for step in body
    )


def as_function(steps: list[Step]) -> Callable[..., Tensor]:
    """A plain function from `operands(steps)` to the last step's result."""
    graph = fx.Graph()
    nodes = {ref: graph.placeholder(f"x{i}") for i, ref in enumerate(operands(steps))}
    for step in steps:
        args, kwargs = map_leaves(
            lambda leaf: nodes[leaf] if type(leaf) is Ref else leaf, (step.args, step.kwargs)
        )
        if isinstance(step.target, Method):
            nodes[step.result] = graph.call_method(step.target.name, args, kwargs)
        else:
            nodes[step.result] = graph.call_function(step.target, args, kwargs)
    graph.output(nodes[steps[-1].result])
    module = fx.GraphModule({}, graph)
    forward = type(module).forward

    def formula(*values: Any) -> Any:
        return forward(None, *values)

    return _functions.setdefault(module.code, formula)
