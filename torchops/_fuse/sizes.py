"""How many elements a step's largest tensor must have for the step to be deferred."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from torchops._fuse.guards import Guard
from torchops._fuse.ops import CONSTANTS, TENSORS
from torchops._torch_private import is_any_autocast_enabled, is_jit_tracing


class Least(NamedTuple):
    cpu: int
    gpu: int


ANY_SIZE = Least(0, 0)
# Below these a GPU waits for the host, which a site of few steps keeps longer than the stock ops
# do. On a CPU, a formula must also be worth its compilation.
BUILT_IN, FORMULA = Least(0, 2**24), Least(2**15, 2**24)
# A norm's site saves more passes than the others, and so is worth its host time sooner.
NORM, LONE_NORM = Least(0, 2**23), Least(2**15, 2**23)
# PyTorch's group norm takes a GPU many launches, with casts and copies to another layout.
GROUP_NORM = Least(0, 2**21)
# The stock loss takes ten passes or more, in several launches.
LOSS = Least(2**15, 2**20)
# From so many steps on, a site saves the host time too.
LONG = 5

# The most values in a call's arguments, containers included, that `test_for_no_larger` looks at.
_MOST_VALUES = 64


def test_for_no_larger(args: Any, kwargs: dict[str, Any]) -> Callable[[Any, Any], bool] | None:
    """A test that passes for a call like this one, whose tensors have no more elements.

    None if some argument is an unknown object, which could tell anything of the call's sizes.
    """
    guard = Guard()
    guard.require(f"not {guard.name(is_jit_tracing)}()")  # which would record the sizes
    guard.require_constant(f"{guard.name(is_any_autocast_enabled)}()", is_any_autocast_enabled())
    values: list[tuple[str, Any]] = [("args", args), ("kwargs", kwargs)]
    for x, value in values:
        if (kind := type(value)) in TENSORS:
            guard.require_type(x, kind)
            guard.require(f"{x}.numel() <= {guard.name(value.numel())}")
            guard.require_constant(f"{x}.is_cuda", value.is_cuda)
            guard.require_constant(f"{x}.dtype", value.dtype)
        elif kind in CONSTANTS:
            guard.require_constant(x, value)
        elif kind in (tuple, list, dict) and len(values) + len(value) <= _MOST_VALUES:
            keys = value if kind is dict else range(len(value))
            if not CONSTANTS.issuperset(map(type, keys)):
                return None
            if "[" in x:  # and so not `args` or `kwargs` itself
                guard.require_type(x, kind)
            guard.require(f"len({x}) == {len(value)}")
            for key in keys:
                guard.require(*[f"{guard.name(key)} in {x}"] * (kind is dict))
                values.append((f"{x}[{guard.name(key)}]", value[key]))
        elif not isinstance(value, nn.Module):
            return None
    return guard.function("args, kwargs", f"return {guard.holds}")  # type: ignore[no-any-return]
