"""Repeats a formula's call with stand-ins for its tensors and numbers.

A stand-in has its argument's dtype or value, but is another object of a plainer class. That shows
only to a formula that asks `type(p)`, `isinstance(w, nn.Parameter)` or `x is y`. For such a formula
the answers select the trace, and the stand-ins are made to give the same ones.
"""

import inspect
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Parameter

from torchops._elementwise.constants import strings_in
from torchops._elementwise.numbers import Number
from torchops._elementwise.outside import Snapshot
from torchops._python import signature_of
from torchops._torch_private import PARAMETER_MARK

# Calls the formula with these tensors and these numbers.
Caller = Callable[[list[Tensor], list[Any]], Any]

_EXACT_INTEGERS = range(-(2**53), 2**53)  # as floats


def is_number(value: Any) -> bool:
    """Whether it can be a run-time value: an int or a float, of Python's or of NumPy's."""
    if type(value) not in (int, float) and type(value).__module__ != "numpy":
        return False
    if isinstance(value, numbers.Integral):
        return int(value) in _EXACT_INTEGERS
    return isinstance(value, numbers.Real)


def defaults_by_count(fn: Callable[..., Any]) -> dict[int, dict[str, Any]]:
    """For each count of positional arguments, the numbers that are left to their defaults."""
    if not inspect.isfunction(fn):
        return {}
    parameters = list(signature_of(fn, follow_wrapped=False).parameters.values())
    return {
        count: {
            p.name: p.default
            for i, p in enumerate(parameters)
            if type(p.default) in (int, float)
            and (p.kind == p.KEYWORD_ONLY or (p.kind == p.POSITIONAL_OR_KEYWORD and i >= count))
        }
        for count in range(len(parameters) + 1)
    }


def name_at(fn: Callable[..., Any], place: int | str) -> str:
    """The name of the argument at a position or a keyword, for an error."""
    if isinstance(place, str):
        return place
    code = getattr(inspect.unwrap(fn), "__code__", None)
    return code.co_varnames[place] if code and place < code.co_argcount else f"args[{place}]"


class Identity(NamedTuple):
    kind: type
    # The place of the first object that it `is`. The formula's own numbers come before place 0.
    first: int


def identities(values: Sequence[Any], snapshot: Snapshot) -> tuple[Identity, ...]:
    names = snapshot.names | strings_in(tuple(values))
    for x in values:
        if isinstance(x, Tensor) and (found := names & vars(x).keys()):
            raise snapshot.refusal(f"it looks at `{min(found)}`, an attribute set on a tensor")
        if isinstance(x, Tensor) and snapshot.asks_type and type(x) not in (Tensor, Parameter):
            raise snapshot.refusal(f"it uses `type` or `id`, and is given a {type(x).__name__}")
    ids = [*map(id, (*snapshot.numbers, *values))]
    return tuple(Identity(type(v), ids.index(id(v)) - len(snapshot.numbers)) for v in values)


def _disguise(args: list[Any], known: Sequence[Identity], snapshot: Snapshot) -> None:
    for i, (kind, first) in enumerate(known):
        arg = args[i]
        if first != i:
            args[i] = snapshot.numbers[first] if first < 0 else args[first]
        elif kind is Parameter and type(arg) is Tensor:
            arg.__class__ = Parameter
        elif kind is Parameter:
            setattr(arg, PARAMETER_MARK, True)  # a fake tensor must keep its class
        elif type(arg) is Number and snapshot.asks_type:
            args[i] = arg.pin()


def caller(snapshot: Snapshot, values: Sequence[Any], keywords: tuple[str, ...]) -> Caller:
    """The last of `values` have the names in `keywords`. None of their tensors is kept alive."""
    tensor, number = object(), object()
    blanks = [tensor if isinstance(v, Tensor) else number if is_number(v) else v for v in values]
    known = identities(values, snapshot) if snapshot.inspects else ()
    positional = len(values) - len(keywords)

    def call(tensors: list[Tensor], scalars: list[Any]) -> Any:
        given = {id(tensor): iter(tensors), id(number): iter(scalars)}
        args = [next(given[id(blank)]) if id(blank) in given else blank for blank in blanks]
        _disguise(args, known, snapshot)
        named = dict(zip(keywords, args[positional:], strict=True))
        return snapshot.function(*args[:positional], **named)

    return call
