"""The class that a fused module has: its stock class, with methods that call their twins."""

import abc
import functools
import inspect
import sys
import weakref
from types import FunctionType, MethodType
from typing import Any, cast

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.nn.utils.parametrize import is_parametrized

from torchops._fuse.exact_class import wrapping_hook
from torchops._fuse.findings import Findings
from torchops._fuse.queue import enter
from torchops._fuse.survey import twin_of
from torchops._fuse.twins import OVERRIDES, STOCK, Twins, stock_class
from torchops._torch_private import saved_tensors_hooks

# transformers reaches the second by way of its registry of ways to run experts.
_METHODS = ("forward", "_apply_gate")
_TWINS = "_torchops_twins"
_classes: weakref.WeakValueDictionary[Any, type[nn.Module]] = weakref.WeakValueDictionary()


def methods_of(kind: type[nn.Module]) -> dict[str, Any]:
    """The stock functions that a fused class overrides."""
    stock = getattr(kind, STOCK, kind)
    found = {name: inspect.getattr_static(stock, name, None) for name in _METHODS}
    return {name: function for name, function in found.items() if type(function) is FunctionType}


def _override(stock: type[nn.Module], name: str) -> Any:
    @functools.wraps(getattr(stock, name))
    def method(*args: Any, **kwargs: Any) -> Any:
        function = getattr(stock, name)
        if is_dynamo_compiling():  # It is shown the stock code, and fuses that by itself.
            return function(*args, **kwargs)
        twins = args[0].__dict__.get(_TWINS)
        if twins is None or type(function) is not FunctionType:
            return function(*args, **kwargs)
        twin = twins.get(name)
        if twin is None or twin.code is not function.__code__:
            twin = twins[name] = twin_of(function, args[:1], Findings("", args[0], twins))
        elif twin.is_small and twin.is_small(args, kwargs) and not saved_tensors_hooks():
            return function(*args, **kwargs)  # as `enter` would, a little later
        return enter(twins, twin, function, args, kwargs)

    # Dynamo counts recompilations by code object, so each class has its own.
    cast(FunctionType, method).__code__ = cast(FunctionType, method).__code__.replace()
    setattr(method, OVERRIDES, (method, stock, name))
    return method


def fused_class(stock: type[nn.Module]) -> type[nn.Module]:
    if known := _classes.get(stock):
        return known

    def __reduce_ex__(self: nn.Module, protocol: int) -> Any:
        make, args, *rest = cast(Any, stock).__reduce_ex__(self, max(protocol, 2))
        if args != (fused,):
            return make, args, *rest
        if isinstance(rest[0], dict):
            rest[0] = {name: value for name, value in rest[0].items() if name != _TWINS}
        return blank, (stock, getattr(vars(self).get(_TWINS), "recompute", False)), *rest

    members = {name: getattr(stock, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {name: _override(stock, name) for name in methods_of(stock)}
    # A class method is given the stock class, since it may set that class's attributes.
    found = {name: inspect.getattr_static(stock, name) for name in dir(stock) if name[:2] != "__"}
    members |= {n: getattr(stock, n) for n, member in found.items() if type(member) is classmethod}
    members |= {"__reduce_ex__": __reduce_ex__, STOCK: stock}
    # A metaclass or an `__init_subclass__` may register the class, so it is made without them.
    make: Any = abc.ABCMeta.__new__ if isinstance(stock, abc.ABCMeta) else type.__new__
    is_watched = any("__init_subclass__" in vars(base) for base in stock.__mro__[:-1])
    fused = make(type(stock), stock.__name__, (nn.Module if is_watched else stock,), members)
    fused.__bases__ = (stock,)
    if wrap := wrapping_hook(stock):
        wrap(fused)
    return _classes.setdefault(stock, fused)


def blank(stock: type[nn.Module], recompute: bool) -> nn.Module:
    """Pickles name this function, so its path and its arguments are a stored format."""
    module = object.__new__(fused_class(stock))
    vars(module)[_TWINS] = Twins(recompute)
    return module


def is_built_on_fused(module: nn.Module) -> bool:
    """Whether something, such as fully_shard, has derived the module's class from a fused one."""
    return hasattr(type(module), STOCK) and stock_class(type(module)) is type(module)


def obstacle(module: nn.Module) -> str:
    """Why the module cannot take another class, if it cannot."""
    kind, fsdp = stock_class(type(module)), sys.modules.get("torch.distributed.fsdp")
    if "forward" in vars(module) and not _bound_forwards(module):
        return "its forward has been replaced on the instance"
    if is_parametrized(module) or (fsdp and isinstance(module, fsdp.FSDPModule)):
        return "its class is made by a parametrization or by fully_shard: fuse before those"
    if isinstance(module, (torch.fx.GraphModule, nn.modules.lazy.LazyModuleMixin)):
        return "PyTorch changes the class of a graph module or a lazy one"
    if kind.__reduce__ is not object.__reduce__ or hasattr(kind, "__getnewargs__"):
        return "it has its own way to be pickled, which would name the subclass"
    try:
        fused_class(kind)
    except TypeError:
        return "its class cannot be given a subclass"
    return ""


def _bound_forwards(module: nn.Module) -> list[str]:
    """The attributes that hold its class's forward, as accelerate's wrapper leaves them."""
    own = type(module).forward, getattr(type(module), STOCK, type(module)).forward
    methods = ((n, m) for n, m in vars(module).items() if type(m) is MethodType)
    return [name for name, m in methods if m.__self__ is module and m.__func__ in own]


def change(module: nn.Module, kind: type[nn.Module], twins: Twins | None) -> Any:
    """Returns the class and the twins that it had."""
    before, names = (type(module), vars(module).pop(_TWINS, None)), _bound_forwards(module)
    if twins is not None:
        vars(module)[_TWINS] = twins
    if type(module) is not kind:
        object.__setattr__(module, "__class__", kind)
        vars(module).update(dict.fromkeys(names, MethodType(kind.forward, module)))
    return before
