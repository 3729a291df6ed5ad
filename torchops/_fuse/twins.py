"""A twin is a function with its steps marked. This is what a survey leaves for later calls."""

import functools
from dataclasses import dataclass, field
from types import CodeType, FunctionType, MethodType
from typing import Any, cast

from torch import nn

from torchops._fuse import sizes
from torchops._fuse.ops import Op
from torchops._fuse.report import Site
from torchops._fuse.rewrite import QUEUE, STEPS

OVERRIDES = "_torchops_overrides"  # on a fused class's method: (itself, the stock class, its name)
STOCK = "_torchops_stock"  # on a fused class: the stock class


@dataclass(eq=False, slots=True)
class Step:
    """An operator or a call in the model's code that may be part of a site."""

    op: Op | None  # None for a call, whose callee decides
    literals: frozenset[float]  # the numbers that are written out in its function
    twins: dict[int, "Twin"] = field(default_factory=dict)  # of callees, by the id of their code
    sites: dict[int, Site] = field(default_factory=dict)  # by the id of the child that is running
    too_small: dict[int, list[Any]] = field(default_factory=dict)  # as in `Twin`, by the same ids
    least: sizes.Least = field(default_factory=lambda: sizes.FORMULA)
    any_size: bool = False  # whether it is worth a formula on small tensors too
    is_product: bool = False  # whether it calls a Linear, or an MLP, on a site's result
    is_convolution: bool = False  # whether it calls a convolution on the result of a norm's site
    is_shortcut: bool = False  # whether it calls a layer that a norm waits for
    reduces: bool = False  # whether it is a mean or a variance
    is_join: bool = False  # whether it calls cat or stack on a pair that may be a rotary's turn
    is_loss: bool = False  # whether it calls a transformers model's loss function
    of_casts: Site | None = None  # if it calls a Linear that may share its input's cast
    is_unpacked: bool = False  # whether it is the right side of `a, b = ...`

    def site(self, owner: int) -> Site | None:
        """Only in a loop over children can a step have several."""
        return next(iter(self.sites.values())) if len(self.sites) == 1 else self.sites.get(owner)

    def allow(self, least: sizes.Least) -> None:
        self.least = sizes.Least(*map(min, self.least, least))


@dataclass(eq=False, slots=True)
class Twin:
    function: FunctionType
    code: CodeType  # the function's when it was surveyed
    rewritten: CodeType | None = None
    steps: tuple[Step, ...] = ()
    is_inlined: bool = False  # whether it takes and returns deferred values
    wrapper: FunctionType | None = None  # for a decorator's: a copy that wraps a twin
    # The arguments' sizes in the last call, if its tensors were too small for every step. A call
    # with the same sizes runs the stock function.
    too_small: list[Any] | None = None

    @property
    def has_sites(self) -> bool:
        return bool(self.steps or self.wrapper)

    def bind(self, function: FunctionType, queue: object) -> Any:
        """What to call for `function`, which has the same code but may have another closure."""
        if self.rewritten is None:
            return self.wrapper if self.wrapper and function is self.function else function
        defaults, closure = function.__defaults__, function.__closure__
        twin = FunctionType(self.rewritten, function.__globals__, None, defaults, closure)
        twin.__kwdefaults__ = {QUEUE: queue, STEPS: self.steps, **(function.__kwdefaults__ or {})}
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
        is_plain = type(type(callee).forward) is FunctionType  # and not a property
        callee = callee.forward if is_plain else None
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
