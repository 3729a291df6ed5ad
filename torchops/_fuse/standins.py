"""What a forward is given, when traced, in place of `self`, its inputs and its globals."""

import operator
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from torch import nn

from torchops._fuse import reads
from torchops._fuse.bytecode import Refusal, unpacked_into
from torchops._fuse.program import Method, Ref, unpack
from torchops._torch_private import children_of

if TYPE_CHECKING:
    from torchops._fuse.trace import Tracer


class StandIn:
    __slots__ = ("ref_", "tracer_")
    ref_: Ref
    tracer_: "Tracer"

    def __init__(self, tracer: "Tracer", ref: Ref) -> None:
        object.__setattr__(self, "tracer_", tracer)
        self.bind_(ref)

    def bind_(self, ref: Ref) -> None:
        object.__setattr__(self, "ref_", ref)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise Refusal(f"it sets the attribute {name}")

    def __repr__(self) -> NoReturn:
        raise Refusal("it makes text of a value")

    def __hash__(self) -> NoReturn:
        raise Refusal("it uses a value as a key")


class Symbol(StandIn):
    """A value that is known only at run time. Whatever is done with it becomes a step."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "ndim", "dtype", "device", "is_cuda", "requires_grad", "T", "mT"):
            return self.tracer_.record(getattr, self, name)
        return _BoundMethod(self, name)

    def __bool__(self) -> bool:
        return self.tracer_.decide(self)

    def __iter__(self) -> Iterator["Symbol"]:
        count = unpacked_into(sys._getframe(1))
        parts = self.tracer_.record(unpack, self, count)
        return iter([self.tracer_.record(operator.getitem, parts, i) for i in range(count)])


class _BoundMethod:
    """Or a data attribute of an unknown object, in which case any use of it refuses."""

    def __init__(self, owner: Symbol, name: str) -> None:
        self._owner, self._name = owner, name

    def __call__(self, *args: Any, **kwargs: Any) -> Symbol:
        return self._owner.tracer_.record(Method(self._name), self._owner, *args, **kwargs)

    def _refuse(self, *args: object) -> NoReturn:
        raise Refusal(f"it reads {self._name} of a computed value")

    __bool__ = __eq__ = __ne__ = __hash__ = __repr__ = __getattr__ = _refuse


def _recording(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Symbol]:
    def method(self: Symbol, *others: Any) -> Symbol:
        return self.tracer_.record(function, *((*others, self) if reflected else (self, *others)))

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or"):
    _function = getattr(operator, f"__{_name}__")
    setattr(Symbol, f"__{_name}__", _recording(_function))
    setattr(Symbol, f"__r{_name}__", _recording(_function, reflected=True))
    setattr(Symbol, f"__i{_name}__", _recording(getattr(operator, f"__i{_name}__")))
for _name in ("neg", "invert", "eq", "ne", "lt", "le", "gt", "ge", "getitem", "setitem"):
    setattr(Symbol, f"__{_name}__", _recording(getattr(operator, _name)))


def _names(container: nn.Module) -> tuple[str, ...]:
    return tuple(children_of(container))


class Known(StandIn):
    """An object that is there before the call. Whatever is asked of it becomes a read."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        return self.tracer_.attribute(self, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.tracer_.call(self, args, kwargs)

    def _items(self) -> list[Any]:
        tracer, kind = self.tracer_, type(self.tracer_.values[self.ref_])
        tracer.check_current(self)
        if getattr(kind, "__iter__", None) in (nn.Sequential.__iter__, nn.ModuleList.__iter__):
            names = tracer.read(self, reads.APPLY, _names)
            return [tracer.read(self, reads.CHILD, name) for name in names]
        if kind is list or kind is tuple:
            count = tracer.read(self, reads.APPLY, len)
            return [tracer.read(self, reads.ITEM, i) for i in range(count)]
        raise Refusal(f"it looks into a {kind.__name__}")

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items())

    def __len__(self) -> int:
        return len(self._items())

    def __getitem__(self, index: int) -> Any:
        return self._items()[operator.index(index)]

    def __bool__(self) -> bool:
        self.tracer_.check_current(self)
        return bool(self.tracer_.read(self, reads.APPLY, bool))

    def __eq__(self, other: object) -> Any:
        return self.tracer_.record(operator.eq, self, other)

    def __ne__(self, other: object) -> Any:
        return self.tracer_.record(operator.ne, self, other)

    __hash__ = StandIn.__hash__
