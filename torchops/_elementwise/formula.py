"""The Python half of a Formula in csrc/ops/formula/: it answers for programs and kernels."""

import functools
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from torchops._elementwise import emit, graph, reference_backward
from torchops._elementwise.arguments import Caller
from torchops._elementwise.emit import ProgramSource, Request
from torchops._elementwise.graph import FLOATS
from torchops._elementwise.results import as_list
from torchops._elementwise.trace import autocast_like_now
from torchops._elementwise.traced import Trace
from torchops._kernels import gpu, host
from torchops._kernels.cache import CompileError
from torchops._native import define, ops
from torchops._threads import in_new_thread
from torchops._torch_private import DisableTorchDispatch, DisableTorchFunction

_warned: set[str] = set()  # kinds of device


def _union(members: Iterable[int]) -> int:
    return sum({1 << member for member in members})


class Formula:
    def __init__(
        self, name: str, trace: Trace, call: Caller, numbers: list[float], device: torch.device
    ) -> None:
        self.name, self.trace, self._call, self._device = name, trace, call, device
        self._number_types = [type(number) for number in numbers]
        self._autocast = autocast_like_now(device)
        self._reaches = [_union(trace.gradients.get(1 << j, ())) for j in range(len(trace.outputs))]

    def handle(self) -> Tensor:
        """What the C++ op takes. See Note [Handles]."""
        trace = self.trace
        incoming = (1 << len(trace.outputs)) - 1 << len(trace.inputs)
        gradients = [item for found in trace.gradients.values() for item in found.items()]
        saved_inputs = _union(
            i for _, node in gradients for i in range(len(trace.inputs)) if node.slots >> i & 1
        )
        nonlinear = _union(
            i
            for i, node in gradients
            if trace.has_custom_backward and not graph.is_linear(node, incoming)
        )
        # A mode must not see the stand-ins, or keep the handle to hand out again.
        with DisableTorchDispatch(), DisableTorchFunction(), torch.inference_mode(False):
            handle: Tensor = ops._formula(
                self.name,
                len(trace.arguments),
                [torch.empty(0, dtype=x.dtype, device=self._device) for x in trace.inputs],
                [f"`{x.name}`" for x in trace.inputs],
                [x.argument for x in trace.inputs],
                [torch.empty(0, dtype=dtype, device=self._device) for dtype in trace.dtypes],
                [output.shaped_by for output in trace.outputs],
                self._reaches,
                trace.made_from,
                [*trace.written],
                [*trace.written.values()],
                saved_inputs | trace.for_reference,
                trace.saved,
                nonlinear,
                trace.in_float64,
                trace.results.contiguous,
                len(trace.tape.params),
            )
        handle.formula = self  # type: ignore[attr-defined]
        return handle

    def effects(self, outputs: int, wanted: int) -> list[int]:
        written = emit.results(self.trace, self._request(outputs, wanted))
        return [emit.reads(written), _union(written)]

    def kernel(
        self,
        outputs: int,
        wanted: int,
        broadcast: int,
        pairs: int,
        kind: int,
        dtype: int,
        shape: str = "",
    ) -> int:
        """The address of a program's kernel, or 0 after a warning.

        `shape` is what the loop of owned rows adds to a GPU kernel's template arguments.
        """
        if broadcast >> len(self.trace.inputs) or kind not in range(len(gpu.KINDS)):
            raise ValueError(
                f"{self.name}: there is no kernel for broadcast={broadcast} and kind={kind}"
            )
        if pairs & (pairs >> 1 | broadcast | broadcast >> 1):
            raise ValueError(f"{self.name}: pairs={pairs} overlap, or take a broadcast operand")
        program = self._program(outputs, wanted, broadcast, pairs)
        assert program.dtype == FLOATS[dtype]
        # The backward will most likely be needed, and can be compiled meanwhile. If that fails, it
        # will find so for itself.
        backward = None if wanted or shape else self._likely_backward(outputs, broadcast, pairs)
        try:
            with in_new_thread(lambda: backward and self._load(backward, kind)):
                return self._load(program, kind, shape)
        except CompileError as error:
            if self._device.type not in _warned:
                _warned.add(self._device.type)
                warnings.warn(
                    f"{self.name} runs as the plain function, unfused, because {error}",
                    stacklevel=2,
                )
            return 0

    def _likely_backward(self, outputs: int, broadcast: int, pairs: int) -> ProgramSource | None:
        outputs &= _union(j for j, reaches in enumerate(self._reaches) if reaches)
        if not outputs:
            return None
        wanted, inputs = _union(self.trace.gradients[outputs]), len(self.trace.inputs)
        reads, writes = self.effects(outputs, wanted)
        pairs &= (1 << inputs) - 1  # whose gradients will be pairs too
        pairs |= pairs << inputs + len(self.trace.outputs)
        return self._program(
            outputs, wanted, broadcast, pairs & (reads & reads >> 1 | writes & writes >> 1)
        )

    def _request(self, outputs: int, wanted: int) -> Request:
        if not outputs or outputs >> len(self.trace.outputs) or wanted >> len(self.trace.inputs):
            raise ValueError(
                f"{self.name}: there is no program for outputs={outputs} and wanted={wanted}"
            )
        return Request(outputs, wanted)

    def _program(self, outputs: int, wanted: int, broadcast: int, pairs: int) -> ProgramSource:
        on_gpu = self._device.type == "cuda"
        return ProgramSource(
            self.trace, self._request(outputs, wanted), broadcast, pairs, on_gpu=on_gpu
        )

    def _load(self, program: ProgramSource, kind: int, shape: str = "") -> int:
        dtype = FLOATS.index(program.dtype)
        if self._device.type == "cpu":
            return host.load(host.source(program.text, dtype))
        return gpu.load(self._device.index, kind, program.text, "Program" + shape, dtype)

    def gradients(
        self,
        inputs: list[Tensor],
        numbers: list[float],
        saved: list[Tensor | None],
        grads: list[Tensor | None],
        wanted: int,
        stops: int,
    ) -> list[Tensor | None]:
        differentiable = _union(i for i, x in enumerate(self.trace.arguments) if x.requires_grad)
        function = functools.partial(self._plain, numbers=numbers)
        return reference_backward.differentiate(
            function,
            inputs,
            differentiable,
            saved,
            grads[: len(self.trace.results.outputs)],
            wanted,
            stops,
        )

    def _plain(self, inputs: list[Tensor], numbers: list[float]) -> list[Tensor]:
        """The user's function again, as the forward would have run it."""
        given = self.trace.number_arguments(numbers)
        with self._autocast():
            result = self._call(
                inputs,
                [kind(number) for kind, number in zip(self._number_types, given, strict=True)],
            )
        return [as_list(result)[j] for j in self.trace.results.outputs]


def _answer(method: Callable[..., Any], signature: str) -> None:
    """Lets C++ call a method, as an op that takes the handle."""
    register = define(f"_formula_{method.__name__}(Tensor formula, {signature}")
    register(lambda handle, *args: method(handle.formula, *args))


_answer(Formula.effects, "int outputs, int wanted) -> int[]")
_answer(
    Formula.kernel,
    "int outputs, int wanted, int broadcast, int pairs, int kind, int dtype, str shape='') -> int",
)
_answer(
    Formula.gradients,
    "Tensor[] inputs, float[] numbers, Tensor?[] saved, Tensor?[] grads, int wanted, int stops)"
    " -> Tensor?[]",
)
