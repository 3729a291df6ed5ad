"""The decorator, and the step from a call's arguments to the trace that fits them."""

import functools
import warnings
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, Generic, NamedTuple, ParamSpec, SupportsIndex, TypeVar, cast, overload

import torch
from torch import Tensor
from torch.nn import Parameter

from torchops._elementwise import by_name, named, trace
from torchops._elementwise.arguments import caller, defaults_by_count, identities, is_number
from torchops._elementwise.constants import is_constant, key_of
from torchops._elementwise.formula import Formula
from torchops._elementwise.graph import FLOATS
from torchops._elementwise.outside import Snapshot
from torchops._elementwise.trace import MAX_INPUTS, Input, Trace
from torchops._inspection import Launch, note
from torchops._interop import dtensor, local_tensor, tracers
from torchops._interop.route import is_traced
from torchops._native import ops
from torchops._torch_private import (
    function_of,
    is_any_autocast_enabled,
    is_pending,
    is_transformed,
    local_shard,
)

P = ParamSpec("P")
R = TypeVar("R")

# Each of these is on the path of every call.
_elementwise = function_of(ops._elementwise.default)
_is_grad_enabled, _default_dtype = torch.is_grad_enabled, torch.get_default_dtype

_TOO_MANY_TRACES = 64


class _Variant(NamedTuple):
    trace: Trace
    handle: Tensor


_Variants = dict[tuple[object, ...], list[_Variant]]


class ElementwiseOp(Generic[P, R]):
    """What `elementwise` returns. `__wrapped__` is the plain function."""

    __prepare_scriptable__ = tracers.refuse_script

    def __init__(self, fn: Callable[P, R], name: str | None) -> None:
        functools.update_wrapper(self, _plain(fn), updated=())
        self._given, self._name = fn, name
        self._fn: Callable[P, R] = _plain(fn)
        self._label = f"torchops.elementwise({name or getattr(fn, '__name__', 'formula')})"
        self._defaults = defaults_by_count(self._fn)
        self._by_snapshot: dict[object, _Variants] = {}
        # A guard that fails at once: the function may name what is defined after it.
        self._state: tuple[Any, Any, _Variants] = ([(object, None)], None, {})
        self._traces = 0
        by_name.offer_to_autoreload(self._fn)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if is_traced():
            return self._fn(*args, **kwargs)
        key: list[object] = [
            _is_grad_enabled(),
            _default_dtype(),
            is_any_autocast_enabled() and _autocast(),
        ]
        values: Sequence[Any] = args
        keywords = kwargs
        if defaults := self._defaults.get(len(args)):
            keywords = {**defaults, **kwargs}  # type: ignore[assignment]
        if keywords:
            values = (*args, *keywords.values())
            key.append(tuple(keywords))

        tensors: list[Tensor] = []
        scalars: list[Any] = []
        sharded = False
        for value in values:
            kind = type(value)
            if kind is Tensor or kind is Parameter:
                tensors.append(value)
                key.append((value.dtype, not value.ndim, value.requires_grad, value.get_device()))
            elif kind is float or is_number(value):
                scalars.append(value)
                key.append(kind)
            elif is_constant(value):
                key.append(key_of(value))
            elif dtensor.is_distributed(value):
                sharded = True
                tensors.append(value)
                key.append((value.dtype, not value.ndim, value.requires_grad, value.get_device()))
            elif is_pending(value) and not is_transformed():
                plain = {name: local_tensor.awaited(value) for name, value in kwargs.items()}
                return self(*map(local_tensor.awaited, args), **plain)
            elif isinstance(value, (torch.SymInt, torch.SymFloat)) or hasattr(
                kind, "__torch_function__"
            ):
                return self._unfused(*args, **kwargs)
            else:
                raise TypeError(
                    f"{self._label}: an argument must be a tensor, a number or another constant, "
                    f"but one is a {kind.__name__}"
                )

        guards, snapshot, variants = self._state
        for read, seen in guards:
            if read() is not seen:
                if not _can_fuse(tensors):
                    return self._unfused(*args, **kwargs)
                snapshot, variants = self._look_outside()
                if self._defaults.get(len(args)) != defaults:
                    return self(*args, **kwargs)
                break
        if snapshot.inspects:
            key.append(identities(values, snapshot))

        signature = tuple(key)
        variant, run_time = _find(variants.get(signature, ()), scalars)
        if variant is None:
            if not _can_fuse(tensors):
                return self._unfused(*args, **kwargs)
            with trace.lock:  # for which a thread that is making the same trace may have waited
                found = variants.setdefault(signature, [])
                if _find(found, scalars)[0] is None:
                    found.insert(
                        0, self._trace(snapshot, values, tuple(keywords), tensors, scalars)
                    )
            variant, run_time = _find(found, scalars)
            assert variant is not None

        traced, handle = variant
        if traced.channel_weights:
            self._lay_along_channels(tensors, traced.channel_weights)
        if sharded:
            outputs = _on_shards(variant, tensors, run_time)
        elif scalars:
            outputs = _elementwise(handle, tensors, run_time)
        else:
            outputs = _elementwise(handle, tensors)
        if not outputs:
            return self._unfused(*args, **kwargs)
        return traced.results.assemble(outputs, tensors)  # type: ignore[no-any-return]

    def _unfused(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        note(Launch(self._label.removeprefix("torchops."), "reference"))
        return self._fn(*args, **kwargs)

    def _look_outside(self) -> tuple[Snapshot, _Variants]:
        snapshot = Snapshot(self._label, self._fn, _plain)
        variants = self._by_snapshot.setdefault(snapshot.key, {})
        self._defaults = defaults_by_count(self._fn)
        self._state = (snapshot.guards, snapshot, variants)
        return snapshot, variants

    def _trace(
        self,
        snapshot: Snapshot,
        values: Sequence[Any],
        keywords: tuple[str, ...],
        tensors: list[Tensor],
        scalars: list[float],
    ) -> _Variant:
        if not 1 <= len(tensors) <= MAX_INPUTS:
            raise RuntimeError(
                f"{self._label}: it must take 1 to {MAX_INPUTS} tensors, but got {len(tensors)}"
            )
        for x in tensors:
            if x.dtype not in FLOATS:
                raise RuntimeError(
                    f"{self._label}: a tensor must be float16, bfloat16, float32 or float64, but "
                    f"one is {x.dtype}"
                )
        device = next((x.device for x in tensors if not x.is_cpu), tensors[0].device)
        inputs = [
            Input(x.dtype, min(x.dim(), 1), x.requires_grad and _is_grad_enabled()) for x in tensors
        ]
        snapshot.check_constants(tuple(filter(is_constant, values)))
        call = caller(snapshot, values, keywords)
        traced = trace.trace(self._label, self._fn, call, inputs, scalars, device)

        self._traces += 1
        if self._traces == _TOO_MANY_TRACES:
            warnings.warn(
                f"{self._label} has been traced {self._traces} times, and each may compile. A "
                "number that keeps changing should be an argument, and stay out of math.*",
                stacklevel=3,
            )
        return _Variant(traced, Formula(self._label, traced, call, scalars, device).handle())

    def _lay_along_channels(self, tensors: list[Tensor], weights: dict[int, int]) -> None:
        """Reshapes each weight of a prelu to lie along axis 1, as F.prelu does."""
        for i, shaped_by in weights.items():
            shapes = [x.shape for j, x in enumerate(tensors) if shaped_by >> j & 1]
            rank = max(map(len, shapes), default=0)
            channels = max(s[1 - rank] for s in shapes if len(s) >= rank - 1) if rank > 1 else 1
            if tensors[i].shape not in ((1,), (channels,)):
                raise RuntimeError(
                    f"{self._label}: the weight of prelu must have 1 or {channels} elements, but "
                    f"has shape {list(tensors[i].shape)}"
                )
            tensors[i] = tensors[i].reshape([-1, *[1] * (rank - 2)] if rank > 1 else [])

    def __repr__(self) -> str:
        return self._label

    def __deepcopy__(self, memo: object) -> "ElementwiseOp[P, R]":
        return self  # as for any function

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        if by_name.find(self) is not self:
            return functools.partial(elementwise, name=self._name), (self._given,)
        # Before protocol 4, pickle stores a dotted name by way of its owner, which is this op.
        if self.__module__ == "__main__" and int(protocol) >= 4 and type(self._fn) is FunctionType:
            return _restore, (self._portable, self._name)
        return self.__qualname__  # type: ignore[no-any-return]

    @property
    def _portable(self) -> FunctionType:
        """Pickles name this attribute, so it is a stored format."""
        fn = cast(FunctionType, self._fn)
        blank = FunctionType(fn.__code__, fn.__globals__, closure=fn.__closure__)
        return by_name.mirror(fn, vars(self).setdefault("_copy", blank), "_portable")


def _restore(portable: Callable[..., Any], name: str | None) -> Any:
    """Pickles name this function, so its path and its arguments are a stored format."""
    if by_name.find(portable) is portable:  # it came by name, from the op that is defined here
        return by_name.find(portable, without="._portable")
    portable.__qualname__ = portable.__qualname__.removesuffix("._portable")
    return elementwise(portable, name=name)


def _find(
    variants: Sequence[_Variant], scalars: list[float]
) -> tuple[_Variant | None, list[float] | None]:
    """The first whose trace holds for these number arguments, and the numbers that it takes."""
    run_time = None
    for variant in variants:
        if not scalars or (run_time := variant.trace.tape.replay(scalars)) is not None:
            return variant, run_time
    return None, None


def _plain(value: Any) -> Any:
    value = named.resolve(value)
    return value._fn if isinstance(value, ElementwiseOp) else value


def _can_fuse(tensors: list[Tensor]) -> bool:
    if any(map(dtensor.is_distributed, tensors)):
        if not dtensor.can_take(tensors):
            return False
        tensors = [
            (local_shard(x) if dtensor.is_distributed(x) else x).new_empty(0) for x in tensors
        ]
    return not tensors or bool(ops._can_fuse.default(tensors))


def _on_shards(variant: _Variant, tensors: list[Tensor], numbers: object) -> list[Tensor]:
    """A call on DTensors, if each result is full-size and each rank can sum its own gradients."""
    if not _can_fuse(tensors):
        return []
    shapes = [x.shape for x in tensors]
    shape = torch.broadcast_shapes(*shapes)
    for output in variant.trace.outputs:
        own = [s for i, s in enumerate(shapes) if output.shaped_by >> i & 1]
        if torch.broadcast_shapes(*own) != shape:
            return []
    if variant.trace.has_custom_backward and len(set(shapes)) > 1:
        return []
    operands = [(x, dtensor.broadcast_axes(x, shape)) for x in tensors]
    cuts = dtensor.Cuts(operands)
    results = _elementwise(variant.handle, [cuts.local(*each) for each in operands], numbers)
    return [cuts.whole(result, shape) for result in results]


def _autocast() -> tuple[object, ...]:
    return tuple(
        torch.is_autocast_enabled(d) and torch.get_autocast_dtype(d) for d in ("cpu", "cuda")
    )


@overload
def elementwise(fn: Callable[P, R], /, *, name: str | None = None) -> Callable[P, R]: ...
@overload
def elementwise(*, name: str | None = None) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def elementwise(fn: Any = None, /, *, name: str | None = None) -> Any:
    """Makes an elementwise function of tensors one fused kernel forward, and one backward.

    It is traced and compiled at its first call. docs/elementwise.md has what it may contain.

    Args:
        name: With `"mylib::snake"`, the op is also `torch.ops.mylib.snake`.
    """
    if fn is None:
        return functools.partial(elementwise, name=name)
    if not callable(fn):
        raise TypeError(
            f"torchops.elementwise: expected a function, but got a {type(fn).__name__}. A name is "
            "given as name=..."
        )
    op = ElementwiseOp(named.resolve(fn), name)
    if name is not None:
        named.register(name, op, _plain(fn))
    return op
