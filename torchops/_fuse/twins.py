"""A twin is a function with its steps marked. This is what a survey leaves for later calls."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType, FunctionType, MethodType
from typing import Any, Literal, TypeVar, cast

from torch import nn

from torchops._fuse import sizes
from torchops._fuse.ops import Op
from torchops._fuse.report import Site
from torchops._fuse.rewrite import STEPS

T = TypeVar("T")
OVERRIDES = "_torchops_overrides"  # on a fused class's method: (itself, the stock class, its name)
STOCK = "_torchops_stock"  # on a fused class: the stock class


# What the survey expects a step to call, where that is more than an op or a twin. See roles.py.
Role = Literal[
    "product",  # a Linear, or an MLP, on a site's result
    "convolution",  # a convolution on the result of a norm's site
    "shortcut",  # a layer that a norm waits for
    "loss",  # a transformers model's loss function
    "cast",  # a Linear that may share its input's cast
    "linear",  # a Linear with a site of its own, which is in `Step.linears`
]


@dataclass(slots=True)
class LinearSites:
    bias: Site | None = None  # in which the activation after the Linear adds its bias
    padded: Site | None = None  # in which it runs at a better width


@dataclass(eq=False, slots=True)
class Step:
    """An operator or a call in the model's code that may be part of a site."""

    op: Op | None  # None for a call, whose callee decides
    literals: frozenset[float]  # the numbers that are written out in its function
    twins: dict[int, "Twin"] = field(default_factory=dict)  # of callees, by the id of their code
    sites: dict[int, Site] = field(default_factory=dict)  # by the id of the child that is running
    least: sizes.Least = field(default_factory=lambda: sizes.FORMULA)
    any_size: bool = False  # whether it is worth a formula on small tensors too
    roles: set[Role] = field(default_factory=set)  # of a call
    is_elementwise: bool = True  # false for a mean, a variance or a product
    is_join: bool = False  # whether it calls cat or stack on a pair that may be a rotary's turn
    of_casts: Site | None = None  # for the role "cast"
    linears: dict[int, LinearSites] = field(default_factory=dict)  # by the id of each that it calls
    is_unpacked: bool = False  # whether it is the right side of `a, b = ...`
    # Stands for `Queue.apply`, and may be quicker: see fast_paths.py.
    apply: Callable[..., Any] = field(default=lambda queue, *args: queue.apply(*args))

    def site(self, owner: int) -> Site | None:
        """Only in a loop over children can a step have several."""
        return self.sites.get(owner) or _only(self.sites)

    def linear(self, layer: object) -> LinearSites | None:
        return self.linears.get(id(layer)) or _only(self.linears)

    def allow(self, least: sizes.Least) -> None:
        self.least = sizes.Least(*map(min, self.least, least))


def _only(by_id: dict[int, T]) -> T | None:
    """A child may have been replaced since the survey, as in a replica of nn.DataParallel."""
    return next(iter(by_id.values())) if len(by_id) == 1 else None


@dataclass(eq=False, slots=True)
class Twin:
    function: FunctionType
    code: CodeType  # the function's when it was surveyed
    # Gives the rewritten code, for a call that starts with an idle queue or for any other.
    rewritten: Callable[[bool], CodeType] | None = None
    steps: tuple[Step, ...] = ()
    is_inlined: bool = False  # whether it takes and returns deferred values
    is_method: bool = False  # whether its first argument is a module
    wrapper: FunctionType | None = None  # for a decorator's: a copy that wraps a twin
    # A test of a call's arguments, if those of the last call were too small for every step. A call
    # that passes it runs the stock function.
    is_small: Callable[[Any, Any], bool] | None = None
    _made: list[Any] = field(default_factory=lambda: [None, None])  # of each rewritten code

    @property
    def has_sites(self) -> bool:
        return bool(self.steps or self.wrapper)

    def call(self, function: Any, queue: object, is_idle: bool, args: Any, kwargs: Any) -> Any:
        """Stands for a call of `function`, which has the same code but may have another closure."""
        twin = self._made[is_idle]
        if not (twin and function is self.function and twin.__defaults__ is function.__defaults__):
            if self.rewritten is None:
                is_wrapped = self.wrapper and function is self.function
                return (self.wrapper if is_wrapped else function)(*args, **kwargs)  # type: ignore[misc]
            twin = self._make(function, self.rewritten(is_idle))
            # Keyword defaults can be changed in place, which would go unnoticed.
            if function is self.function and not function.__code__.co_kwonlyargcount:
                self._made[is_idle] = twin
        if len(args) > (code := self.code).co_argcount and not code.co_flags & inspect.CO_VARARGS:
            return function(*args, **kwargs)  # whose error does not count the queue
        if kwargs:
            return twin(*args, **kwargs, _torchops_queue=queue)
        return twin(*args, _torchops_queue=queue)

    def _make(self, function: FunctionType, code: CodeType) -> FunctionType:
        defaults, closure = function.__defaults__, function.__closure__
        twin = FunctionType(code, function.__globals__, None, defaults, closure)
        twin.__kwdefaults__ = {STEPS: self.steps, **(function.__kwdefaults__ or {})}
        twin.__qualname__ = function.__qualname__
        return twin


class Twins(dict[str, Twin]):
    """Those of one module, by method. Its replicas share them, and a copy makes its own."""

    def __init__(self, recompute: bool) -> None:
        self.recompute, self.is_called = recompute, False

    def __reduce__(self) -> tuple[Any, ...]:
        return Twins, (self.recompute,)


def stock_class(kind: type[nn.Module]) -> type[nn.Module]:
    return cast(type[nn.Module], vars(kind).get(STOCK, kind))


def resolve(callee: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    """The stock function that a call comes down to, if no hook runs, and its arguments."""
    if isinstance(callee, nn.Module):
        forward: Any = type(callee).forward
        if type(forward) is not FunctionType:  # a property, say
            return None, args, kwargs
        if "forward" in callee.__dict__:
            callee = callee.forward
        elif OVERRIDES in forward.__dict__:
            callee, args = forward, (callee, *args)
        else:
            return forward, (callee, *args), kwargs
    elif type(type(callee).__call__) is FunctionType:
        callee = callee.__call__
    if type(callee) is functools.partial:
        callee, args, kwargs = callee.func, (*callee.args, *args), {**callee.keywords, **kwargs}
    if type(callee) is MethodType:
        callee, args = callee.__func__, (callee.__self__, *args)
    if type(callee) is FunctionType and (override := getattr(callee, OVERRIDES, None)):
        method, stock, name = override  # a decorator may have copied it from the method
        callee = getattr(stock, name) if method is callee else callee
    return callee, args, kwargs
