"""A formula's traces, and the choice among those that share their dtypes and constants."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from torchops._elementwise.shapes import Description
from torchops._elementwise.traced import Trace


class Variant(NamedTuple):
    trace: Trace
    handle: Tensor
    places: list[int | str]  # of the tensors among the call's arguments: a position or a keyword
    # Whether the shapes or the identities of a call's tensors help to select it.
    depends_on_more_than_kinds: bool


# All that a call needs: its variant, its tensors, the numbers and the views as C++ takes them, and
# whether any tensor is a DTensor. It is a plain tuple, since every call makes one.
Selection = tuple[Variant, list[Tensor], list[float] | None, Description | None, bool]


def select(
    variants: Sequence[Variant], tensors: list[Tensor], scalars: list[Any], is_sharded: bool
) -> Selection | None:
    """The first whose trace holds for these numbers and shapes."""
    numbers = views = None
    for variant in variants:
        trace = variant.trace
        if scalars and (numbers := trace.tape.replay(scalars)) is None:
            continue
        if trace.shaping and (views := trace.shaping.describe(tensors, scalars)) is None:
            continue
        return variant, tensors, numbers, views, is_sharded
    return None
