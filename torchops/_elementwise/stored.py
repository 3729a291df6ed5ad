"""Lets a backward read a sigmoid or a tanh as its caller sees it: rounded to its stored dtype.

Note [Derivatives from the output] in csrc/functions/function.h has the reason. There are two ways.
A result that is itself a sigmoid or a tanh is saved. One that reaches a result through a clamp, a
mask, a power or a weighted mean is computed again, and rounded.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from torchops._elementwise.graph import Node, ancestors

# Ops whose backward takes the distance of their result from a limit that rounding can reach. Those
# that only multiply by their result, such as exp and sqrt, lose nothing by computing it again.
SATURATING = ("sigmoid", "tanh", "expm1")
SATURATING_BACKWARDS = ("SigmoidBackward0", "TanhBackward0", "Expm1Backward0")

_FROM_SAVED = {
    "SigmoidBackward0": torch.ops.aten.sigmoid_backward,
    "TanhBackward0": torch.ops.aten.tanh_backward,
}
_CHOICES = ("select", "at_least", "at_most", "rounded", "neg", "abs")
_FIRST_ALONE = ("div", "pow", "power_of_number")
_ARITHMETIC = ("add", "sub", "mul", "sqrt", *_FIRST_ALONE)
# Ops whose result can be closer to 1 than their argument, for any argument near 1.
_CLOSER = ("add", "sub", "sqrt", "pow", "power_of_number")
_ON_FLOATS: dict[str, Callable[..., float]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "div": lambda a, b: a / b if b else math.nan,
    "pow": lambda base, _: 1.0 if base == 1 else math.nan,
}


def can_be_saved(output: Tensor) -> bool:
    return output.grad_fn is not None and output.grad_fn.name() in _FROM_SAVED


def past_saved(
    output: Tensor, grad: Tensor, saved: Tensor | None
) -> tuple[Tensor | GradientEdge, Tensor]:
    """Where a backward from `output` starts, and with what: past its last op, if that was saved."""
    if saved is None or output.grad_fn is None:
        return output, grad
    node, index = output.grad_fn.next_functions[0]
    assert node is not None
    return GradientEdge(node, index), _FROM_SAVED[output.grad_fn.name()](grad, saved)


def stored_in(result: Node, saturating: Mapping[Node, str], differentiable: int) -> set[Node]:
    """The sigmoids and the like that `result` stores, perhaps clamped, masked, scaled or averaged.

    `saturating` has all such nodes, each with its op. `differentiable` are the slots that get
    gradients. Arithmetic with one of those, or with another function as in an LSTM, makes a gate.
    A weighted mean is no gate, whatever its weights.
    """
    means = _weighted_means(result, saturating)
    carried: dict[Node, set[Node]] = {}  # the nodes of `saturating` that each node still stores
    for node in ancestors([result]):
        # A divisor or an exponent has no limit in common with the result.
        args = node.args[:1] if node.op in _FIRST_ALONE else node.args
        found = means.get(node) or set().union(*(carried[arg] for arg in args))
        is_gate = node not in means and any(
            arg.slots & differentiable and not (arg.is_mask or carried[arg]) for arg in node.args
        )
        if node in saturating:
            found = {node}
        elif node.op in _CHOICES:
            # expm1 as one branch of a choice is an elu, whose derivative PyTorch does not round.
            found = {each for each in found if not (is_gate and saturating[each] == "expm1")}
        elif node.op not in _ARITHMETIC or is_gate or len({*map(saturating.get, found)}) > 1:
            found = set()
        carried[node] = found
    return carried[result]


def _weighted_means(result: Node, saturating: Mapping[Node, str]) -> dict[Node, set[Node]]:
    """The nodes that are 1 whenever their sigmoids are, as is `c + (1 - c) * sigmoid(x)`.

    Each comes with those sigmoids. The test is to compute it with arbitrary numbers for the rest.
    """
    value: dict[Node, float] = {}
    terms: dict[Node, set[Node]] = {}
    for node in ancestors([result]):
        if node in saturating:
            value[node], terms[node] = -1.0 if saturating[node] == "expm1" else 1.0, {node}
        elif node.op in _ON_FLOATS:
            value[node] = _ON_FLOATS[node.op](*(value[arg] for arg in node.args))
            terms[node] = set().union(*(terms[arg] for arg in node.args))
        else:
            arbitrary = math.sin(node.index + 1)
            value[node], terms[node] = arbitrary if node.constant is None else node.constant, set()
    return {node: found for node, found in terms.items() if found and math.isclose(value[node], 1)}


def short_of_one(result: Node, dtype: torch.dtype, saturating: Mapping[Node, str]) -> Node:
    """`result`, rounded towards zero where it would reach ±1 before its sigmoids do.

    `0.1 + 0.9 * sigmoid(x)` would. The loss would then divide by almost 0, and the backward would
    not multiply by 0.
    """
    # As if every input had a gradient, so that the result does not depend on which do.
    stored = stored_in(result, saturating, differentiable=result.slots)
    between = ancestors([result], stop=saturating.__contains__)
    if not stored or not any(node.op in _CLOSER for node in between):
        return result
    if result.op == "rounded" and result.detail == dtype:
        result = result.args[0]
    last = 1 - torch.finfo(dtype).eps / 2
    sizes = [abs(node.rounded(dtype)) for node in between if node in stored]
    on_the_way = functools.reduce(operator.or_, ((size > 0.5) & (size < 1) for size in sizes))
    early = on_the_way & (abs(result) > last) & (abs(result) < 1)
    return early.select((result < 0).select(-last, last), result)


def with_others_rounded(gradient: Node, slot: int, stored: Mapping[Node, torch.dtype]) -> Node:
    """The gradient of an input, which reads the sigmoids of other inputs as they are stored.

    That of `c` in `c + (1 - c) * sigmoid(x)` is then 0 where the result is 1. Masks are left as
    they are, so that a kink keeps the side that the forward took.
    """
    others = {node: node.rounded(stored[node]) for node in stored if not node.slots >> slot & 1}
    new = dict(others)
    for node in ancestors([gradient], stop=lambda node: node.is_mask or node in others):
        if node not in others:
            args = node.args if node.is_mask else (new[arg] for arg in node.args)
            new[node] = node.graph.node(node.op, *args, detail=node.detail)
    return new[gradient]
