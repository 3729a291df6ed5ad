"""Differentiates a formula's plain function, in stock ops, for a backward that no kernel can do."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchops._elementwise.losses import all_keywords
from torchops._elementwise.stored import past_saved
from torchops._interop.description import bind
from torchops._interop.engine import gradients
from torchops._torch_private import name_of_op


class _AsTraced(TorchFunctionMode):
    """Runs torchops' own ops as their references, so that the graph is the one that was traced."""

    def __torch_function__(
        self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        namespace, _, name = name_of_op(func).partition("::")
        if namespace == "torchops":
            op, call = bind(name, args, kwargs or {})
            return op.inline(*call.args, inplace=name.endswith("_"), **call.kwargs)
        return func(*args, **all_keywords(func, kwargs or {}))


@contextlib.contextmanager
def _stopping_at(tensors: Sequence[Tensor]) -> Iterator[None]:
    """A gradient that reaches one of these can be asked for, but goes no further."""

    def stop(index: int) -> Callable[[Any], Any]:
        return lambda grads: (*grads[:index], None, *grads[index + 1 :])

    with contextlib.ExitStack() as hooks:
        for tensor in tensors:
            assert tensor.grad_fn is not None
            hooks.enter_context(tensor.grad_fn.register_prehook(stop(tensor.output_nr)))
        yield


def differentiate(
    function: Callable[[list[Tensor]], list[Tensor]],
    inputs: Sequence[Tensor],
    differentiable: int,
    saved: Sequence[Tensor | None],
    grads: Sequence[Tensor | None],
    wanted: int,
    stops: int,
) -> list[Tensor | None]:
    """Runs `function` again, and returns a gradient for each input, then for each of `stops`.

    Sets have a bit for each member. `differentiable` are the inputs that required a gradient in the
    forward, and `wanted` those that get one now. `stops` are outputs, which keep the gradient that
    reaches them and do not pass it on. `saved` has an entry for each output, or is empty.
    """
    with torch.enable_grad():
        # The alias keeps apart arguments that are one tensor, or that come from one another.
        given = [torch.ops.aten.alias(x) for x in inputs]
        for i, x in enumerate(given):
            if differentiable >> i & 1 and not x.requires_grad:
                given[i] = x.detach().requires_grad_()
        with _AsTraced():
            outputs = function(given)
    starts = [
        past_saved(output, grad, saved[j] if saved else None)
        for j, (output, grad) in enumerate(zip(outputs, grads, strict=True))
        if grad is not None and output.requires_grad
    ]
    leaves = {i: x for i, x in enumerate(given) if wanted >> i & 1}
    ends = [output for j, output in enumerate(outputs) if stops >> j & 1]
    found: list[Tensor | None] = [None] * (len(leaves) + len(ends))
    if starts:
        roots, incoming = zip(*starts, strict=True)
        with _stopping_at(ends):
            found = gradients(roots, [*leaves.values(), *ends], incoming, torch.is_grad_enabled())
    by_input = dict(zip(leaves, found, strict=False))
    return [*map(by_input.get, range(len(given))), *found[len(leaves) :]]
