"""What a family tells the routes about each of its ops."""

import abc
import enum
from collections.abc import Callable
from inspect import BoundArguments, Parameter, Signature
from typing import Any, ClassVar

import torch
from torch import Tensor

from torchops._native import ops
from torchops._torch_private import function_of, schema_of

# A call's arguments, by their names in the schema. Those that were left out are missing.
Arguments = dict[str, Any]

# Each op by the name of its entry in torch.ops.torchops, less the `_` of a form in place.
BY_NAME: dict[str, "Op"] = {}


class Role(enum.Enum):
    """How a tensor argument lines up with the result."""

    FULL = enum.auto()  # axis for axis
    BROADCAST = enum.auto()  # from the last axis, as in PyTorch
    ALONG_DIM = enum.auto()  # a vector along the axis `dim`, or broadcast if there is no `dim`
    WHOLE = enum.auto()  # along reduced axes alone, so that it is never cut


class Op(abc.ABC):
    """The description of a public op, and its forms in torch.ops.torchops.

    `name` is that of the Python function. The other arguments of the constructor name the op's
    overloads and its `_check` twin, as `Forms` in csrc/runtime/registration.h defined them.
    """

    roles: ClassVar[dict[str, Role]]  # of each argument that may be a tensor

    @abc.abstractmethod
    def reference(self, *args: Any, **kwargs: Any) -> Tensor:
        """The result in stock ops, from checked arguments. With `out`, it must also take `onto`."""

    @abc.abstractmethod
    def reduced_axes(self, named: Arguments) -> tuple[int, ...]:
        """The axes along which an element of the result reads other positions than its own.

        A route never cuts a tensor along one. A negative axis counts from the last.
        """

    def result_shape(self, named: Arguments) -> torch.Size:
        lead: Tensor = named[self.arguments[0]]
        return lead.shape

    def reference_in_place(self, *args: Any) -> Tensor:
        # The backward must not save the first argument's storage, which any other may share.
        copies = [arg.clone() if isinstance(arg, Tensor) else arg for arg in args]
        return args[0].copy_(self.reference(*copies))  # type: ignore[no-any-return]

    def updated(self, named: Arguments) -> tuple[str, ...]:
        """The arguments that the call writes to besides its result, as running statistics are."""
        return ()

    def saves_result(self, named: Arguments) -> bool:
        """Whether the backward of a call in place saves what was written."""
        return False

    def for_checks(self, args: tuple[Any, ...]) -> list[Any]:
        """What a tracer gives the `_check` twin. A number that reaches it is fixed in the graph."""
        return list(args)

    def as_keywords(self, named: Arguments) -> Arguments:
        """The Python function's keywords for these arguments, of which the first is left out."""
        return named

    def refusal_in_formula(self, named: Arguments) -> str:
        """Why `@torchops.elementwise` cannot trace the call's reference. Empty if it can."""
        if named.get("dim") is not None:
            return f"`{self.name}` with `dim` depends on shapes. Let its operands broadcast"
        return f"`{self.name}` is not elementwise" if self.reduced_axes(named) else ""

    def __init__(
        self, name: str, overload: str = "default", out: str = "out", check: str = ""
    ) -> None:
        stem = name.removesuffix("_")
        BY_NAME.setdefault(stem, self)
        self.name, self.check = name, getattr(ops._check, check or stem)
        forms = [(stem, overload), (stem + "_", overload), (stem, out)]
        new, in_place, to_out = (getattr(getattr(ops, p, None), o, None) for p, o in forms)
        self.arguments = tuple(each.name for each in schema_of(new or in_place).arguments)
        # Each is None if the op lacks that form.
        self.new: Callable[..., Tensor] = new and function_of(new)  # type: ignore[assignment]
        self.in_place: Callable[..., Tensor] = in_place and function_of(in_place)  # type: ignore[assignment]
        self.out: Callable[..., Tensor] = to_out and function_of(to_out)  # type: ignore[assignment]

    def named(self, args: tuple[Any, ...]) -> Arguments:
        return dict(zip(self.arguments, args, strict=False))

    def dispatch(
        self, args: tuple[Any, ...], inplace: bool, out: Tensor | None, accumulate: bool
    ) -> Tensor:
        """The call, in C++."""
        if out is not None:
            return self.out(*args, accumulate=accumulate, out=out)
        return self.in_place(*args) if inplace else self.new(*args)

    def inline(
        self, *args: Any, inplace: bool, out: Tensor | None = None, accumulate: bool = False
    ) -> Tensor:
        """The call on the reference path, with no step into C++."""
        if inplace:
            return self.reference_in_place(*args)
        result = self.reference(*args, onto=out) if accumulate else self.reference(*args)
        if out is not None and (out.shape != result.shape or out.dtype != result.dtype):
            raise RuntimeError(
                f"torchops.{self.name}: out must have the shape and dtype of the result"
            )
        return result if out is None else out.copy_(result)


def bind(entry: str, args: tuple[Any, ...], kwargs: Arguments) -> tuple[Op, BoundArguments]:
    """The description of `torch.ops.torchops.<entry>`, and a call's arguments for its `inline`.

    A function mode sees a call before the dispatcher has matched it to the schema. So this matches
    it, and raises a TypeError if it does not fit.
    """
    forms = getattr(ops, entry)
    form = getattr(forms, "out" if "out" in kwargs else "default", forms.default)
    parameters = [
        Parameter(
            each.name,
            Parameter.KEYWORD_ONLY if each.kwarg_only else Parameter.POSITIONAL_OR_KEYWORD,
            default=each.default_value if each.has_default_value() else Parameter.empty,
        )
        for each in schema_of(form).arguments
    ]
    bound = Signature(parameters).bind(*args, **kwargs)
    bound.apply_defaults()
    return BY_NAME[entry.removesuffix("_")], bound
