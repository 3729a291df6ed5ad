"""What a trace read from the module and from globals. It holds while they read the same."""

from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, cast

from torch import Tensor, nn
from torch.nn.modules import module as every

from torchops._fuse.program import Ref, Values

SELF = Ref(0)
MISSING, _UNLIKE = object(), object()
CONSTANTS = (type(None), bool, int, float, str, type(Ellipsis))

Getter = Callable[[Any, Any], Any]


def is_constant(value: object) -> bool:
    return type(value) in CONSTANTS or (type(value) is tuple and all(map(is_constant, value)))


def is_plain(module: nn.Module) -> bool:
    """Whether a call of the module is a call of its class's forward, and nothing else."""
    state = vars(module)
    return not (
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        or every._global_forward_hooks
        or every._global_forward_pre_hooks
        or every._global_backward_hooks
        or every._global_backward_pre_hooks
        or state.get("_compiled_call_impl")
        or "forward" in state
        or type(module).__call__ is not nn.Module.__call__
    )


def stock_class(kind: type[nn.Module]) -> type[nn.Module]:
    """The class that `fuse` made this one from, or this one."""
    return cast(type[nn.Module], vars(kind).get("_torchops_stock", kind))


def attribute(owner: object, name: str) -> Any:
    return getattr(owner, name, MISSING)


def named_child(owner: nn.Module, name: str) -> Any:
    """As `attribute`, for a name that was a child's, without the detour through `__getattr__`."""
    state = vars(owner)
    return state[name] if name in state else state["_modules"].get(name, MISSING)


def global_name(function: FunctionType, name: str) -> Any:
    builtins = cast(Any, function).__builtins__
    return function.__globals__.get(name, builtins.get(name, MISSING))


def closed_over(function: FunctionType, index: int) -> Any:
    return cast(Any, function.__closure__)[index].cell_contents


def child(container: nn.Module, name: str) -> Any:
    return container._modules[name]


def apply(owner: object, function: Callable[[Any], Any]) -> Any:
    return function(owner)


def _mark(value: object) -> object:
    """All that a trace may assume of a value without a further read."""
    if isinstance(value, nn.Module):
        return type(value)
    if is_constant(value):
        return repr(value)  # tells 1 from 1.0, and lets a NaN equal itself
    if isinstance(value, Tensor):
        return Tensor
    if type(value) is MethodType:
        return value.__func__
    return id(value)


class Reads:
    def __init__(self) -> None:
        self._reads: list[tuple[Ref, Ref, Getter, Any, object, object]] = []

    def add(self, result: Ref, owner: Ref, get: Getter, key: Any, value: object) -> None:
        # Holding any other value gives a quick test, and keeps its id from being used again.
        same = _UNLIKE if isinstance(value, (nn.Module, Tensor, MethodType)) else value
        self._reads.append((result, owner, get, key, same, _mark(value)))

    def repeat(self, module: nn.Module) -> Values | None:
        """What the reads give now, or None if the trace no longer holds."""
        values: Values = {SELF: module}
        for result, owner, get, key, same, mark in self._reads:
            value = values[result] = get(values[owner], key)
            if value is not same and type(value) is not mark and _mark(value) != mark:
                return None
        return values
