"""Shows a formula's plain function to tools that handle functions, and know nothing of ops.

The decorator puts an op where the function would have been, so they do not find it by its name.
"""

import dis
import functools
import sys
import traceback
from collections.abc import Callable
from types import FunctionType
from typing import Any


def find(named: Any, without: str = "") -> Any:
    """What pickle would find under the name of `named`, less the suffix `without`."""
    found = sys.modules.get(named.__module__)
    for part in getattr(named, "__qualname__", "").removesuffix(without).split("."):
        found = getattr(found, part, None)
    return found


def mirror(fn: FunctionType, copy: FunctionType, attribute: str) -> FunctionType:
    """Brings `copy` up to date with `fn`, and names it as this attribute of fn's op.

    pickle stores the copy by that name. cloudpickle, which joblib, Ray and Dask use, stores its
    code, as for any function of `__main__`: a worker has another `__main__`.
    """
    functools.update_wrapper(copy, fn)
    del copy.__wrapped__  # type: ignore[attr-defined]
    for part in ("__code__", "__defaults__", "__kwdefaults__"):
        setattr(copy, part, getattr(fn, part))
    copy.__qualname__ = f"{fn.__qualname__}.{attribute}"
    return copy


def offer_to_autoreload(fn: Callable[..., Any]) -> None:
    """Keeps a module's function among its globals, where IPython's %autoreload will update it.

    An op that was imported with `from module import name` then follows an edit, as a function does.
    """
    if "IPython" not in sys.modules or not isinstance(fn, FunctionType):
        return
    name = _assigned_name(fn) if fn.__name__ == "<lambda>" else fn.__qualname__
    package = str(fn.__module__).partition(".")[0]
    if name and "<locals>" not in fn.__qualname__ and package not in ("__main__", "torch"):
        fn.__globals__[f"_torchops_plain_{name}"] = fn


def _assigned_name(fn: FunctionType) -> str | None:
    """The `name` of the statement `name = elementwise(lambda ...)` that is being run, if any."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals is fn.__globals__:
            later = (i for i in dis.get_instructions(frame.f_code) if i.offset > frame.f_lasti)
            step = next((i for i in later if i.opname != "EXTENDED_ARG"), None)
            return (
                f"{fn.__qualname__}{step.argval}" if step and step.opname == "STORE_NAME" else None
            )
    return None
