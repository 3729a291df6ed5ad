"""The decorator, and the step from a call's arguments to the trace that fits them."""

import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from types import FunctionType, MethodType
from typing import Any, Generic, ParamSpec, SupportsIndex, TypeVar, cast, overload

import torch
from torch import Tensor
from torch.nn import Parameter

from torchops._elementwise import by_name, foreach, named, sharded, trace, variants
from torchops._elementwise.arguments import (
    caller,
    defaults_by_count,
    identities,
    is_number,
    name_at,
)
from torchops._elementwise.constants import is_constant, key_of
from torchops._elementwise.formula import Formula
from torchops._elementwise.graph import DTYPES
from torchops._elementwise.methods import Bound, Method, is_method
from torchops._elementwise.outside import Snapshot
from torchops._elementwise.refusal import located
from torchops._elementwise.trace import MAX_INPUTS, Input
from torchops._elementwise.variants import Selection, Variant
from torchops._inspection import Launch, note
from torchops._interop import dtensor, local_tensor, tracers
from torchops._interop.route import is_traced
from torchops._native import ops
from torchops._torch_private import (
    function_of,
    is_any_autocast_enabled,
    is_pending,
    is_transformed,
)

P = ParamSpec("P")
R = TypeVar("R")

# Each of these is on the path of every call.
_elementwise = function_of(ops._elementwise.default)
_is_grad_enabled, _default_dtype = torch.is_grad_enabled, torch.get_default_dtype

# An op warns at so many values of a number that Python needs, and at so many traces in all.
_TOO_MANY_VALUES, _TOO_MANY_TRACES = 6, 64

_Variants = dict[tuple[object, ...], list[Variant]]


class ElementwiseOp(Generic[P, R]):
    """What `elementwise` returns. `__wrapped__` is the plain function."""

    __prepare_scriptable__ = tracers.refuse_script
    _method: Method | None = None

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
        self._may_write = True
        by_name.offer_to_autoreload(self._fn)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if is_traced():
            return self._fn(*args, **kwargs)
        if selection := self._select(args, kwargs):
            variant, tensors, numbers, views, is_sharded = selection
            traced, handle = variant.trace, variant.handle
            if traced.written:
                if returned := foreach.launch(self._label, [selection], [0], [tensors]):
                    return returned[0]  # type: ignore[no-any-return]
                outputs = []
            elif is_sharded:
                outputs = sharded.results(traced, handle, tensors, numbers, views)
            elif numbers or views:
                outputs = _elementwise(handle, tensors, numbers, views)
            else:
                outputs = _elementwise(handle, tensors)
            if outputs:
                if traced.returns_its_output:
                    return outputs[0]  # type: ignore[return-value]
                return traced.returned(outputs, tensors, numbers)  # type: ignore[no-any-return]
        return self._unfused(args, kwargs)

    def _unfused(self, args: Any, kwargs: Any) -> R:
        note(Launch(self._label.removeprefix("torchops."), "reference"))
        return self._fn(*args, **kwargs)

    def foreach(self, /, *args: Any, **kwargs: Any) -> list[R] | None:
        """Calls the formula for each place of the arguments that are lists, in a few launches.

        Any other argument is the same for each call. If one call is refused, nothing is written.

        Returns:
            What each call returned, or None if the formula returns nothing.
        """
        lists = foreach.Lists(self._label, args, kwargs, functools.partial(name_at, self._fn))
        if is_traced():
            members = [lists.member(i) for i in range(lists.count)]
            returned = [self._fn(*own, **keywords) for own, keywords in members]
        else:
            returned = foreach.run(self._label, lists, self._select, self)
        return returned if not returned or any(each is not None for each in returned) else None

    def _select(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], may_trace: bool = True
    ) -> Selection | None:
        """The trace that fits a call, which is made if need be. None for the plain function."""
        key: list[object] = [
            _is_grad_enabled(),
            _default_dtype(),
            is_any_autocast_enabled() and trace.autocast_dtypes(),
        ]
        values: Sequence[Any] = args
        keywords = kwargs
        if defaults := self._defaults.get(len(args)):
            keywords = {**defaults, **kwargs}
        if keywords:
            values = (*args, *keywords.values())
            key.append(tuple(keywords))

        tensors: list[Tensor] = []
        scalars: list[Any] = []
        is_sharded = False
        for value in values:
            kind = type(value)
            if kind is Tensor or kind is Parameter:
                tensors.append(value)
                key.append((value.dtype, not value.ndim, value.requires_grad, value.get_device()))
            elif self._method and args and value is args[0] and _is_object(value):
                return self._method.select(args, kwargs)
            elif kind is float or is_number(value):
                scalars.append(value)
                key.append(kind)
            elif is_constant(value):
                key.append(key_of(value))
            elif dtensor.is_distributed(value):
                is_sharded = True
                tensors.append(value)
                key.append((value.dtype, not value.ndim, value.requires_grad, value.get_device()))
            elif is_pending(value) and not is_transformed():
                plain = {name: local_tensor.awaited(value) for name, value in kwargs.items()}
                return self._select((*map(local_tensor.awaited, args),), plain, may_trace)
            elif not _is_object(value):
                return None
            else:
                places = dict(zip(map(id, values), (*range(len(args)), *keywords), strict=True))
                remedy = ". For lists, call its `foreach`, with each as a list" * isinstance(
                    value, Iterable
                )
                name = name_at(self._fn, places[id(value)])
                raise TypeError(
                    f"{self._label}: an argument must be a tensor, a number or another constant, "
                    f"but one is a {kind.__name__}: `{name}`{remedy}"
                )

        guards, snapshot, known = self._state
        for read, seen in guards:
            if read() is not seen:
                if not sharded.can_fuse(tensors):
                    return None
                snapshot, known = self._look_outside()
                if self._defaults.get(len(args)) != defaults:
                    return self._select(args, kwargs, may_trace)
                break
        if snapshot.inspects:
            key.append(identities(values, snapshot))

        signature = tuple(key)
        if selection := variants.select(known.get(signature, ()), tensors, scalars, is_sharded):
            return selection
        if not may_trace or not sharded.can_fuse(tensors):
            return None
        with trace.lock:  # for which a thread that is making the same trace may have waited
            found = known.setdefault(signature, [])
            if not variants.select(found, tensors, scalars, is_sharded):
                found.insert(0, self._trace(snapshot, values, (*keywords,), tensors, scalars))
                self._warn_of_traces(found, values, (*keywords,))
        selection = variants.select(found, tensors, scalars, is_sharded)
        assert selection is not None
        return selection

    def _look_outside(self) -> tuple[Snapshot, _Variants]:
        snapshot = Snapshot(self._label, self._fn, _plain)
        known = self._by_snapshot.setdefault(snapshot.key, {})
        self._defaults = defaults_by_count(self._fn)
        self._state = (snapshot.guards, snapshot, known)
        return snapshot, known

    def _trace(
        self,
        snapshot: Snapshot,
        values: Sequence[Any],
        keywords: tuple[str, ...],
        tensors: list[Tensor],
        scalars: list[float],
    ) -> Variant:
        if not 1 <= len(tensors) <= MAX_INPUTS:
            raise snapshot.refusal(
                f"it must take 1 to {MAX_INPUTS} tensors, but got {len(tensors)}"
            )
        places = _places(values, keywords, torch.is_tensor)
        inputs = []
        for x, place in zip(tensors, places, strict=True):
            name = name_at(self._fn, place)
            if x.dtype not in DTYPES:
                raise snapshot.refusal(
                    f"`{name}` is {x.dtype}, but a tensor must be bool, uint8, a signed integer, "
                    "or a float of 16 bits or more. Cast it before the call"
                )
            requires_grad = x.requires_grad and _is_grad_enabled()
            inputs.append(Input(x.dtype, min(x.dim(), 1), requires_grad, x.shape, name))
        device = next((x.device for x in tensors if not x.is_cpu), tensors[0].device)
        snapshot.check_constants(tuple(filter(is_constant, values)))
        call = caller(snapshot, values, keywords)
        traced = trace.trace(self._label, self._fn, call, inputs, scalars, device)
        if traced.written and not self._may_write:
            raise snapshot.refusal(
                f"it writes to `{inputs[traced.written_arguments[0]].name}`, which its schema in "
                "torch.ops does not say. Leave out `name` or its return annotation, or make that "
                "`-> None`"
            )
        handle = Formula(self._label, traced, call, scalars, device).handle()
        return Variant(traced, handle, places, snapshot.inspects or traced.shaping is not None)

    def _warn_of_traces(
        self, found: list[Variant], values: Sequence[Any], keywords: tuple[str, ...]
    ) -> None:
        """`found` are the traces for one choice of dtypes and constants, with the newest first."""
        self._traces += 1
        tapes = [variant.trace.tape for variant in found if variant.trace.tape.pinned_at]
        if len(tapes) == _TOO_MANY_VALUES and found[0].trace.tape.pinned_at:
            names = [
                f"`{name_at(self._fn, place)}`"
                for i, place in enumerate(_places(values, keywords, is_number))
                if len({tape.values[i] for tape in tapes}) > 1
            ]
            message = (
                f"{self._label} compiles a kernel for each value of {' or '.join(names)}, and has "
                f"had {len(tapes)}, since this line needs the value itself. Pass a 0-d tensor in "
                "its place, and write out in arithmetic any operation that does not take one"
            )
            warnings.warn(located(message, tapes[0].pinned_at[-1]), stacklevel=4)
        elif self._traces == _TOO_MANY_TRACES:
            warnings.warn(
                f"{self._label} has been traced {self._traces} times, and each may compile. A "
                "number that keeps changing should be an argument of its own",
                stacklevel=4,
            )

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


class OptionalOp(ElementwiseOp[..., Any]):
    """For a caller that has another way. It gives None where a trace or a kernel cannot be had."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        super().__init__(fn, None)
        self._refused: set[object] = set()

    def _select(self, args: Any, kwargs: Any, may_trace: bool = True) -> Selection | None:
        if self._refused and _kinds(args) in self._refused:
            return None
        try:
            return ElementwiseOp._select(self, args, kwargs, may_trace)
        except Exception:
            self._refused.add(_kinds(args))
            return None

    def _unfused(self, args: Any, kwargs: Any) -> None:
        return None


def _kinds(args: Sequence[Any]) -> tuple[object, ...]:
    return tuple((x.dtype, x.requires_grad) if isinstance(x, Tensor) else type(x) for x in args)


class MethodOp(ElementwiseOp[P, R]):
    """What `elementwise` returns for a method. Only this binds to an object."""

    def __init__(self, fn: Callable[P, R], name: str | None) -> None:
        super().__init__(fn, name)
        self._method = Method(
            self._label, self._fn, lambda plain: ElementwiseOp(plain, name)._select, _plain
        )
        # What its class gives. Tools such as torch.fx accept only a function there.
        self._function = functools.wraps(self._fn)(lambda *args, **kw: self(*args, **kw))
        vars(self._function).update(foreach=self.foreach, _torchops_op=self)

    def __get__(self, owner: object, kind: type | None = None) -> Any:
        return self._function if owner is None else Bound(self, owner)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        if by_name.find(self) is self._function:
            return _op_of, (self._function,)
        return super().__reduce_ex__(protocol)


def _restore(portable: Callable[..., Any], name: str | None) -> Any:
    """Pickles name this function, so its path and its arguments are a stored format."""
    if by_name.find(portable) is portable:  # it came by name, from the op that is defined here
        return by_name.find(portable, without="._portable")
    portable.__qualname__ = portable.__qualname__.removesuffix("._portable")
    return elementwise(portable, name=name)


def _plain(value: Any) -> Any:
    value = _op_of(named.resolve(value))
    return value._fn if isinstance(value, ElementwiseOp) else value


def _op_of(value: Any) -> Any:
    """The op behind what a class gives for a method. Otherwise `value`.

    Pickles name this function, so its path and its argument are a stored format.
    """
    op = getattr(value, "_torchops_op", None) if type(value) is FunctionType else None
    return op if op is not None and op._function is value else value


def _is_object(value: object) -> bool:
    """Whether it is none of the things that the plain function may be given for an argument."""
    is_symbolic = isinstance(value, (torch.SymInt, torch.SymFloat))
    return not (is_symbolic or is_constant(value) or hasattr(type(value), "__torch_function__"))


def _places(
    values: Sequence[Any], keywords: tuple[str, ...], test: Callable[[Any], bool]
) -> list[int | str]:
    """The position or the keyword of each of a call's values that passes the test."""
    places: list[int | str] = [*range(len(values) - len(keywords)), *keywords]
    return [place for place, value in zip(places, values, strict=True) if test(value)]


@overload
def elementwise(fn: Callable[P, R], /, *, name: str | None = None) -> ElementwiseOp[P, R]: ...
@overload
def elementwise(*, name: str | None = None) -> Callable[[Callable[P, R]], ElementwiseOp[P, R]]: ...
def elementwise(fn: Any = None, /, *, name: str | None = None) -> Any:
    """Makes an elementwise function of tensors one fused kernel forward, and one backward.

    It is traced and compiled at its first call. It may be a method, may view and write to its
    arguments, and has a `foreach` for lists. docs/elementwise.md has what it may contain.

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
    if isinstance(fn, (MethodType, Bound)) and is_method(fn.__func__) and name is None:
        return Bound(elementwise(fn.__func__), fn.__self__)
    op = (MethodOp if is_method(_plain(fn)) else ElementwiseOp)(named.resolve(fn), name)
    if name is not None:
        op._may_write = named.register(name, op, _plain(fn))
    return op
