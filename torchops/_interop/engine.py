"""Runs autograd's engine for a backward on the reference path."""

from collections.abc import Sequence

from torch import Tensor
from torch.autograd.graph import GradientEdge

from torchops._native import define
from torchops._torch_private import run_backward


@define(
    "_gradients(Tensor[] roots, Tensor[] leaves, Tensor[] incoming, bool create_graph) -> Tensor?[]"
)
def gradients(
    roots: Sequence[Tensor | GradientEdge],
    leaves: Sequence[Tensor],
    incoming: Sequence[Tensor],
    create_graph: bool,
) -> list[Tensor | None]:
    """As torch.autograd.grad, with None for a leaf that is not used."""
    if not leaves:  # as in y.backward(inputs=[y]), which runs the node of y
        return []
    return run_backward(
        roots, incoming, leaves, retain_graph=create_graph, create_graph=create_graph
    )
