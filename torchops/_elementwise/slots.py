"""Changes a finished trace's slots: it drops unused inputs, and saves integers in fewer bytes."""

from collections.abc import Callable
from dataclasses import replace

import torch

from torchops._elementwise import integers
from torchops._elementwise.graph import Node, ancestors, renumbered
from torchops._elementwise.stand_ins import Value
from torchops._elementwise.traced import Trace
from torchops._native import constants
from torchops._rounding import SHORT_FLOATS

MAX_RESULTS: int = constants.max_results()


def used_inputs(trace: Trace) -> list[int]:
    """Those that a kernel needs. An argument that is only viewed is not among them."""
    used = trace.for_reference
    for node, shaped_by in trace.outputs:
        used |= node.slots | shaped_by
    for gradients in trace.gradients.values():
        for i, node in gradients.items():
            used |= node.slots | 1 << i
    return [i for i in range(len(trace.inputs)) if used >> i & 1] or [0]


def with_inputs(trace: Trace, kept: list[int]) -> Trace:
    """The trace without its other inputs. The slots of their gradients go too."""
    count, outputs = len(trace.inputs), len(trace.outputs)
    if len(kept) == count:
        return trace
    later = count + outputs  # the first slot of a gradient
    old = [*kept, *range(count, later), *(later + i for i in kept)]
    old += range(later + count, later + count + outputs)
    slots = {slot: i for i, slot in enumerate(old)}

    def members(of_inputs: int) -> int:
        return sum((of_inputs >> slot & 1) << i for i, slot in enumerate(kept))

    new = renumbered([*(node for node, _ in trace.outputs), *_gradient_nodes(trace)], slots, {})
    return replace(
        trace,
        inputs=[trace.inputs[i] for i in kept],
        outputs=[Value(new[node], members(shaped_by)) for node, shaped_by in trace.outputs],
        written={slots[i]: members(read) for i, read in trace.written.items()},
        gradients={
            key: {slots[i]: new[node] for i, node in gradients.items()}
            for key, gradients in trace.gradients.items()
        },
        for_reference=members(trace.for_reference),
        stored={new[node] for node in trace.stored if node in new},
    )


def _gradient_nodes(trace: Trace) -> list[Node]:
    return [node for gradients in trace.gradients.values() for node in gradients.values()]


def _narrow_dtype(node: Node) -> torch.dtype | None:
    """The dtype of one or two bytes that holds a node exactly, if there is one."""
    if node.is_mask:
        return torch.bool
    return node.detail if node.op == "rounded" and node.detail in SHORT_FLOATS else None


def _narrow_uses(trace: Trace, index: int) -> dict[Node, torch.dtype]:
    """The narrow values through which alone a backward uses an input, if writing and reading them
    takes fewer bytes than reading the input again."""

    def is_end(node: Node) -> bool:
        return node.slots == 1 << index and (node.op == "slot" or bool(_narrow_dtype(node)))

    ends = [node for node in ancestors(_gradient_nodes(trace), is_end) if is_end(node)]
    narrow = {node: dtype for node in ends if (dtype := _narrow_dtype(node))}
    size = sum(dtype.itemsize for dtype in narrow.values())
    return (
        narrow if len(narrow) == len(ends) and 2 * size < trace.inputs[index].dtype.itemsize else {}
    )


def with_narrow_saves(trace: Trace, is_full_size: Callable[[int], bool]) -> Trace:
    """Lets the forward save what its backward needs of wide integers, such as `labels == 1`.

    Each such value becomes a last output, which the caller is not given. `is_full_size` tells
    whether an input has the shape of the first output.
    """
    if len({output.shaped_by for output in trace.outputs}) > 1 or trace.written:
        return trace
    narrow: dict[Node, torch.dtype] = {}
    for i, x in enumerate(trace.inputs):
        found = _narrow_uses(trace, i) if x.dtype in integers.INTEGERS else {}
        if found and len(trace.outputs) + len(narrow) + len(found) <= MAX_RESULTS:
            narrow |= found if is_full_size(i) else {}
    if not narrow:
        return trace

    inputs, outputs, added = len(trace.inputs), len(trace.outputs), len(narrow)
    saved = 2 * inputs + outputs  # the first slot of a saved output, until now
    graph, first = trace.outputs[0].node.graph, saved + outputs + added
    new = renumbered(
        _gradient_nodes(trace),
        {slot: slot + added * (slot >= saved) for slot in range(saved + outputs)},
        {node: graph.slot(first + i, dtype) for i, (node, dtype) in enumerate(narrow.items())},
    )
    stored = [
        integers.converted(graph, node, torch.uint8) if node.is_mask else node for node in narrow
    ]
    return replace(
        trace,
        dtypes=[*trace.dtypes, *narrow.values()],
        outputs=[*trace.outputs, *(Value(node, trace.outputs[0].shaped_by) for node in stored)],
        gradients={
            key: {i: new[node] for i, node in gradients.items()}
            for key, gradients in trace.gradients.items()
        },
        made_from=[*trace.made_from, *[0] * added],
        saved=trace.saved | (1 << added) - 1 << outputs,
        for_reference=trace.for_reference | sum({node.slots for node in narrow}),
        stored=trace.stored | {new[node] for node in trace.stored if node in new},
    )
