"""The operations that a site may contain, under each of their spellings."""

import ast
import enum
import inspect
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from torchops._ops import activation, drop_ins


class Product(enum.Enum):
    """A layer that is the only reader of a step's result. Under autocast it casts that anyway."""

    LINEAR = enum.auto()
    CONVOLUTION = enum.auto()
    # Its weight is channels_last, and so is its result, whatever the layout of its input.
    CHANNELS_LAST_CONVOLUTION = enum.auto()


@dataclass(eq=False, slots=True)
class Op:
    """Its arguments travel as one sequence. The last of them are the keywords in `names`."""

    name: str
    function: Callable[..., Any]
    parameters: tuple[str, ...] = ()  # the names of its positional arguments, where they matter
    writes: bool = False  # to its first argument, always
    method: str = ""
    # These follow from the others. Each step reads them, so they are worked out once.
    keywords: frozenset[str] = field(init=False)  # that a call in a site may have: not `out`, say
    may_write: bool = field(init=False)

    def __post_init__(self) -> None:
        self.keywords = frozenset(
            self.parameters[1:] if self.name in _WITH_OWN_KEYWORDS else _KEYWORDS
        )
        self.may_write = self.writes or "inplace" in self.parameters

    def __call__(self, args: Sequence[Any], names: tuple[str, ...]) -> Any:
        if not names:
            return self.function(*args)
        keywords = dict(zip(names, args[-len(names) :], strict=True))
        return self.function(*args[: -len(names)], **keywords)

    def is_in_place(self, args: Sequence[Any], names: tuple[str, ...]) -> bool:
        if "inplace" in names:
            return bool(args[names.index("inplace") - len(names)])
        is_given = "inplace" in self.parameters[: len(args) - len(names)]
        return self.writes or (is_given and bool(args[self.parameters.index("inplace")]))

    def named(self, args: Sequence[Any], names: tuple[str, ...]) -> dict[str, Any]:
        positional = self.parameters[: len(args) - len(names)]
        keywords = zip(reversed(names), reversed(args), strict=False)
        return dict([*zip(positional, args, strict=False), *keywords])


ACTIVATIONS = (
    *("relu", "relu6", "leaky_relu", "hardtanh", "hardsigmoid", "hardswish", "elu", "gelu"),
    *("silu", "mish", "softplus", "logsigmoid", "sigmoid", "tanh"),
)
CONVOLUTIONS = ("conv1d", "conv2d", "conv3d")
POOLS = ("max_pool1d", "max_pool2d", "max_pool3d")  # Each is a site by itself, and is never queued.
NORMS = ("batch_norm", "group_norm", "instance_norm")
ROW_NORMS = ("layer_norm", "rms_norm")
REDUCTIONS = ("mean", "var")
LOSS = "cross_entropy"
_WITH_OWN_KEYWORDS = (*NORMS, *ROW_NORMS, *REDUCTIONS, *POOLS, LOSS)
# The steps that no formula can have.
NOT_ELEMENTWISE = frozenset((*_WITH_OWN_KEYWORDS, *CONVOLUTIONS, "turn"))
# These are steps only on a pending cast, or to flatten a turn's pairs.
RESHAPES = ("view", "reshape", "flatten")
SPLITS = ("chunk", "split", "tensor_split", "getitem")
CASTS = ("to", "float", "type_as")
_POINTWISE = (
    *("add", "sub", "mul", "div", "pow", "neg", "abs", "square", "sqrt", "rsqrt", "reciprocal"),
    *("exp", "expm1", "log", "log1p", "erf", "sin", "cos", "atan", "sinh", "cosh", "sign"),
    *("clamp", "clip", "clamp_min", "clamp_max", "maximum", "minimum", "where", "masked_fill"),
    *("addcmul", "lerp", "relu", "sigmoid", "tanh"),
)
# What a step may be given.
TENSORS = frozenset((torch.Tensor, nn.Parameter))
CONSTANTS = frozenset((int, float, bool, str, type(None), torch.dtype))
# Loops over these run none of the model's code.
PLAIN_LOOPS = (nn.Sequential.__iter__, nn.ModuleList.__iter__, list.__iter__, tuple.__iter__)
_KEYWORDS = {"min", "max", "min_val", "max_val", "negative_slope", "alpha", "beta", "threshold"}
_KEYWORDS |= {"approximate", "inplace", "value", "dtype", "bias", "stride", "padding", "dilation"}
_KEYWORDS |= {"groups"}
# Those of the built-in functions and methods, where more than the first matters.
_PARAMETERS = {
    **dict.fromkeys(CONVOLUTIONS, "input weight bias stride padding dilation groups"),
    **dict.fromkeys(POOLS, "input kernel_size stride padding dilation ceil_mode return_indices"),
    "layer_norm": "input normalized_shape weight bias eps cudnn_enable",
    "rms_norm": "input normalized_shape weight eps",
    "mean": "input dim keepdim",
    "var": "input dim unbiased keepdim correction",
}


def _method(name: str) -> Op:
    def call(receiver: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(receiver, name)(*args, **kwargs)

    parameters = (*_PARAMETERS.get(name, "").split(),)
    return Op(name.removesuffix("_"), call, parameters, writes=name.endswith("_"), method=name)


def _function(name: str, function: Callable[..., Any]) -> Op:
    parameters = (*_PARAMETERS.get(name, "input").split(),)
    if inspect.isfunction(function) and name not in POOLS:  # whose wrapper hides its signature
        parameters = tuple(inspect.signature(function).parameters)
    return Op(name.removesuffix("_"), function, parameters, writes=name.endswith("_"))


METHODS = {
    name: _method(name)
    for name in (*_POINTWISE, *SPLITS[:3], *CASTS, *REDUCTIONS, *RESHAPES, "add_", "mul_", "relu_")
}
# It is a site by itself, and is never queued.
UNBIND = _method("unbind")
# By `id`, since what a model calls may have no hash.
FUNCTIONS = {
    id(function): _function(name, function)
    for home, names in (
        (torch, (*_POINTWISE, *SPLITS[:3], *REDUCTIONS, *ROW_NORMS, "relu_")),
        (F, (*ACTIVATIONS, *CONVOLUTIONS, *POOLS, *NORMS, *ROW_NORMS, LOSS, "dropout")),
        (drop_ins, ACTIVATIONS[1:]),
        (activation, ("relu",)),
    )
    for name in names
    if (function := getattr(home, name))
}
OPERATORS: dict[type[ast.AST], Op] = {
    ast.Div: Op("div", operator.truediv),
    ast.Subscript: Op("getitem", operator.getitem),
    **{
        kind: Op(name, getattr(operator, name))
        for kind, name in zip(
            (ast.Add, ast.Sub, ast.Mult, ast.Pow, ast.USub, ast.Lt, ast.LtE, ast.Gt, ast.GtE),
            ("add", "sub", "mul", "pow", "neg", "lt", "le", "gt", "ge"),
            strict=True,
        )
    },
}
AUGMENTED: dict[type[ast.AST], Op] = {
    ast.Add: Op("add", operator.iadd, writes=True),
    ast.Mult: Op("mul", operator.imul, writes=True),
}
# One of the two halves of a tensor. Its arguments are the view that the model made, the whole
# tensor, and (the axis, which half, whether the halves interleave).
HALF = Op("half", lambda view, whole, place: view)
# Adds its bias to the result of a convolution or a Linear that was run without one.
BIAS = Op("bias", lambda product, bias: product + bias.to(product.dtype))
# A rotary embedding's turn, of (-b, a) for the halves a and b of a last axis. If those interleave,
# it takes two steps.
JOINED_HALVES = Op("turn", lambda *halves: torch.cat(halves, -1))
PAIRS = Op("turn", lambda *halves: torch.stack(halves, -1))
FLAT_PAIRS = Op("turn", lambda pairs: pairs.flatten(-2))
TURNS = JOINED_HALVES, FLAT_PAIRS
JOINS = {id(torch.cat): JOINED_HALVES, id(torch.concat): JOINED_HALVES, id(torch.stack): PAIRS}


def is_dense(x: Any) -> bool:
    """Of a tensor: whether it has sizes and strides, as a sparse or a nested one does not."""
    return x.layout is torch.strided and not x.is_nested


def half_of(x: Any, view: Any) -> tuple[int, int, bool] | None:
    """The place of a view of `x`, if it is one of its halves."""
    shape, whole = view.shape, x.shape
    differs = [*map(operator.ne, shape, whole)]
    if len(shape) != len(whole) or sum(differs) != 1:
        return None
    axis = differs.index(True) - len(shape)
    if 2 * (size := shape[axis]) != whole[axis]:
        return None
    stride, offset = x.stride(axis), view.storage_offset() - x.storage_offset()
    places = {(0, 1): (0, False), (size, 1): (1, False), (0, 2): (0, True), (1, 2): (1, True)}
    found = stride and places.get((offset / stride, view.stride(axis) / stride))
    return (axis, *found) if found else None
