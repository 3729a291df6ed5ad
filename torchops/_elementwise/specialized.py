"""A formula for one kind of call, whose caller has another way to get the result."""

from typing import Any

from torch import Tensor

from torchops._elementwise import variants
from torchops._elementwise.op import ElementwiseOp
from torchops._interop.route import is_traced
from torchops._native import ops
from torchops._torch_private import function_of

_elementwise = function_of(ops._elementwise.default)


class Specialized:
    """Takes `count` plain tensors and then numbers. Gives None where there is no kernel.

    The caller vouches that autocast, and the tensors' dtypes, devices and ranks, never change, and
    that no tensor comes to need a gradient. So only the numbers and the sizes select a trace. The
    formula must read no global that changes, and write to no argument.
    """

    __slots__ = ("_count", "_is_refused", "_variants", "op")

    def __init__(self, op: ElementwiseOp[..., Tensor], count: int) -> None:
        self.op, self._count, self._is_refused = op, count, False
        self._variants: list[variants.Variant] = []

    def __call__(self, *args: Any) -> Any:
        if is_traced():
            return self.op(*args)
        tensors, numbers = [*args[: self._count]], [*args[self._count :]]
        selection = variants.select(self._variants, tensors, numbers, False) or self._trace(args)
        if not selection:
            return None
        (traced, handle, _, _), _, known, views, _ = selection
        if outputs := _elementwise(handle, tensors, known, views):
            return (
                outputs[0]
                if traced.returns_its_output
                else traced.returned(outputs, tensors, known)
            )
        return None

    def _trace(self, args: tuple[Any, ...]) -> variants.Selection | None:
        try:
            selection = None if self._is_refused else self.op._select(args, {})
        except Exception:
            selection, self._is_refused = None, True
        if selection:
            self._variants.append(selection[0])
        return selection
