"""The class that a fused module has: its stock class, with a forward that runs a plan."""

import functools
import sys
from types import FunctionType
from typing import Any, cast

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.nn.utils.parametrize import is_parametrized

from torchops._fuse.emit import STALE
from torchops._fuse.plans import Programs
from torchops._fuse.reads import stock_class
from torchops._torch_private import is_exporting, is_in_torch_func, is_jit_tracing

_PLANS, _OFF = "_torchops_plans", "_torchops_off"
_classes: dict[tuple[type[nn.Module], bool], type[nn.Module]] = {}


def fused_class(stock: type[nn.Module], recompute: bool) -> type[nn.Module]:
    if (stock, recompute) not in _classes:
        _classes[stock, recompute] = _derive(stock, recompute)
    return _classes[stock, recompute]


def _derive(stock: type[nn.Module], recompute: bool) -> type[nn.Module]:
    @functools.wraps(stock.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # A compiler is shown the stock forward, and fuses it by itself.
        traced = is_dynamo_compiling() or is_exporting() or is_jit_tracing()
        if traced or is_in_torch_func() or type(self).forward is not forward:
            return stock.forward(self, *args, **kwargs)
        state = self.__dict__
        for program in state.get(_PLANS, ()):
            if (result := program(self, args, kwargs)) is not STALE:
                break
        else:
            result = NotImplemented
            if _OFF not in state:
                result = state.setdefault(_PLANS, Programs()).run_new(self, recompute, args, kwargs)
        return stock.forward(self, *args, **kwargs) if result is NotImplemented else result

    # Dynamo counts recompilations by code object, so each class has its own.
    function = cast(FunctionType, forward)
    function.__code__ = function.__code__.replace()

    def __reduce_ex__(self: nn.Module, protocol: int) -> Any:
        make, args, *rest = cast(Any, stock).__reduce_ex__(self, max(protocol, 2))
        if args != (fused,):
            return make, args, *rest
        if isinstance(rest[0], dict):
            rest[0] = {name: value for name, value in rest[0].items() if name != _PLANS}
        return blank, (stock, recompute), *rest

    members = {
        "__module__": stock.__module__,
        "__qualname__": stock.__qualname__,
        "__doc__": stock.__doc__,
        "__reduce_ex__": __reduce_ex__,
        "forward": forward,
        "_torchops_stock": stock,
    }
    fused: type[nn.Module] = cast(Any, type(stock))(stock.__name__, (stock,), members)
    return fused


def blank(stock: type[nn.Module], recompute: bool) -> nn.Module:
    """Pickles name this function, so its path and its arguments are a stored format."""
    return object.__new__(fused_class(stock, recompute))


def obstacle(module: nn.Module) -> str:
    """Why the module cannot take another class, if it cannot."""
    kind = stock_class(type(module))
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if "forward" in vars(module):
        return "its forward has been replaced on the instance"
    if is_parametrized(module) or (fsdp and isinstance(module, fsdp.FSDPModule)):
        return "its class is made by a parametrization or by fully_shard: fuse before those"
    if isinstance(module, torch.fx.GraphModule):
        return "torch.fx rewrites its class"
    if nn.modules.lazy.LazyModuleMixin in kind.__mro__:
        return "it is a lazy module"
    if any("__init_subclass__" in vars(base) for base in kind.__mro__[:-1]):
        return "its class watches for subclasses"
    return ""


def is_built_on_fused(module: nn.Module) -> bool:
    """Whether something, such as fully_shard, has derived the module's class from a fused one."""
    return hasattr(type(module), "_torchops_stock") and stock_class(type(module)) is type(module)


def switch(module: nn.Module, on: bool) -> None:
    """For a module that must keep a class which is built on a fused one."""
    if on:
        vars(module).pop(_OFF, None)
    else:
        vars(module)[_OFF] = True
        vars(module).pop(_PLANS, None)


def become(module: nn.Module, kind: type[nn.Module]) -> None:
    if type(module) is not kind:
        object.__setattr__(module, "__class__", kind)
        vars(module).pop(_PLANS, None)
        switch(module, on=True)
