"""The steps that have been reached and not yet run, and the rules for adding one."""

import abc
from itertools import chain, compress
from operator import attrgetter
from typing import Any

from torchops._fuse.ops import CASTS, HALF, NORMS, TENSORS, Op
from torchops._fuse.twins import Step

# The most steps in a queue, and the most tensors: those are all alive until it is flushed.
_LONGEST, _WIDEST = 32, 6
_step_of, _op_of, _args_of = map(attrgetter, ("step", "op", "args"))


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
    return type(x) is Deferred and x.value is None and x.holders == 1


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
        if x.value is not None:
            return x.value
        # A view or a cast of real tensors needs no other step, so those stay queued.
        if not self.writes:
            if x.op is HALF:
                return x.args[0]
            if x.op.name in CASTS and Deferred not in map(type, x.args) and self.run_alone(x):
                self.queued.remove(x)
                for node in self.queued:
                    node.args = [x.value if y is x else y for y in node.args]
                return x.value
        self.flush()
        return x.value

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
        writes = op.may_write and op.is_in_place(args, names)
        if self.queued:
            last = self.queued[-1]
            if self.writes and not last.holders and last.op.writes and args[0] is last.args[0]:
                args[0] = self.share(last)  # a dropped write, whose result is this very tensor
            if not self._can_follow(step, op, args, writes):
                args = [*map(self.value, args)]
        if not self.queued:
            self.writes = writes or op.name in NORMS  # which update running statistics
        self.queued.append(result := Deferred(step, op, args, names, self.owner))
        return result

    def _can_follow(self, step: Step, op: Op, args: list[Any], writes: bool) -> bool:
        queued, first = self.queued, args[0]
        # Only a write to a new tensor that nothing else reads may be reordered. After any other
        # write, the steps must form one chain.
        if writes and (not is_unshared(first) or first.op is HALF or first.op.name in CASTS):
            return False
        if self.writes and id(queued[-1]) not in map(id, args):
            return False
        if len(queued) >= _WIDEST - 1:
            is_wider = not self.tensor_types.isdisjoint(map(type, args))
            if len(queued) >= _LONGEST or (is_wider and self._count_tensors() >= _WIDEST):
                return False
        # A step that comes again is in a loop, whose every turn would add its tensors.
        return op.name not in NORMS and (op is HALF or step not in map(_step_of, queued))

    def _count_tensors(self) -> int:
        """Those of the queued steps, other than halves, which are views."""
        args = [*chain.from_iterable(map(_args_of, self.queued))]
        tensors = compress(args, map(self.tensor_types.__contains__, map(type, args)))
        return len({*map(id, tensors)}) - [*map(_op_of, self.queued)].count(HALF)

    def take(self) -> list[Deferred]:
        """Empties the queue."""
        nodes, self.queued, self.writes = self.queued, [], False
        return nodes
