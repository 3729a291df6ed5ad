"""Shows a formula's plain function to tools that handle functions, and know nothing of ops.

The decorator puts an op where the function would have been, so they do not find it by its name.
"""

import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any


def find(named: Any, without: str = "") -> Any:
    """What pickle would find under the name of `named`, less the suffix `without`."""
    found = sys.modules.get(named.__module__)
    for part in getattr(named, "__qualname__", "").removesuffix(without).split("."):
        found = getattr(found, part, None)
    return found


def portable(fn: Callable[..., Any], attribute: str) -> FunctionType | None:
    """A copy of `fn` that is named as this attribute of its op.

    pickle stores it by that name. cloudpickle, which joblib, Ray and Dask use, stores its code, as
    for any function of `__main__`: a worker has another `__main__`.
    """
    if not isinstance(fn, FunctionType):
        return None
    copy = FunctionType(fn.__code__, fn.__globals__, fn.__name__, fn.__defaults__, fn.__closure__)
    copy.__kwdefaults__, copy.__annotations__ = fn.__kwdefaults__, fn.__annotations__
    copy.__module__, copy.__qualname__ = fn.__module__, f"{fn.__qualname__}.{attribute}"
    vars(copy).update(vars(fn))
    return copy


def offer_to_autoreload(fn: Callable[..., Any]) -> None:
    """Keeps a module's function among its globals, where IPython's %autoreload will update it.

    An op that was imported with `from module import name` then follows an edit, as a function does.
    """
    if "IPython" not in sys.modules or not isinstance(fn, FunctionType):
        return
    package = str(fn.__module__).partition(".")[0]
    if fn.__qualname__.isidentifier() and package not in ("__main__", "torch"):
        fn.__globals__[f"_torchops_plain_{fn.__qualname__}"] = fn
