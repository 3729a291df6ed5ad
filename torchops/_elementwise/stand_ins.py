"""The stand-ins of a trace: the value of each, which are inputs, and what is written to those.

The errors of a trace are raised here too, since they name the stand-ins as the user knows them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from torchops._elementwise.graph import Node
from torchops._elementwise.refusal import Place, current_place, located
from torchops._rounding import SHORT_FLOATS
from torchops._torch_private import DisableTorchDispatch, DisableTorchFunction


@dataclass(frozen=True)
class Input:
    """A tensor argument, or a view of one."""

    dtype: torch.dtype
    rank: int  # 0, or 1 for any other: that is all that type promotion asks
    requires_grad: bool
    shape: Sequence[int] = (1,)  # in the call that is traced
    name: str = "x"
    argument: int = 0  # the one that it is, or is a view of


class Write(NamedTuple):
    """A formula's first write to an input."""

    call: str | None
    place: Place | None
    read_later: set[int]  # the other inputs that are read after it


class Value(NamedTuple):
    node: Node
    shaped_by: int  # the inputs whose shapes broadcast to its own, one bit each


class StandIns:
    def __init__(self, name: str, device: torch.device, definition: Place | None) -> None:
        self.name, self.device, self.definition = name, device, definition
        self.call: str | None = None  # the torch function that the user's code is in, if any
        self.subject: Tensor | None = None  # that call's first tensor
        self.in_backward = False
        self.inputs: list[Input] = []
        self.stand_ins: list[Tensor] = []  # one for each input
        self.written: dict[int, Write] = {}  # by input
        self.refused: Exception | None = None
        self._values: dict[int, Value] = {}  # by storage, so that aliases share theirs
        self._inputs: dict[int, int] = {}  # by storage
        self._viewed: set[int] = set()  # the storages of computed values and of their views
        self._alive: list[Tensor] = []

    def refuse(
        self, reason: str, place: Place | None = None, kind: type[Exception] = RuntimeError
    ) -> NoReturn:
        # Kept, in case the formula catches it.
        place = place or current_place() or self.definition
        self.refused = kind(located(f"{self.name}: {reason}", place))
        raise self.refused

    def name_of(self, tensor: Tensor) -> str:
        """For an error."""
        if (index := self.input_behind(tensor)) is not None and index not in self.written:
            return f"`{self.inputs[index].name}`"
        shaped_by = self.value(tensor).shaped_by
        found = {x.argument for i, x in enumerate(self.inputs) if shaped_by >> i & 1}
        names = " and ".join(f"`{self.inputs[i].name}`" for i in sorted(found))
        return f"a value made from {names}" if names else "a value that the formula made"

    def what(self) -> str:
        """The user's present call, for an error."""
        subject = "" if self.subject is None else f" of {self.name_of(self.subject)}"
        return f"`{self.call}`{subject}"

    def remedy(self) -> str:
        """For a call that a formula cannot contain."""
        if self.in_backward:
            return "Apply this autograd.Function outside the formula"
        if self.subject is None or self.input_behind(self.subject) is not None:
            return "Compute it before the call, and pass it as an argument"
        return f"Return that value from the formula, and apply `{self.call}` after the call"

    def tensor(self, dtype: torch.dtype, rank: int, value: Value) -> Tensor:
        with DisableTorchDispatch():
            tensor = torch.empty((1,) * rank, dtype=dtype, device=self.device)
        self._assign(tensor, value)
        return tensor

    def _assign(self, tensor: Tensor, value: Value) -> None:
        self._values[_storage(tensor)] = value
        self._alive.append(tensor)

    def value(self, tensor: Tensor) -> Value:
        if _storage(tensor) not in self._values:
            self.refuse("it uses a captured tensor. Pass that as an argument")
        return self._values[_storage(tensor)]

    def input_behind(self, tensor: Tensor) -> int | None:
        """The input whose memory it has, if any."""
        return self._inputs.get(_storage(tensor))

    def is_alias(self, tensor: Tensor, other: object) -> bool:
        return isinstance(other, Tensor) and _storage(tensor) == _storage(other)

    def forbid_writes(self, *tensors: Tensor) -> None:
        """For a computed value and its views, whose stand-ins do not share memory as they would."""
        self._viewed.update(map(_storage, tensors))

    def note_reads(self, tensors: list[Tensor]) -> None:
        """What has been written to a 16-bit input is read as the input holds it: rounded.

        Compensated sums count on that. An op in place on the input itself is no such read.
        """
        read = {index for index in map(self.input_behind, tensors) if index is not None}
        for index in read & self.written.keys():
            if (dtype := self.inputs[index].dtype) in SHORT_FLOATS:
                node, shaped_by = self.value(self.stand_ins[index])
                self._assign(self.stand_ins[index], Value(node.rounded(dtype), shaped_by))
        for index, write in self.written.items():
            write.read_later.update(read - {index})

    def _note_write(self, name: str, tensors: list[Tensor]) -> None:
        """Of an op in place, whose destination is the first of its tensors."""
        index = self.input_behind(tensors[0])
        what = "a 0-d value" if index is None else f"`{self.inputs[index].name}`"
        if not tensors[0].dim() and any(x.dim() for x in tensors):
            other = self.name_of(next(x for x in tensors if x.dim()))
            self.refuse(
                f"`{self.call or name}` writes in place to {what}, which has no axes, but {other} "
                "has some. Use the form that returns a new tensor"
            )
        if _storage(tensors[0]) in self._viewed and self.call:
            self.refuse(
                f"{self.what()} writes in place to a value that is viewed, or to its view. Use the "
                "form that returns a new tensor"
            )
        if index is None:
            return
        if self.in_backward:
            self.refuse(f"`{self.call}` writes in place to {what} in a backward. Write to a clone")
        self.written.setdefault(index, Write(self.call, current_place(), set()))
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            self.refuse_write(index)

    def refuse_write(self, index: int) -> NoReturn:
        call, place, _ = self.written[index]
        self.refuse(
            f"`{call}` writes in place to "
            f"`{self.inputs[index].name}`, but a gradient is needed. Call the formula under "
            "torch.no_grad(), or return the new value and write nothing",
            place,
        )

    def _register(self, x: Input, stand_in: Tensor) -> None:
        self._inputs[_storage(stand_in)] = len(self.inputs)
        self.inputs.append(x)
        self.stand_ins.append(stand_in)


def _storage(tensor: Tensor) -> int:
    """Identifies a tensor's memory. A storage keeps one Python object for as long as it lives."""
    with DisableTorchFunction():
        return id(tensor.untyped_storage())
