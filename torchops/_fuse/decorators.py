"""The twin of a decorated function: a copy of the wrapper, with a twin in its closure."""

from types import CellType, FunctionType, MethodType
from typing import Any

from torchops._fuse.lookup import contents
from torchops._fuse.queue import enter
from torchops._fuse.twins import Twin, Twins
from torchops._torch_private import HOMES_OF_CONTEXT_DECORATORS


def decorated(function: Any) -> FunctionType | None:
    """The function that a decorator's wrapper has in its closure."""
    if type(function) is not FunctionType:
        return None
    # Of PyTorch's decorators, only context managers: the others compile or transform the function.
    home = function.__globals__.get("__name__", "")
    if home.startswith("torch.") and home not in HOMES_OF_CONTEXT_DECORATORS:
        return None
    held = (f for f in map(contents, function.__closure__ or ()) if type(f) is FunctionType)
    inner = getattr(function, "__wrapped__", None)
    return next(
        (f for f in held if f is inner or f.__name__ == "forward" != function.__name__), None
    )


class _Entry:
    """Calls a twin. It has the function's attributes, since a wrapper may use them."""

    def __init__(self, twin: Twin, twins: Twins) -> None:
        super().__setattr__("_twin", twin)
        super().__setattr__("_twins", twins)

    def __getattribute__(self, name: str) -> Any:
        own = super().__getattribute__
        is_own = name in ("_twin", "_twins", "__get__", "__call__")
        return own(name) if is_own else getattr(own("_twin").function, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._twin.function, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._twin.function, name)

    def __get__(self, owner: object, kind: type | None = None) -> Any:
        return self if owner is None else MethodType(self, owner)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._twin.function

    def __hash__(self) -> int:
        return hash(self._twin.function)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        twin = self._twin
        if twin.function.__code__ is twin.code:
            return enter(self._twins, twin, twin.function, args, kwargs)
        self._twins.clear()  # It has been edited, so the next call surveys again.
        return twin.function(*args, **kwargs)


def wrapped(wrapper: FunctionType, twin: Twin, twins: Twins) -> Twin | None:
    """`twin` is that of the function that `wrapper` decorates."""
    if not twin.has_sites:
        return None
    entry = CellType(_Entry(twin, twins))
    cells = [entry if contents(c) is twin.function else c for c in wrapper.__closure__ or ()]
    copy = FunctionType(
        wrapper.__code__, wrapper.__globals__, None, wrapper.__defaults__, (*cells,)
    )
    copy.__kwdefaults__ = wrapper.__kwdefaults__
    return Twin(wrapper, wrapper.__code__, wrapper=copy)
