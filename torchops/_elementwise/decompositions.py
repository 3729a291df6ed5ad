"""Lowers PyTorch's fused `*_backward` ops by running PyTorch's own decompositions on nodes."""

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch

from torchops._elementwise.graph import Node
from torchops._elementwise.lowering import LOWERINGS, Lowering
from torchops._torch_private import decomposition_table

_ACTIVATIONS = (
    "tanh", "sigmoid", "softplus", "elu", "hardsigmoid", "hardtanh", "hardswish", "threshold",
    "leaky_relu", "mish", "log_sigmoid", "logit", "_prelu_kernel",
)  # fmt: skip
_METHODS: dict[str, Lowering] = {
    **LOWERINGS,
    "conj_physical": lambda x: x,
    "numel": lambda _: 1,
    "new_full": lambda x, _shape, value: x.graph.value(value),
}


def _convert(value: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    if isinstance(value, tuple):
        return tuple(_convert(item, kind, convert) for item in value)
    return convert(value) if isinstance(value, kind) else value


def _on_symbols(function: Lowering, *args: Any) -> Any:
    return _convert(function(*_convert(args, _Symbol, lambda s: s.node)), Node, _Symbol)


def _operator(name: str) -> Callable[..., Any]:
    return lambda *args: _on_symbols(getattr(Node, name), *args)


class _Symbol:
    """Stands for a tensor, and sends what is done with it to the lowerings."""

    def __init__(self, node: Node) -> None:
        self.node = node

    @classmethod
    def __torch_function__(
        cls, function: Lowering, _types: object, args: tuple[Any, ...], _kwargs: object = None
    ) -> Any:
        return _on_symbols(_METHODS[function.__name__], *args)

    def __getattr__(self, name: str) -> Lowering:
        if name not in _METHODS:
            raise AttributeError(name)
        return functools.partial(_on_symbols, _METHODS[name], self)


for _name in [
    "add",
    "radd",
    "sub",
    "rsub",
    "mul",
    "rmul",
    "truediv",
    "rtruediv",
    "neg",
    "and",
    "or",
    "invert",
    "gt",
    "ge",
    "lt",
    "le",
]:
    setattr(_Symbol, f"__{_name}__", _operator(f"__{_name}__"))


def _decomposed(name: str, *args: Any) -> Any:
    # Its wrappers only cast to the compute type, and handle `out=`.
    function = inspect.unwrap(decomposition_table[getattr(torch.ops.aten, name).default])
    return _convert(function(*_convert(args, Node, _Symbol)), _Symbol, operator.attrgetter("node"))


DECOMPOSITIONS: dict[str, Lowering] = {
    f"{name}_backward": functools.partial(_decomposed, f"{name}_backward") for name in _ACTIVATIONS
}
