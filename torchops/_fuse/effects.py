"""A plan's reads are all made before it runs. This refuses those that its own calls may outdate."""

import functools
from types import FunctionType, MethodType, ModuleType

from torch import nn
from torch.nn.modules import module as every

from torchops._fuse.bytecode import Refusal
from torchops._fuse.program import Ref

_FIXED = (ModuleType, FunctionType, MethodType, functools.partial, type, tuple)


def has_hooks(module: nn.Module) -> bool:
    """Whether a forward hook may run in a call of the module."""
    if module._forward_hooks or module._forward_pre_hooks:
        return True
    if every._global_forward_hooks or every._global_forward_pre_hooks:
        return True
    children = module._modules
    return bool(children) and any(has_hooks(each) for each in children.values() if each is not None)


def check_owner(owner: object, called: list[tuple[Ref, object]]) -> None:
    """Refuses a read from `owner` once the children and the outside code in `called` have run."""
    if isinstance(owner, nn.Module):
        modules = (callee.modules() for _, callee in called if isinstance(callee, nn.Module))
        if any(owner is module for tree in modules for module in tree):
            raise Refusal("it looks into a child that has run")
    elif called and not isinstance(owner, _FIXED):
        raise Refusal(f"it looks into a {type(owner).__name__} that earlier calls may change")
