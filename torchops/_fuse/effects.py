"""A plan's reads are all made before it runs. This refuses those that its own calls may outdate."""

import functools
from types import FunctionType, MethodType, ModuleType

from torch import nn

from torchops._fuse.bytecode import Refusal
from torchops._fuse.program import Ref

_FIXED = (ModuleType, FunctionType, MethodType, functools.partial, type, tuple)


def check_owner(owner: object, called: list[tuple[Ref, object]]) -> None:
    """Refuses a read from `owner` once the children and the outside code in `called` have run."""
    if isinstance(owner, nn.Module):
        modules = (callee.modules() for _, callee in called if isinstance(callee, nn.Module))
        if any(owner is module for tree in modules for module in tree):
            raise Refusal("it looks into a child that has run")
    elif called and not isinstance(owner, _FIXED):
        raise Refusal(f"it looks into a {type(owner).__name__} that earlier calls may change")
