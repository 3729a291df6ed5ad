"""Keeps a 16-bit result that is made from sigmoids in step with them as they approach 1.

A loss such as BCELoss divides by the distance of the stored result from 1. So wherever the result
has rounded to 1, the backward must multiply by 0. stored.py sees to that for a lone sigmoid. This
file does for a sum or a power, such as `c + (1 - c) * sigmoid(x)`. Here, "sigmoid" stands for any
of stored.py's saturating ops.
"""

import functools
import math
import operator
from collections.abc import Callable, Collection, Mapping

import torch

from torchops._elementwise.graph import Node, ancestors
from torchops._elementwise.stored import CHOICES

_POLYNOMIAL: dict[str, Callable[..., float]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "at_least": max,  # a probability's floor, which does nothing near 1
}
# Ops whose result can be closer to 1 than an argument that is near 1.
_CLOSER = ("add", "sub", "sqrt", "pow", "power_of_number")


def averaged_in(result: Node, saturating: Mapping[Node, str]) -> set[Node]:
    """The sigmoids of which `result` is a weighted mean, perhaps clamped or masked.

    Such a mean is a sum that is 1 whenever they all are, whatever the weights. The test is to
    compute it with an arbitrary number for each weight. A mean of a sigmoid and a tanh is a GRU's
    gate, and does not count.
    """
    value: dict[Node, float] = {}
    terms: dict[Node, set[Node]] = {}
    for node in ancestors([result]):
        if node in saturating:
            value[node], terms[node] = -1.0 if saturating[node] == "expm1" else 1.0, {node}
        elif node.op in _POLYNOMIAL:
            value[node] = _POLYNOMIAL[node.op](*(value[arg] for arg in node.args))
            terms[node] = set().union(*(terms[arg] for arg in node.args))
        else:
            arbitrary = math.sin(node.index + 1)  # different for each node, and never a round one
            value[node], terms[node] = arbitrary if node.constant is None else node.constant, set()
    means = (
        terms[node]
        for node in ancestors([result], stop=lambda node: node.op not in CHOICES)
        if node.op in ("add", "sub") and math.isclose(value[node], 1)
    )
    return set().union(*(found for found in means if len({*map(saturating.get, found)}) == 1))


def with_rounded(gradient: Node, sigmoids: Mapping[Node, torch.dtype]) -> Node:
    """`gradient`, with these sigmoids rounded to their dtypes wherever it adds or multiplies them.

    A mean's weight then gets 0 where the mean is 1. Other uses stay as they are: a rounded sigmoid
    could be 0 in a logarithm or a divisor, or on the other side of a kink.
    """
    return _with_leaves(
        gradient,
        (*_POLYNOMIAL, "select"),
        lambda leaf: leaf.rounded(sigmoids[leaf]) if leaf in sigmoids else leaf,
    )


def short_of_one(result: Node, dtype: torch.dtype, sigmoids: Collection[Node]) -> Node:
    """`result`, rounded towards zero where it would reach ±1 before these sigmoids of it do.

    Each branch of a `where` or a clamp waits for its own sigmoids alone.
    """
    return _with_leaves(result, CHOICES, lambda leaf: _branch_short_of_one(leaf, dtype, sigmoids))


def _with_leaves(root: Node, ops: Collection[str], replace: Callable[[Node], Node]) -> Node:
    """`root`, with each leaf replaced. A leaf is the first node on a path that is none of `ops`."""
    new: dict[Node, Node] = {}
    for node in ancestors([root], stop=lambda node: node.op not in ops):
        if node.op in ops:
            new[node] = node.with_args(new[arg] for arg in node.args)
        else:
            new[node] = replace(node)
    return new[root]


def _branch_short_of_one(branch: Node, dtype: torch.dtype, sigmoids: Collection[Node]) -> Node:
    between = ancestors([branch], stop=lambda node: node in sigmoids or node.is_mask)
    own = [node for node in between if node in sigmoids]
    if not own or not any(node.op in _CLOSER for node in between):
        return branch
    sizes = [abs(node.rounded(dtype)) for node in own]
    # One in the lower half is not on its way to 1, as in 1 - sigmoid(-9).
    on_the_way = functools.reduce(operator.or_, ((size > 0.5) & (size < 1) for size in sizes))
    last = 1 - torch.finfo(dtype).eps / 2  # the largest value below 1
    early = on_the_way & (abs(branch) > last) & (abs(branch) < 1)
    return early.select((branch < 0).select(-last, last), branch)
