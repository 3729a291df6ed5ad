"""The steps that have been reached and not yet run, and the rules for adding one."""

import abc
import math
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from torchops._fuse.ops import CASTS, CONVOLUTIONS, HALF, NORMS, REDUCTIONS, TENSORS, Op, Product
from torchops._fuse.sites.convolution import FOLLOWERS
from torchops._fuse.twins import Step

# The most steps in a queue, and the most tensors: those are all alive until it is flushed.
_LONGEST, _WIDEST = 32, 6
# Numbers of the built-in activations that code tends to compute or to store, and not to write out.
_KNOWN = frozenset((math.sqrt(2), 1 / math.sqrt(2), math.sqrt(0.5), math.sqrt(2 / math.pi), 1.702))
# The ops that can only start a queue.
_FIRST = frozenset((*CONVOLUTIONS, *NORMS))
_step_of = attrgetter("step")


class Deferred:
    """The result of a step. `holders` counts the steps and variables that read it, or may."""

    __slots__ = ("args", "holders", "names", "op", "owner", "step", "value")

    def __init__(self, step: Step, op: Op, args: list[Any], names: Any, owner: int) -> None:
        self.step, self.op, self.args, self.names, self.owner = step, op, args, names, owner
        self.holders = 1
        self.value: Any = None


def is_pending(x: Any) -> bool:
    return type(x) is Deferred and x.value is None


def is_unshared(x: Any) -> bool:
    """Whether it is a pending step that only one operand reads."""
    return is_pending(x) and x.holders == 1


class Pending(abc.ABC):
    """What a real call and a survey share, so that they group steps alike."""

    writes = False  # whether the first step writes to a tensor that the model may see
    owner = 0  # the id of the child whose forward is being followed
    queued: list[Deferred]
    tensor_types: frozenset[type] = TENSORS

    @abc.abstractmethod
    def flush(self) -> Any:
        """Runs the steps."""

    @abc.abstractmethod
    def run_alone(self, x: Deferred) -> bool:
        """Gives one step its value, if it can."""

    def starts_with_norm(self) -> bool:
        return bool(self.queued) and self.queued[0].op.name in NORMS

    def share(self, x: Any) -> Any:
        """A variable's value for a step, when the variable will be read again."""
        if type(x) is Deferred:
            x.holders += 1
        return x

    def drop(self, x: Any) -> None:
        """The result of a statement such as `y.add_(x)`."""
        if type(x) is Deferred:
            x.holders -= 1

    def real(self, x: Any) -> Any:
        """A variable's value for anything but a step."""
        if type(x) is not Deferred:
            return x
        # A view or a cast of real tensors needs no other step, so those stay queued.
        if x.value is None and not self.writes:
            if x.op is HALF:
                return x.args[0]
            if x.op.name in CASTS and Deferred not in map(type, x.args) and self.run_alone(x):
                self.queued.remove(x)
                for node in self.queued:
                    node.args = [x.value if y is x else y for y in node.args]
        return self.value(x) if x.value is None else x.value

    @staticmethod
    def is_turn(negated: Any, first: Any) -> bool:
        """Whether these are -b and a, for two halves of one tensor that nothing else reads."""
        if not (is_unshared(negated) and negated.op.name == "neg" and is_unshared(first)):
            return False
        second = negated.args[0]
        is_half = is_unshared(second) and second.op is first.op is HALF
        return is_half and second.args[1] is first.args[1]

    def value(self, x: Any) -> Any:
        """`x` as a real value, for code that may do anything."""
        if self.queued:
            self.flush()
        return x.value if type(x) is Deferred else x

    def add(self, step: Step, op: Op, args: list[Any], names: tuple[str, ...]) -> Deferred:
        """Each of `args` is a real value, or a step that is still pending."""
        writes = op.is_in_place(args, names)
        if self.queued:
            last = self.queued[-1]
            if self.writes and last.op.writes and not last.holders and args[0] is last.args[0]:
                args[0] = self.share(last)  # a dropped write, whose result is this very tensor
            if not self._can_follow(step, op, args, writes):
                args = [self.value(x) for x in args]
        if not self.queued:
            self.writes = writes or op.name in NORMS  # which update running statistics
        self.queued.append(result := Deferred(step, op, args, names, self.owner))
        return result

    def _can_follow(self, step: Step, op: Op, args: list[Any], writes: bool) -> bool:
        queued, first = self.queued, args[0]
        # Only a write to a new tensor that nothing else reads may be reordered. After any other
        # write, the steps must form one chain.
        if writes and not (is_unshared(first) and first.op.name not in (*CASTS, HALF.name)):
            return False
        if self.writes and id(queued[-1]) not in map(id, args):
            return False
        if queued[0].op.name in CONVOLUTIONS:  # whose shape is unknown, so no tensor may join it
            ends_site = len(queued) == 1 and is_unshared(first) and op.name not in FOLLOWERS
            if ends_site or any(type(x) in self.tensor_types for x in args):
                return False
        if len(queued) >= _WIDEST - 1:
            tensors = {id(x) for node in queued for x in node.args if type(x) in self.tensor_types}
            tensors -= {id(node.args[0]) for node in queued if node.op is HALF}  # which are views
            if len(tensors) >= _WIDEST or len(queued) >= _LONGEST:
                return False
        # A step that comes again is in a loop, whose every turn would add its tensors.
        return op.name not in _FIRST and (op is HALF or step not in map(_step_of, queued))

    def take(
        self, fed: Deferred | None = None, by: Product | None = None
    ) -> tuple[list[Any], tuple[Any, ...]]:
        """Empties the queue into slots. Returns their values, and the entries that describe them.

        A step's slot has its `Deferred`. `fed` is a step whose result is read only `by` a product.
        Every call makes entries, so they are plain tuples:

        - a tensor: (Tensor, dtype, device, whether it needs a gradient, shape, strides);
        - a constant: (its type, its value), or (its type,) for a number that may change;
        - a step: (Op, its op, its arguments' slots, its keywords, holders, its product, any_size).
        """
        values: list[Any] = []
        entries: list[Any] = []
        slots: dict[int, int] = {}
        has_grad = torch.is_grad_enabled()
        for node in self.queued:
            operands, step = [], node.step
            for x in node.args:
                if (slot := slots.get(id(x))) is None:
                    slot, kind = len(values), type(x)
                    values.append(x)
                    if kind is float or kind is int:
                        is_fixed = x and (x in step.literals or x in _KNOWN)
                        is_fixed = is_fixed or node.op.name in REDUCTIONS  # an axis, say
                        entries.append((kind, x) if is_fixed else (kind,))
                    elif kind in self.tensor_types:
                        slots[id(x)], needs_grad = slot, has_grad and x.requires_grad
                        entries.append((Tensor, x.dtype, x.device, needs_grad, x.shape, x.stride()))
                    else:
                        entries.append((kind, x))
                operands.append(slot)
            slots[id(node)] = len(values)
            values.append(node)
            entries.append(
                (
                    Op,
                    node.op,
                    (*operands,),
                    node.names,
                    node.holders,
                    node is fed and by,
                    step.any_size,
                )
            )
        self.queued, self.writes = [], False
        return values, (*entries,)
