"""Screens the torch functions that a formula calls, before they turn into ATen ops.

Only here can one see a look at a shape, a number argument, or the name that the user wrote.
"""

import functools
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchops._elementwise import losses, views
from torchops._elementwise.numbers import Number
from torchops._elementwise.recorder import Recorder
from torchops._elementwise.refusal import Place, current_place
from torchops._elementwise.shapes import mapped, tensors_in
from torchops._elementwise.views import Viewer
from torchops._interop.description import Role, bind
from torchops._torch_private import HOOKS_ATTRIBUTE, DisableTorchDispatch, name_of_op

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
    "dropout", "alpha_dropout", "view_as", "new_tensor", "asarray", "short", "char", "byte",
}  # fmt: skip
# Functions that hand a number, unchanged, to their ops and to those of their backward.
_ARITHMETIC = {
    "add", "radd", "iadd", "sub", "rsub", "isub", "subtract", "mul", "rmul", "imul", "multiply",
    "div", "rdiv", "idiv", "truediv", "rtruediv", "itruediv", "divide", "true_divide", "remainder",
    "mod", "fmod", "floordiv", "floor_divide", "addcmul", "addcdiv", "eq", "ne", "gt", "ge", "lt",
    "le", "greater", "greater_equal", "less", "less_equal", "not_equal", "where", "masked_fill",
    "clamp", "clip", "clamp_min", "clamp_max", "full_like", "full", "new_full", "scalar_tensor",
    "fill",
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
_REMEDIES = {
    "dim": "Pass the answer as an argument. To unpack a tensor or loop over it, use `unbind`",
    "broadcast_tensors": "Leave it out, as each operation broadcasts",
    "register_hook": "Return the tensor, and hook that",
    "retain_grad": "Return the tensor, and retain that one's gradient",
}


def _name(function: Any) -> str:
    name: str = getattr(function, "__name__", str(function))
    return function.__self__.__name__ if name in ("__get__", "__set__") else name


def _require_out_shape(out: Tensor, result: Tensor) -> None:
    if out.shape != result.shape:
        raise RuntimeError(
            f"`out` has shape {list(out.shape)}, but the result has shape {list(result.shape)}, "
            "and a formula never resizes it"
        )


class Screen(TorchFunctionMode):
    def __init__(self, recorder: Recorder, viewer: Viewer) -> None:
        super().__init__()
        self._recorder, self._viewer = recorder, viewer
        self.operations = 0  # of the forward, or of the user's code in one backward
        self.contiguous = False  # whether the forward has asked for that layout
        # The inputs that it was asked of, and where. Whether that copies depends on their strides.
        self.maybe_copied: dict[int, Place | None] = {}

    def __torch_function__(
        self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        recorder, kwargs = self._recorder, kwargs or {}
        if recorder.busy:
            return func(*args, **kwargs)
        tensors = tensors_in((args, kwargs))
        recorder.call, recorder.subject = _name(func), next(iter(tensors), None)
        try:
            return self._call(func, recorder.call, args, dict(kwargs))
        finally:
            recorder.call = recorder.subject = None
            recorder.may_reshape = recorder.op_has_raised = False

    def _call(self, function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recorder, viewer = self._recorder, self._viewer
        if name.strip("_") in _FACTS or name == "_set_grad_enabled":
            return function(*args, **kwargs)
        if name == "data" and len(args) == 2 and recorder.is_alias(*args):
            return None  # `p.data -= step` writes, and then assigns p's own memory to p
        self._refuse_python(function, name)
        if name_of_op(function):
            if not name_of_op(function).startswith("aten::"):
                return self._compute(self._built_in(function), name, args, kwargs, explain=False)
        elif name == "view_as" and args[0] is args[1]:  # as autograd does for a custom Function
            recorder.may_reshape = True
        elif name == "__getitem__":
            return viewer.item(*args)
        elif name == "__setitem__":
            return self._assign(*args)
        elif name in views.NAMES:
            return viewer.view(function, name, args or (kwargs.pop("input"),), kwargs)
        elif name == "prelu":
            function, args, kwargs = F.prelu, self._prelu_operands(*args, **kwargs), {}
        elif name == "rrelu" and not kwargs.get("training", True):
            function, name = F.leaky_relu, "leaky_relu"
            args = (args[0], (kwargs["lower"] + kwargs["upper"]) / 2)
            kwargs = {"inplace": kwargs["inplace"]}
        elif name in losses.NAMES and function is getattr(F, name):
            function, args, kwargs = self._loss(function, name, args, kwargs)
        elif isinstance(out := kwargs.pop("out", None), Tensor):
            return self._write_out(out, self._compute(function, name, args, kwargs))
        elif out is not None:
            kwargs["out"] = out
        return self._compute(function, name, args, kwargs)

    def _refuse_python(self, function: Any, name: str) -> None:
        """Refuses what takes a tensor's value into Python, or sets an attribute of a tensor."""
        recorder = self._recorder
        if recorder.subject is None:
            return
        if name == "__bool__":
            recorder.refuse(
                f"an `if` on a tensor (`bool` of {recorder.name_of(recorder.subject)}) is not "
                "elementwise. Use torch.where"
            )
        if name.strip("_") in _VALUES and name not in _IDENTITIES:
            recorder.refuse(
                f"{recorder.what()} needs a tensor's value in Python. Compute with the tensor "
                "itself, or pass the number as an argument"
            )
        if getattr(function, "__name__", "") == "__set__":
            # Autograd does this for a custom Function's `mark_dirty`.
            index = recorder.input_behind(recorder.subject)
            if index is not None and index in recorder.written and name == HOOKS_ATTRIBUTE:
                recorder.refuse_write(index)
            remedy = "Write to it with `copy_`" if name == "data" else "Do that outside the formula"
            recorder.refuse(f"it assigns to {recorder.what()}. {remedy}")

    def _compute(
        self,
        function: Any,
        name: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *,
        explain: bool = True,
    ) -> Any:
        recorder = self._recorder
        tensors = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, Tensor)]
        given = args, kwargs
        self._note_layout(name, kwargs.get("memory_format"))
        convert = self._numbers(name, tensors, in_place=bool(kwargs.get("inplace")))
        args, kwargs = (*map(convert, args),), {key: convert(arg) for key, arg in kwargs.items()}
        before = recorder.computed
        try:
            result = function(*args, **kwargs)
        except (RuntimeError, ValueError, IndexError):
            if explain and tensors and not (recorder.refused or recorder.op_has_raised):
                self._explain_failure(function, args, kwargs)
            raise
        if recorder.computed == before:
            if tensors and not isinstance(result, Tensor):
                remedy = _REMEDIES.get(name, "Pass the answer as an argument")
                recorder.refuse(
                    f"{recorder.what()} looks at a tensor's shape or state, which a formula may "
                    f"not. {remedy}"
                )
            if tensors and name.strip("_") not in _IDENTITIES:
                recorder.refuse(f"{recorder.what()} is not elementwise. {recorder.remedy()}")
        else:
            self.operations += 1
            if self.operations > MAX_OPERATIONS:
                recorder.refuse(
                    f"it has more than {MAX_OPERATIONS:,} operations; `{name}` is the next. Split "
                    "it into several formulas"
                )
        if isinstance(result, Tensor) and not (recorder.may_reshape or recorder.in_backward):
            self._viewer.recipes.add(
                result, functools.partial(self._compute, function, name), *given
            )
        return result

    def _explain_failure(self, function: Any, args: tuple[Any, ...], kwargs: Any) -> NoReturn:
        """For a call that failed on the stand-ins, whose shapes the user knows nothing of.

        With the real shapes it either raises the user's own error, or shows that it needs them.
        """

        def real(arg: Any) -> Any:
            return self._viewer.blank_like(arg) if isinstance(arg, Tensor) else arg

        recorder = self._recorder
        with DisableTorchDispatch():
            try:
                function(*mapped(args, real), **mapped(kwargs, real))
            except (RuntimeError, ValueError, IndexError) as error:
                if "meta" not in str(error).lower():
                    raise error from None
        recorder.refuse(
            f"{recorder.what()} is not a supported elementwise operation. {recorder.remedy()}"
        )

    def _note_layout(self, name: str, layout: torch.memory_format | None) -> None:
        """The tensors of a trace have every layout, so no op shows that one was asked for."""
        recorder = self._recorder
        if layout not in (None, torch.preserve_format, torch.contiguous_format):
            recorder.refuse(
                f"{recorder.what()} asks for {layout}. Convert the argument or the result"
            )
        asks = name == "contiguous" or layout == torch.contiguous_format
        self.contiguous |= asks and not recorder.in_backward
        index = None if recorder.subject is None else recorder.input_behind(recorder.subject)
        if asks and name in ("contiguous", "to") and index is not None:
            self.maybe_copied.setdefault(index, current_place())

    def _assign(self, tensor: Tensor, index: Any, value: Any) -> None:
        """tensor[index] = value."""
        part = self._viewer.item(tensor, index)
        method = "copy_" if isinstance(value, Tensor) else "fill_"
        self._compute(getattr(Tensor, method), method, (part, value), {})

    def _write_out(self, out: Tensor, result: Tensor) -> Tensor:
        recorder = self._recorder
        if not torch.can_cast(result.dtype, out.dtype):
            recorder.refuse(f"{recorder.what()} gives {result.dtype}, but `out` is {out.dtype}")
        if torch.is_grad_enabled() and (out.requires_grad or result.requires_grad):
            recorder.refuse(
                f"{recorder.what()} is given `out=`, but a gradient is needed. Leave that out, or "
                "call the formula under torch.no_grad()"
            )
        # A result that `out` helps to shape is as large, and may not be larger to be written.
        if recorder.value(out).shaped_by & ~recorder.value(result).shaped_by:
            self._viewer.check(_require_out_shape, out, result)
        return out.copy_(result)

    def _loss(
        self, function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
        """The call to make for a loss of torch.nn.functional."""
        recorder, viewer = self._recorder, self._viewer
        if losses.is_reduced(kwargs):
            recorder.refuse(
                f'{recorder.what()} reduces its terms. Pass `reduction="none"`, and take the mean '
                "or the sum after the call"
            )
        recorder.may_reshape = True  # as it broadcasts its operands
        if name in losses.SHAPE_CHECKS:
            for other in args[1:]:
                viewer.check(losses.SHAPE_CHECKS[name], args[0], other)
        kwargs = losses.all_keywords(function, kwargs)
        for weight in tensors_in([kwargs.get("weight"), kwargs.get("pos_weight")]):
            viewer.check(losses.require_no_larger, args[0], weight)
        if name != "gaussian_nll_loss":
            return function, args, kwargs
        input, target, var = args
        if not isinstance(var, Tensor):
            var = self._compute(torch.full_like, "full_like", (input, var), {})
        elif viewer.index_of(var) is None:
            viewer.check(losses.require_variance, var, input)
        else:
            var = viewer.view(losses.laid_out_variance, "view_as", (var, input), {})
        return losses.gaussian_nll, (input, target, var, kwargs["full"], kwargs["eps"]), {}

    def _numbers(self, name: str, tensors: list[Tensor], *, in_place: bool) -> Callable[[Any], Any]:
        """What to pass on in place of each argument."""
        bare = name.strip("_")
        floats = [tensor for tensor in tensors if tensor.is_floating_point()]
        takes_markers = (
            bare in _ARITHMETIC or name in losses.NAMES or (name in _ACTIVATIONS and not in_place)
        )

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

    def _prelu_operands(self, input: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """A weight that is a vector is laid along axis 1, before the kernel broadcasts it."""
        recorder = self._recorder
        recorder.may_reshape = True
        if weight.dim() == 0 or not recorder.value(weight).shaped_by:
            return input, weight
        if self._viewer.index_of(weight) is None:
            recorder.refuse(
                f"the weight of `prelu` is {recorder.name_of(weight)}, but must be an argument. "
                "Compute it before the call"
            )
        return input, self._viewer.view(views.along_channels, "view_as", (weight, input), {})

    def _built_in(self, op: Any) -> Callable[..., Any]:
        """What to run for an op of torch.ops that is not ATen's. Ours are their references."""
        namespace, name = name_of_op(op).split("::")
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
                operands = {
                    key: blank
                    for key, role in described.roles.items()
                    if isinstance(named.get(key), Tensor)
                    or (role is Role.BROADCAST and isinstance(named.get(key), Real))
                }
                described.check.decompose(*(named | operands).values(), in_place=in_place)
            return described.inline(*call.args, inplace=in_place, **call.kwargs)

        return reference
