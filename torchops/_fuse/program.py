"""A forward as a list of steps."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Ref(int):
    """Names a value: an input, something read from the module, or the result of a step."""


Values = dict[Ref, Any]


class Activation(NamedTuple):
    """The built-in function that a step applies to its first argument."""

    name: str
    params: tuple[float, ...] = ()
    inplace: bool = False
    composite: bool = False  # the stock model spends several ops on it
    module: Ref | None = None  # the child whose forward it is


@dataclass(frozen=True, eq=False)
class Step:
    result: Ref
    # How each `if` on a run-time value has gone so far. The step runs on that path alone.
    path: tuple[bool, ...]
    target: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    act: Activation | None = None

    def uses(self) -> list[Ref]:
        return [leaf for leaf in leaves((self.args, self.kwargs)) if type(leaf) is Ref]


@dataclass(frozen=True)
class Method:
    name: str

    def __call__(self, owner: object, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(owner, self.name)(*args, **kwargs)


def call(module: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls a child as the stock forward does, hooks and all."""
    return module(*args, **kwargs)


def unpack(value: Any, count: int) -> tuple[Any, ...]:
    parts = tuple(value)
    if len(parts) != count:
        raise ValueError(f"expected {count} values to unpack, but got {len(parts)}")
    return parts


def branch(condition: object) -> bool:
    return bool(condition)


def finish(value: Any) -> Any:
    return value


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    kind = type(value)
    if kind is tuple or kind is list:
        return kind([map_leaves(change, each) for each in value])
    if kind is dict:
        return {key: map_leaves(change, each) for key, each in value.items()}
    if kind is slice:
        return slice(*map_leaves(change, (value.start, value.stop, value.step)))
    return change(value)


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, value)
    return found
