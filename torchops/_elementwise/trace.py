"""Runs a formula and its backward under the recorder, for one combination of dtypes."""

import functools
import inspect
import itertools
import os
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchops._elementwise import integers
from torchops._elementwise.arguments import Caller
from torchops._elementwise.calls import Screen
from torchops._elementwise.graph import FLOATS, Node
from torchops._elementwise.numbers import Number, Tape
from torchops._elementwise.probabilities import averaged_in, short_of_one, with_rounded
from torchops._elementwise.recorder import Recorder
from torchops._elementwise.refusal import Place
from torchops._elementwise.results import Results, as_list, made_from
from torchops._elementwise.shapes import Shaping, have_one_shape
from torchops._elementwise.slots import MAX_RESULTS, used_inputs, with_inputs, with_narrow_saves
from torchops._elementwise.stand_ins import Input as Input
from torchops._elementwise.stand_ins import Value
from torchops._elementwise.stored import can_be_saved, past_saved, stored_in
from torchops._elementwise.traced import Trace
from torchops._elementwise.views import Viewer
from torchops._native import constants
from torchops._rounding import SHORT_FLOATS
from torchops._threads import in_new_thread
from torchops._torch_private import run_backward

MAX_INPUTS: int = constants.max_inputs()

# Held while a formula is traced, since PyTorch keeps a few flags on modes for the whole process. A
# fork waits for it, or the child would keep both the lock and the flags.
lock = threading.Lock()
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


def autocast_dtypes() -> tuple[torch.dtype | bool, ...]:
    """That of the CPU and that of CUDA. Each is False where autocast is off."""
    return (
        torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
    )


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
    arguments = [replace(x, argument=i) for i, x in enumerate(inputs)]
    given = [recorder.add_input(x) for x in arguments]
    viewer = Viewer(recorder, tape)
    screen = Screen(recorder, viewer)
    # Anomaly mode would look for NaNs in the tensors of the trace.
    with torch.autograd.set_detect_anomaly(False):
        with autocast(), recorder, screen:
            returned = call(given, numbers)
        tensors, written = recorder.stand_ins, sorted(recorder.written)
        returned_tensors = _checked(recorder, screen, as_list(returned))
        _check_hooks(recorder, viewer, returned_tensors, len(given))
        results = Results.of(returned, tensors, contiguous=screen.contiguous, writes=bool(written))
        outputs = [returned_tensors[j] for j in results.outputs]
        recorder.note_reads(outputs)
        outputs += [tensors[i].detach() for i in written]
        values = [_value_to_store(recorder, tensors, output) for output in outputs]
        saved = sum(can_be_saved(y) << j for j, y in enumerate(outputs))
        gradients = _gradients(recorder, screen, tensors, outputs, saved)

    seen = recorder.dtypes | {(output.dtype, False) for output in outputs}
    traced = Trace(
        arguments,
        recorder.inputs,
        [output.dtype for output in outputs],
        values,
        {i: sum(1 << read for read in recorder.written[i].read_later) for i in written},
        gradients,
        [made_from(output, outputs) for output in outputs],
        saved,
        recorder.divisors,
        _stored(recorder, tensors, [y for j, y in enumerate(outputs) if not saved >> j & 1]),
        results,
        tape,
        None,
        in_float64=any(dtype == torch.float64 for dtype, _ in seen),
        coarse=all(output.dim() for output in outputs)
        and not any(dtype in FLOATS[2:] and not scalar for dtype, scalar in seen),
        has_custom_backward=recorder.has_custom_backward,
    )
    if gradients:
        traced = with_narrow_saves(
            traced, lambda i: viewer.ask(have_one_shape, tensors[i], outputs[0])
        )
    used = used_inputs(traced)
    if len(used) > MAX_INPUTS:
        recorder.refuse(
            f"it uses {len(used)} tensors and views, and {MAX_INPUTS} is the most. Split it into "
            "several formulas"
        )
    sources = [x.argument for x in recorder.inputs]
    shaping = Shaping(viewer.steps, sources, used, tape) if viewer.steps else None
    return replace(with_inputs(traced, used), shaping=shaping)


def _checked(recorder: Recorder, screen: Screen, results: list[Any]) -> list[Tensor]:
    if len(results) > MAX_RESULTS:
        recorder.refuse(
            f"it must return 1 to {MAX_RESULTS} tensors, but returns {len(results)}. Split it into "
            "several formulas"
        )
    if not results and not recorder.written:
        recorder.refuse(
            "it returns no tensor, and writes to no argument. To write to `x`, use `x.copy_(...)` "
            "or `x += ...`: `x = ...` only gives the name a new meaning"
        )
    for result in results:
        if not isinstance(result, Tensor):
            kind = result.__class__.__name__
            recorder.refuse(f"it must return tensors, but returns a {kind}. Leave that one out")
        shaped_by = recorder.value(result).shaped_by
        if result.dim() > any(x.rank for i, x in enumerate(recorder.inputs) if shaped_by >> i & 1):
            recorder.refuse("a result takes its shape from a constant. Make that constant 0-d")
    is_new = [all(result is not x for x in recorder.stand_ins) for result in results]
    for index in recorder.written:
        if any(result.requires_grad for result in itertools.compress(results, is_new)):
            recorder.refuse_write(index)
        if index in screen.maybe_copied:
            recorder.refuse(
                f"`{recorder.inputs[index].name}` is written, and `contiguous` may or may not copy "
                "it. Leave that out, or use `clone`",
                screen.maybe_copied[index],
            )
    return results


def _check_hooks(recorder: Recorder, viewer: Viewer, results: list[Tensor], arguments: int) -> None:
    """Refuses a result whose hooks would miss the gradient of another that is made from it."""
    for result in filter(lambda y: y.requires_grad, results):
        is_view = any(result is x for x in recorder.stand_ins[arguments:])
        others = [y for y in results if y is not result]
        if any(result is x for x in viewer.recipes.bypassed) or (
            is_view and any(made_from(y, [result, y]) & 1 for y in others)
        ):
            recorder.refuse(
                f"it returns {recorder.name_of(result)}, and makes another result from it by way "
                "of a view. Return a `clone` of it, or take the view outside the formula"
            )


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
    if output.dtype == torch.bool:
        return Value(integers.converted(recorder.graph, node, torch.uint8), shaped_by)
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
