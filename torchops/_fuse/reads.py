"""What a trace read from the module and from globals. It holds while they read the same."""

from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple, cast

from torch import Tensor, nn

from torchops._fuse.program import Ref
from torchops._torch_private import CHILDREN_ATTRIBUTE

SELF = Ref(0)
MISSING = object()
CONSTANTS = (type(None), bool, int, float, str, type(Ellipsis))


def is_constant(value: object) -> bool:
    return type(value) in CONSTANTS or (type(value) is tuple and all(map(is_constant, value)))


def stock_class(kind: type[nn.Module]) -> type[nn.Module]:
    """The class that `fuse` made this one from, or this one."""
    return cast(type[nn.Module], vars(kind).get("_torchops_stock", kind))


def differs(value: object, constant: object) -> bool:
    # The text tells 1 from 1.0, and lets a NaN equal itself.
    return not is_constant(value) or repr(value) != repr(constant)


class Getter:
    """Gets a value from an owner by a key. It is source text, so that a plan can inline it."""

    def __init__(self, source: str) -> None:
        self.source = source
        body = source.format(owner="owner", key="key")
        self.get: Callable[[Any, Any], Any] = eval(f"lambda owner, key: {body}", dict(NAMES))


NAMES = {"MISSING": MISSING, "differs": differs}
_CHILDREN = "{owner}." + CHILDREN_ATTRIBUTE
ATTRIBUTE = Getter("getattr({owner}, {key}, MISSING)")
# The same for a name that was a child's, without the detour through `__getattr__`.
NAMED_CHILD = Getter("{owner}.__dict__.get({key}, " + _CHILDREN + ".get({key}, MISSING))")
CHILD = Getter(_CHILDREN + "[{key}]")
ITEM = Getter("{owner}[{key}]")
GLOBAL = Getter("{owner}.__globals__.get({key}, {owner}.__builtins__.get({key}, MISSING))")
CELL = Getter("{owner}.__closure__[{key}].cell_contents")
APPLY = Getter("{key}({owner})")


class Read(NamedTuple):
    result: Ref
    owner: Ref
    getter: Getter
    key: Any
    value: Any

    def test(self) -> tuple[str, object]:
        """Source that is true if a `value` is unlike this one, and the `mark` that it names.

        It covers all that a trace may assume of a value without a further read.
        """
        if isinstance(self.value, nn.Module):
            return "type({value}) is not {mark}", type(self.value)
        if isinstance(self.value, Tensor):
            return "not isinstance({value}, {mark})", Tensor
        if type(self.value) is MethodType:
            return "getattr({value}, '__func__', None) is not {mark}", self.value.__func__
        if is_constant(self.value):
            return "{value} is not {mark} and differs({value}, {mark})", self.value
        return "{value} is not {mark}", self.value
