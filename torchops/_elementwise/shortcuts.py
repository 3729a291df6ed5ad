"""Cheaper arithmetic for formulas in 16 bits, whose results hide a few float32 roundings."""

import collections

from torchops._elementwise.graph import Node, ancestors

# One rounding in an argument of these can change the result by a whole step: round(x / scale).
_STEPS = {
    "greater",
    "at_or_above",
    "equal",
    "floor",
    "ceil",
    "trunc",
    "nearest",
    "fmod",
    "copysign",
    "rounded",
}


def shorten(roots: list[Node], streamed: int, kept: set[Node], *, on_gpu: bool) -> list[Node]:
    """`streamed` are the slots that change from one element to the next. `kept` keep their bits."""
    return _fuse_products(_replace_divisions(roots, streamed, kept, on_gpu=on_gpu), streamed, kept)


def _exact(nodes: list[Node], kept: set[Node]) -> set[Node]:
    """Those that must be computed as written."""
    return set(ancestors(node for node in nodes if node.op in _STEPS or node.dtype or node in kept))


def _replace_divisions(
    roots: list[Node], streamed: int, kept: set[Node], *, on_gpu: bool
) -> list[Node]:
    """Multiplies by a reciprocal where that is cheap, shared, or can leave the loop."""
    nodes = ancestors(roots)
    exact = _exact(nodes, kept)
    shared = collections.Counter(node.args[1] for node in nodes if node.op == "div")
    new: dict[Node, Node] = {}
    for node in nodes:
        args = [new[arg] for arg in node.args]
        new[node] = node.with_args(args)
        if node.op != "div" or node in exact or not node.slots & streamed:
            continue
        a, b = args
        if b.constant is not None:
            if 1e-30 < abs(b.constant) < 1e30:
                new[node] = a * (1 / b.constant)
        elif on_gpu or shared[node.args[1]] > 1 or not b.slots & streamed:
            # Scaled, so that neither the divisor nor its reciprocal is subnormal.
            scale = (abs(b) > 4).select(0.25, 2**24)
            new[node] = a * (b * scale).apply("reciprocal") * scale
    return [new[root] for root in roots]


def _fuse_products(roots: list[Node], streamed: int, kept: set[Node]) -> list[Node]:
    nodes = ancestors(roots)
    exact = _exact(nodes, kept)
    uses = collections.Counter([*roots, *(arg for node in nodes for arg in node.args)])
    new: dict[Node, Node] = {}
    for node in nodes:
        new[node] = node.with_args([new[arg] for arg in node.args])
        products = [arg for arg in node.args if arg.op == "mul"]
        # With two, equal products would no longer cancel.
        if node.op not in ("add", "sub") or node in exact or len(products) != 1:
            continue
        (product,) = products
        if uses[product] > 1 or not product.slots & streamed:
            continue
        a, b = (new[arg] for arg in product.args)
        first, second = (new[arg] for arg in node.args)
        if product is node.args[0]:
            new[node] = a.apply("fma", b, second if node.op == "add" else -second)
        else:
            new[node] = a.apply("fma" if node.op == "add" else "fnma", b, first)
    return [new[root] for root in roots]
