"""Runs a formula and its backward under the recorder, for one combination of dtypes."""

import functools
import inspect
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchops._elementwise.arguments import Caller
from torchops._elementwise.calls import Screen
from torchops._elementwise.graph import FLOATS, Node
from torchops._elementwise.numbers import Number, Tape
from torchops._elementwise.probabilities import averaged_in, short_of_one, with_rounded
from torchops._elementwise.recorder import Recorder, Value
from torchops._elementwise.refusal import Place
from torchops._elementwise.results import Results, as_list, made_from
from torchops._elementwise.stored import can_be_saved, past_saved, stored_in
from torchops._native import constants
from torchops._rounding import SHORT_FLOATS
from torchops._threads import in_new_thread
from torchops._torch_private import run_backward

MAX_INPUTS: int = constants.max_inputs()
MAX_OUTPUTS: int = constants.max_outputs()
_MAX_SLOTS: int = constants.max_slots()

# Held while a formula is traced, since PyTorch keeps a few flags on modes for the whole process. A
# fork waits for it, or the child would keep both the lock and the flags.
lock = threading.Lock()
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


@dataclass(frozen=True)
class Input:
    dtype: torch.dtype
    rank: int  # 0, or 1 for any other: that is all that type promotion asks
    requires_grad: bool


@dataclass(frozen=True)
class Trace:
    """What one run of a formula showed. Slots and sets are as in csrc/ops/formula/formula.h."""

    inputs: list[Input]
    dtypes: list[torch.dtype]  # of the outputs
    outputs: list[Value]
    # For each set of outputs that can have gradients, those of the inputs.
    gradients: dict[int, dict[int, Node]]
    made_from: list[int]  # for each output, the others that its gradient passes through
    saved: int  # the outputs that a backward reads
    divisors: int  # inputs whose values the plain function needs, even if no gradient does
    stored: set[Node]  # what a backward computes again, and must get the forward's bits for
    results: Results
    tape: Tape
    channel_weights: dict[int, int]
    in_float64: bool
    coarse: bool  # whether PyTorch would round every step to 16 bits
    has_custom_backward: bool


def autocast_like_now(device: torch.device) -> Callable[[], torch.autocast]:
    kind = device.type
    enabled, dtype = torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)
    return functools.partial(torch.autocast, kind, dtype if enabled else None, enabled, False)


def trace(
    name: str,
    formula: object,
    call: Caller,
    inputs: list[Input],
    numbers: list[float],
    device: torch.device,
) -> Trace:
    """The caller holds `lock`."""
    code = getattr(inspect.unwrap(formula), "__code__", None)  # type: ignore[arg-type]
    definition = code and Place(code.co_filename, code.co_firstlineno)
    autocast = autocast_like_now(device)

    def run(*, in_float64: bool = False, pinned: bool = False) -> Trace:
        recorder, tape = Recorder(name, device, definition, in_float64=in_float64), Tape(numbers)
        given = [Number(tape, i) for i in range(len(numbers))]
        given = [number.pin() for number in given] if pinned else given
        try:
            traced = _trace(recorder, call, inputs, tape, given, autocast)
        except Exception:
            if pinned or not numbers:
                raise
            traced = None
        finally:
            if recorder.refused:  # even if the formula caught it
                raise recorder.refused from None
        if traced is None:  # perhaps only because a Number is no number
            return run(in_float64=in_float64, pinned=True)
        narrower = any(dtype in FLOATS[:3] for dtype, _ in recorder.dtypes)
        if traced.in_float64 and narrower and not in_float64:
            return run(in_float64=True, pinned=pinned)
        return traced

    # A new thread has none of the caller's modes, saved-tensor hooks or grad mode.
    with in_new_thread(run) as future:
        return future.result()


def _trace(
    recorder: Recorder,
    call: Caller,
    inputs: list[Input],
    tape: Tape,
    numbers: list[Any],
    autocast: Callable[[], torch.autocast],
) -> Trace:
    tensors = [recorder.input(i, x.dtype, x.rank, x.requires_grad) for i, x in enumerate(inputs)]
    screen = Screen(recorder, tensors)
    # Anomaly mode would look for NaNs in the tensors of the trace.
    with torch.autograd.set_detect_anomaly(False):
        with autocast(), recorder, screen:
            returned = call(tensors, numbers)
        returned_tensors = _checked(recorder, as_list(returned), inputs)
        results = Results.of(returned, tensors, contiguous=screen.contiguous)
        outputs = [returned_tensors[j] for j in results.outputs]
        values = [_value_to_store(recorder, tensors, output) for output in outputs]
        # A saved output takes one more slot. Where there is none left, it is computed again.
        fits = 2 * (len(inputs) + len(outputs)) <= _MAX_SLOTS
        saved = sum(1 << j for j, y in enumerate(outputs) if fits and can_be_saved(y))
        gradients = _gradients(recorder, screen, tensors, outputs, saved)
    screen.note_use(returned_tensors)
    if screen.used & screen.channel_weights.keys():
        recorder.refuse("the weight of `prelu` must be an argument that has no other use")

    seen = recorder.dtypes | {(output.dtype, False) for output in outputs}
    return Trace(
        inputs,
        [output.dtype for output in outputs],
        values,
        gradients,
        [made_from(output, outputs) for output in outputs],
        saved,
        recorder.divisors,
        _stored(recorder, tensors, [y for j, y in enumerate(outputs) if not saved >> j & 1]),
        results,
        tape,
        screen.channel_weights,
        in_float64=recorder.integers.need_float64
        or any(dtype == torch.float64 for dtype, _ in seen),
        coarse=all(output.dim() for output in outputs)
        and not any(dtype in FLOATS[2:] and not scalar for dtype, scalar in seen),
        has_custom_backward=recorder.has_custom_backward,
    )


def _checked(recorder: Recorder, outputs: list[Any], inputs: list[Input]) -> list[Tensor]:
    if not 1 <= len(outputs) <= MAX_OUTPUTS:
        recorder.refuse(f"it must return 1 to {MAX_OUTPUTS} tensors, but returns {len(outputs)}")
    for output in outputs:
        if not isinstance(output, Tensor) or output.dtype not in FLOATS:
            kind = output.dtype if isinstance(output, Tensor) else output.__class__.__name__
            recorder.refuse(f"it must return float tensors, but returns a {kind}")
        shaped_by = recorder.value(output).shaped_by
        if output.dim() > any(x.rank for i, x in enumerate(inputs) if shaped_by >> i & 1):
            recorder.refuse("a result takes its shape from a constant. Make that constant 0-d")
    return outputs


def _sigmoids(recorder: Recorder, inputs: list[Tensor], output: Tensor) -> set[Node]:
    """The saturating values that this output rounds as it is stored."""
    if output.dtype not in SHORT_FLOATS:
        return set()
    node, saturating = recorder.value(output).node, recorder.saturating
    # With no backward, every input counts as having a gradient, so that a gate is still one.
    differentiable = sum(
        (x.requires_grad or not output.requires_grad) << i for i, x in enumerate(inputs)
    )
    return stored_in(node, saturating, differentiable) | averaged_in(node, saturating)


def _value_to_store(recorder: Recorder, inputs: list[Tensor], output: Tensor) -> Value:
    node, shaped_by = recorder.value(output)
    return Value(short_of_one(node, output.dtype, _sigmoids(recorder, inputs, output)), shaped_by)


def _stored(recorder: Recorder, inputs: list[Tensor], outputs: list[Tensor]) -> set[Node]:
    """The saturating values that a backward from these outputs must round."""
    return set().union(*(_sigmoids(recorder, inputs, y) for y in outputs if y.requires_grad))


def _gradients(
    recorder: Recorder, screen: Screen, inputs: list[Tensor], outputs: list[Tensor], saved: int
) -> dict[int, dict[int, Node]]:
    """An output with no gradient is left out, as zeros would turn an infinite slope into NaN."""

    def like(output: Tensor, slot: int) -> Tensor:
        return recorder.tensor(output.dtype, output.dim(), Value(recorder.graph.slot(slot), 0))

    recorder.in_backward = True
    leaves = {i: tensor for i, tensor in enumerate(inputs) if tensor.requires_grad}
    differentiable = sum(output.requires_grad << j for j, output in enumerate(outputs))
    gradients = {}
    for members in range(1, differentiable + 1):
        if members & ~differentiable:
            continue
        roots = {j: output for j, output in enumerate(outputs) if members >> j & 1}
        unsaved = [root for j, root in roots.items() if not saved >> j & 1]
        recorder.stored, screen.operations = _stored(recorder, inputs, unsaved), 0
        starts = []
        for j, root in roots.items():
            grad = like(root, len(inputs) + j)
            output = like(root, 2 * len(inputs) + len(outputs) + j) if saved >> j & 1 else None
            with torch.no_grad(), recorder:
                starts.append(past_saved(root, grad, output))
        edges, grads = zip(*starts, strict=True)
        with torch.autograd.set_multithreading_enabled(False), recorder, screen:
            try:
                found = run_backward(
                    edges, grads, [*leaves.values()], retain_graph=True, create_graph=False
                )
            except RuntimeError as error:
                if not recorder.refused and "is not implemented" in str(error):
                    recorder.refuse(f"in PyTorch, {error}. Detach that operation's arguments")
                raise
        averaged = {
            node: y.dtype
            for y in unsaved
            if y.dtype in SHORT_FLOATS
            for node in averaged_in(recorder.value(y).node, recorder.saturating) - recorder.wide
        }
        gradients[members] = {
            i: with_rounded(recorder.value(gradient).node, averaged)
            for i, gradient in zip(leaves, found, strict=True)
            if gradient is not None
        }
    return gradients
