"""Lets a backward read a sigmoid or a tanh as its caller sees it: rounded to its stored dtype.

Note [Derivatives from the output] in csrc/functions/function.h has the reason. There are two ways.
A result that is itself a sigmoid or a tanh is saved. One that reaches a result through a clamp, a
mask or a scale is computed again, and rounded.
"""

from collections.abc import Mapping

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
CHOICES = ("select", "at_least", "at_most", "rounded", "neg", "abs")
_FIRST_ALONE = ("div", "pow", "power_of_number")
_ARITHMETIC = ("add", "sub", "mul", "sqrt", *_FIRST_ALONE)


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
    """The sigmoids and the like that `result` stores, perhaps clamped, masked, scaled or squared.

    `saturating` has all such nodes, each with its op. `differentiable` are the slots that get
    gradients. Arithmetic with one of those, or with another function as in an LSTM, makes a gate.
    """
    carried: dict[Node, set[Node]] = {}  # the nodes of `saturating` that each node still stores
    for node in ancestors([result]):
        # A divisor or an exponent has no limit in common with the result.
        args = node.args[:1] if node.op in _FIRST_ALONE else node.args
        found = set().union(*(carried[arg] for arg in args))
        is_gate = any(
            arg.slots & differentiable and not (arg.is_mask or carried[arg]) for arg in node.args
        )
        if node in saturating:
            found = {node}
        elif node.op in CHOICES:
            # expm1 as one branch of a choice is an elu, whose derivative PyTorch does not round.
            found = {each for each in found if not (is_gate and saturating[each] == "expm1")}
        elif node.op not in _ARITHMETIC or is_gate or len({*map(saturating.get, found)}) > 1:
            found = set()
        carried[node] = found
    return carried[result]
