"""A step's quick way into the queue, for when it comes as it did the last time.

`Queue.apply` asks what each argument is, and whether the step may follow those before it. A
fast path only checks that the answers are the same again, and leaves any other call to `apply`.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchops._fuse.deferred import Deferred
from torchops._fuse.guards import Guard, unpacking
from torchops._fuse.ops import CASTS, CONSTANTS, NORMS, TENSORS, Op, is_dense
from torchops._fuse.running import Running
from torchops._torch_private import has_any_function_mode


class _Pending(NamedTuple):
    place: int  # in the queue
    op: Op


def for_step(queue: Running, op: Op, values: list[Any], names: Any) -> Any:
    """The fast path for a step that is about to be queued with these arguments, if it can have one.

    None is taken under checkpointing, which records the choices of `apply`.
    """
    if queue.choose is not bool or queue.had_grad is not None:
        return None
    if op.may_write and type(op.named(values, names).get("inplace", False)) is not bool:
        return None
    kinds: list[Any] = []  # a class, with Deferred for a step that has run; or a pending step
    for x in values:
        if (kind := type(x)) is Deferred and x.value is None:
            kinds.append(_Pending(queue.queued.index(x), x.op))
        elif kind is Deferred or kind in CONSTANTS or (kind is tuple and len(x) == 1):
            kinds.append(x if kind is bool else kind)
        elif kind in TENSORS:
            kinds.append(Tensor)
        else:
            return None
    writes = op.is_in_place(values, names)
    return _fast_path(op, names, (*kinds,), len(queue.queued), queue.writes, writes)


@functools.lru_cache(1024)
def _fast_path(
    op: Op, names: Any, kinds: Any, count: int, follows_write: bool, writes: bool
) -> Any:
    """For a step that follows `count` others."""
    guard = Guard()
    guard.require(f"(op or step.op) is {guard.name(op)}", f"names == {guard.name(names)}")
    guard.require(f"len(queued := queue.queued) == {count}", f"queue.writes is {follows_write}")
    guard.require("queue.choose is bool", "queue.had_grad is None")
    args = [f"x{i}" for i in range(len(kinds))]
    for x, kind in zip(args, kinds, strict=True):
        _require_kind(guard, x, kind)
    effects = []
    if not count:
        guard.require(f"not {guard.name(has_any_function_mode)}()")
        effects += ["queue.writes = True"] * (writes or op.name in NORMS)
    elif writes:
        guard.require("x0.holders == 1")
    tensors = [x for x, kind in zip(args, kinds, strict=True) if kind in (Tensor, Deferred)]
    if _Pending not in map(type, kinds):
        is_large = (f"(size := {x}.numel()) >= step.least[{x}.is_cuda]" for x in tensors)
        guard.require(f"({' or '.join(is_large)})")
        effects.append("queue.size = size")
    if op.name in CASTS and "x0" in tensors:
        target = "x1" if args[1:] else guard.name(torch.float32)
        guard.require(f"x0.dtype is not {target}", f"{guard.name(is_dense)}(x0)")
    values = f"[{', '.join(args)}]" if Deferred in kinds else "values"
    node = f"{guard.name(Deferred)}(step, {guard.name(op)}, {values}, names, queue.owner)"
    return guard.function(
        "queue, step, values, names, op",
        f"if len(values) == {len(args)}:",
        f"    {unpacking(len(args), 'values')}",
        f"    if {guard.holds}:",
        *(f"        {effect}" for effect in effects),
        f"        queued.append(node := {node})",
        "        return node",
        f"    del {', '.join(args)}",
        "return queue.apply(step, values, names, op)",
    )


def _require_kind(guard: Guard, x: str, kind: Any) -> None:
    if type(kind) is _Pending:
        guard.require(f"{x} is queued[{kind.place}]", f"{x}.op is {guard.name(kind.op)}")
    elif type(kind) is bool:
        guard.require_constant(x, kind)
    elif kind is Tensor:
        guard.require(f"type({x}) in {guard.name(TENSORS)}")
    else:
        guard.require_type(x, kind)
        if kind is Deferred:
            guard.require(f"type({x} := {x}.value) in {guard.name(TENSORS)}")
        elif kind is tuple:  # which is a row norm's shape
            guard.require(f"len({x}) == 1", f"type({x}[0]) is int")
