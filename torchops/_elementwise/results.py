"""What a formula returns: which tensors a kernel must write, and how they depend on one another."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor


def as_list(returned: Any) -> list[Any]:
    if returned is None:
        return []
    return list(returned) if isinstance(returned, (tuple, list)) else [returned]


@dataclass(frozen=True)
class Results:
    """The *outputs* are the results that are new tensors. The others repeat one, or an input."""

    outputs: list[int]  # the place of each among the results
    sources: list[int]  # the place of each result among the outputs, followed by the inputs
    container: Callable[[list[Tensor]], Any] | None  # None for a lone tensor, or for no result
    contiguous: bool  # whether the formula asked for that layout

    @classmethod
    def of(
        cls, returned: Any, inputs: list[Tensor], *, contiguous: bool, writes: bool
    ) -> "Results":
        """`inputs` are the arguments and their views, and `writes` says if any is written."""
        results = as_list(returned)
        ids = [*map(id, (*inputs, *results))]
        outputs = [j for j, y in enumerate(results) if ids.index(id(y)) == len(inputs) + j]
        if not outputs and not writes:
            outputs = [0]  # a kernel needs one, even if nobody is given it
        new = [results[j] for j in outputs]
        places = {id(tensor): i for i, tensor in enumerate([*new, *inputs])}
        sources = [places[id(y)] for y in results]
        kind = type(returned)
        container = None if isinstance(returned, Tensor | None) else getattr(kind, "_make", kind)
        return cls(outputs, sources, container, contiguous)

    @property
    def is_none(self) -> bool:
        return self.container is None and not self.sources

    def assemble(self, outputs: list[Tensor], inputs: list[Tensor]) -> Any:
        """What the plain function would have returned."""
        if self.is_none:
            return None
        tensors = outputs + inputs
        results = [tensors[i] for i in self.sources]
        if self.contiguous:  # which the outputs are already
            results = [y.contiguous() for y in results]
        return results[0] if self.container is None else self.container(results)


def made_from(output: Tensor, outputs: list[Tensor]) -> int:
    """The outputs through which the gradient of `output` passes, one bit each."""
    edges: set[tuple[Any, int]] = set()
    pending = [output.grad_fn] if len(outputs) > 1 else []
    while pending:
        if node := pending.pop():
            new = set(node.next_functions) - edges
            edges |= new
            pending += [child for child, _ in new]
    return sum(
        1 << j for j, y in enumerate(outputs) if y.grad_fn and (y.grad_fn, y.output_nr) in edges
    )
