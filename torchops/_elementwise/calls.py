"""Screens the torch functions that a formula calls, before they turn into ATen ops.

Only here can one see a look at a shape, a number argument, or the name that the user wrote.
"""

from collections.abc import Callable
from numbers import Integral
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchops._elementwise.numbers import Number
from torchops._elementwise.recorder import Recorder
from torchops._interop.description import bind
from torchops._torch_private import DisableTorchDispatch, name_of_op

MAX_OPERATIONS = 2000

# What a formula may learn of a tensor: each is the same wherever its trace is used.
_FACTS = {
    "dtype", "device", "is_cuda", "is_cpu", "layout", "is_floating_point", "is_complex",
    "element_size", "itemsize", "result_type",
}  # fmt: skip
_VALUES = {"bool", "item", "float", "int", "index", "tolist", "numpy", "array", "equal", "allclose"}
# Functions that may hand back their argument. Any other that does so, such as flatten, would not
# for every shape.
_IDENTITIES = {
    "detach", "data", "contiguous", "to", "type", "type_as", "float", "double", "half", "bfloat16",
    "bool", "int", "long", "tensor", "as_tensor", "positive", "pos", "real", "conj", "cpu", "cuda",
    "dropout", "alpha_dropout", "view_as", "new_tensor", "asarray",
}  # fmt: skip
# Functions that hand a number, unchanged, to their ops and to those of their backward.
_ARITHMETIC = {
    "add", "radd", "iadd", "sub", "rsub", "isub", "subtract", "mul", "rmul", "imul", "multiply",
    "div", "rdiv", "idiv", "truediv", "rtruediv", "itruediv", "divide", "true_divide", "remainder",
    "mod", "fmod", "floordiv", "floor_divide", "addcmul", "addcdiv", "eq", "ne", "gt", "ge", "lt",
    "le", "greater", "greater_equal", "less", "less_equal", "not_equal", "where", "masked_fill",
    "clamp", "clip", "clamp_min", "clamp_max", "full_like", "full", "new_full", "scalar_tensor",
}  # fmt: skip
# The same, unless in place: their backward then depends on the number's sign.
_ACTIVATIONS = {
    "leaky_relu",
    "elu",
    "hardtanh",
    "softplus",
    "threshold",
    "_threshold",
    "hardshrink",
    "softshrink",
}
# Their backward computes with a number in C++, out of sight, so it is made a tensor first.
_TAKE_TENSORS = {"pow", "rpow", "ipow", "lerp"}


def _name(function: Any) -> str:
    name: str = getattr(function, "__name__", str(function))
    return function.__self__.__name__ if name in ("__get__", "__set__") else name


class Screen(TorchFunctionMode):
    def __init__(self, recorder: Recorder, inputs: list[Tensor]) -> None:
        super().__init__()
        self._recorder, self._inputs = recorder, inputs
        self.operations = 0  # of the forward, or of the user's code in one backward
        self.contiguous = False  # whether the forward has asked for that layout
        # For each input that is prelu's weight: the inputs that shape the tensor it is laid along.
        self.channel_weights: dict[int, int] = {}
        self.used: set[int] = set()  # the inputs that any other call has taken

    def __torch_function__(
        self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        recorder, kwargs = self._recorder, kwargs or {}
        if recorder.busy:
            return func(*args, **kwargs)
        recorder.call = _name(func)
        try:
            return self._call(func, recorder.call, list(args), dict(kwargs))
        finally:
            recorder.call, recorder.may_reshape = None, False

    def note_use(self, tensors: list[Tensor]) -> None:
        self.used.update(i for i, x in enumerate(self._inputs) if any(x is t for t in tensors))

    def _call(self, function: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        recorder, bare = self._recorder, name.strip("_")
        tensors = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, Tensor)]
        if bare in _FACTS or name == "_set_grad_enabled":
            return function(*args, **kwargs)
        if name in ("__getitem__", "__setitem__"):
            recorder.refuse(f"indexing (`{name}`) is not elementwise. To choose, use torch.where")
        if name == "__bool__":
            recorder.refuse("an `if` on a tensor (`bool`) is not elementwise. Use torch.where")
        if bare in _VALUES and name not in _IDENTITIES:
            recorder.refuse(f"`{name}` needs a tensor's value in Python")
        if getattr(function, "__name__", "") == "__set__":
            recorder.refuse(f"it assigns to `{name}` of a tensor")

        if name_of_op(function):
            function = self._op(function)
        elif name == "prelu":
            weight = self._prelu_weight(*args, **kwargs)
            tensors = [tensor for tensor in tensors if tensor is not weight]
        elif name == "rrelu" and not kwargs.get("training", True):
            slope = (kwargs["lower"] + kwargs["upper"]) / 2
            return self._call(
                F.leaky_relu, "leaky_relu", [args[0], slope], {"inplace": kwargs["inplace"]}
            )
        elif name == "view_as":
            recorder.may_reshape = args[0] is args[1]
        self.note_use(tensors)
        self._note_layout(name, kwargs.get("memory_format"))

        convert = self._numbers(name, tensors, in_place=bool(kwargs.get("inplace")))
        before = recorder.computed
        result = function(*map(convert, args), **{k: convert(v) for k, v in kwargs.items()})
        if recorder.computed == before:
            if tensors and not isinstance(result, Tensor):
                recorder.refuse(
                    f"`{name}` looks at a tensor's shape or state, which a formula may not"
                )
            if tensors and bare not in _IDENTITIES:
                recorder.refuse(f"`{name}` is not elementwise")
        else:
            self.operations += 1
            if self.operations > MAX_OPERATIONS:
                recorder.refuse(
                    f"it has more than {MAX_OPERATIONS:,} operations; `{name}` is the next"
                )
        return result

    def _note_layout(self, name: str, layout: torch.memory_format | None) -> None:
        """The tensors of a trace have every layout, so no op shows that one was asked for."""
        if layout not in (None, torch.preserve_format, torch.contiguous_format):
            self._recorder.refuse(f"`{name}` asks for {layout}. Convert the argument or the result")
        asks = name == "contiguous" or layout == torch.contiguous_format
        self.contiguous |= asks and not self._recorder.in_backward

    def _numbers(self, name: str, tensors: list[Tensor], *, in_place: bool) -> Callable[[Any], Any]:
        """What to pass on in place of each argument."""
        bare = name.strip("_")
        floats = [tensor for tensor in tensors if tensor.is_floating_point()]
        takes_markers = bare in _ARITHMETIC or (name in _ACTIVATIONS and not in_place)

        def convert(arg: Any) -> Any:
            if type(arg) in (list, tuple):
                return type(arg)(item.pin() if type(item) is Number else item for item in arg)
            if type(arg) is not Number:
                return arg
            # A float in place of an int would change the dtype, unless a float tensor sets that.
            fits = floats or (not isinstance(arg.value, Integral) and bare not in _TAKE_TENSORS)
            param = arg.as_param() if fits and (takes_markers or bare in _TAKE_TENSORS) else None
            if param is None:
                return arg.pin()
            marker = self._recorder.marker(float(arg.value), param)
            return marker if takes_markers else torch.full_like(floats[0], marker)

        return convert

    def _prelu_weight(self, input: Tensor, weight: Tensor) -> Tensor | None:
        """Notes that a vector is to be laid along axis 1 before the kernel broadcasts it."""
        recorder = self._recorder
        recorder.may_reshape = True
        if weight.dim() == 0 or not recorder.value(weight).shaped_by:
            return None
        shaped_by = recorder.value(input).shaped_by
        index = next((i for i, x in enumerate(self._inputs) if x is weight), None)
        if index is None or self.channel_weights.setdefault(index, shaped_by) != shaped_by:
            recorder.refuse("the weight of `prelu` must be an argument that has no other use")
        return weight

    def _op(self, op: Any) -> Callable[..., Any]:
        """What to run for an op of torch.ops. Ours are traced as their references."""
        namespace, name = name_of_op(op).split("::")
        if namespace == "aten":
            return op  # type: ignore[no-any-return]
        if namespace != "torchops" or name.startswith("_"):
            self._recorder.refuse(
                f"`{namespace}::{name}` cannot be traced. Call its Python function"
            )

        def reference(*args: Any, **kwargs: Any) -> Tensor:
            described, call = bind(name, args, kwargs)
            in_place = name.endswith("_")
            if reason := described.refusal_in_formula(call.arguments):
                self._recorder.refuse(reason)
            # The op's own checks. A trace has no shapes, so each operand is a blank 0-d tensor.
            with DisableTorchDispatch():
                blank, named = torch.empty((), dtype=torch.float32), described.named(call.args)
                operands = {key: blank for key in described.roles if named.get(key) is not None}
                described.check.decompose(*(named | operands).values(), in_place=in_place)
            return described.inline(*call.args, inplace=in_place, **call.kwargs)

        return reference
