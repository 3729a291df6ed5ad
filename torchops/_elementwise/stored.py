"""Lets a backward read a sigmoid or a tanh as its caller sees it: rounded to its stored dtype.

Note [Derivatives from the output] in csrc/functions/function.h has the reason. There are two ways.
A result that is itself a sigmoid or a tanh is saved. One that reaches a result through a clamp, a
mask or a scale is computed again, and rounded.
"""

from collections.abc import Mapping, Sequence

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
_CHOICES = ("select", "at_least", "at_most", "rounded", "neg")
_ARITHMETIC = ("add", "sub", "mul", "div")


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


def shown_by(results: Sequence[Node], saturating: Mapping[Node, str], learned: int) -> set[Node]:
    """The nodes of `saturating` whose limits are those of one of `results`.

    `saturating` has each one's op. `learned` are the slots that get gradients. Arithmetic with one
    of those, or with another function as in an LSTM, makes a gate, which is not shown.
    """
    shown: dict[Node, set[Node]] = {}
    for node in ancestors(results):
        found = set().union(*(shown[arg] for arg in node.args))
        meets_learned = any(
            arg.slots & learned and not (arg.is_mask or shown[arg]) for arg in node.args
        )
        if node in saturating:
            found = {node}
        elif node.op in _CHOICES:
            # expm1 as one branch of a choice is an elu, whose derivative PyTorch does not round.
            found = {each for each in found if not (meets_learned and saturating[each] == "expm1")}
        elif node.op not in _ARITHMETIC or meets_learned or len({*map(saturating.get, found)}) > 1:
            found = set()
        shown[node] = found
    return set().union(*(shown[result] for result in results))
