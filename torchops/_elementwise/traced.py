"""What a trace leaves: the formula's graph, and all that a call needs to know of it."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchops._elementwise.graph import Node
from torchops._elementwise.numbers import Tape
from torchops._elementwise.results import Results
from torchops._elementwise.shapes import Shaping
from torchops._elementwise.stand_ins import Input, Value


@dataclass(frozen=True)
class Trace:
    """What one run of a formula showed, in the words and slots of csrc/ops/formula/formula.h."""

    arguments: list[Input]
    inputs: list[Input]
    dtypes: list[torch.dtype]  # of the outputs
    outputs: list[Value]
    # The input that each of the last outputs is written to, with the inputs that are read later.
    written: dict[int, int]
    # For each set of outputs that can have gradients, those of the inputs.
    gradients: dict[int, dict[int, Node]]
    made_from: list[int]  # for each output, the others that its gradient passes through
    saved: int  # the outputs that a backward reads
    for_reference: int  # inputs that the plain function's backward needs, though no kernel's does
    stored: set[Node]  # what a backward computes again, and must get the forward's bits for
    results: Results
    tape: Tape
    shaping: Shaping | None
    in_float64: bool
    coarse: bool  # whether PyTorch would round every step to 16 bits
    has_custom_backward: bool

    @functools.cached_property
    def written_arguments(self) -> list[int]:
        return [self.inputs[i].argument for i in self.written]

    @functools.cached_property
    def returns_its_output(self) -> bool:
        """The usual case, in which `returned` has nothing to do."""
        results = self.results
        return results.container is None and results.sources == [0] and bool(results.outputs)

    def returned(self, outputs: list[Tensor], arguments: list[Tensor], numbers: Any) -> Any:
        """What the plain function would have returned. `numbers` are from the tape's replay."""
        outputs = outputs[: len(self.results.outputs)]  # the others are only saved
        known = len(outputs) + len(arguments)
        if self.shaping and any(source >= known for source in self.results.sources):
            arguments = self.shaping.make(arguments, self.number_arguments(numbers or []))
        return self.results.assemble(outputs, arguments)

    def number_arguments(self, numbers: list[float]) -> list[float]:
        return numbers[len(self.tape.params) :]
