"""What a twin calls at its steps. Each looks at its callee and its tensors when it is reached.

Every line here costs the host time at each step of training, so the usual case comes first.
"""

import functools
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from torchops._fuse import fast_paths, report, sizes
from torchops._fuse.deferred import Deferred, is_pending, is_unshared
from torchops._fuse.ops import (
    CASTS,
    CONSTANTS,
    CONVOLUTIONS,
    FLAT_PAIRS,
    FUNCTIONS,
    HALF,
    JOINS,
    NORMS,
    PAIRS,
    PLAIN_LOOPS,
    POOLS,
    REDUCTIONS,
    RESHAPES,
    ROW_NORMS,
    SPLITS,
    TENSORS,
    UNBIND,
    Op,
    half_of,
    is_dense,
)
from torchops._fuse.roles import NOT_CALLED, Roles
from torchops._fuse.running import OTHER, SMALL
from torchops._fuse.twins import Step, Twin, Twins, resolve
from torchops._interop.route import is_traced
from torchops._torch_private import (
    choices_of_checkpoint,
    has_function_mode,
    has_no_hooks,
    is_in_torch_func,
    is_private,
)

_OPERANDS = TENSORS | CONSTANTS
# Operators and tests on these run none of the model's code.
_PLAIN = _OPERANDS | {tuple, list, dict, slice, torch.Size, torch.device, ModuleType}
_SPECIAL = frozenset((*CASTS, *CONVOLUTIONS, *POOLS, *RESHAPES, *SPLITS, "dropout", "unbind"))
_WITH_SIZES = frozenset((*ROW_NORMS, *REDUCTIONS))


def enter(twins: Twins, twin: Twin, function: FunctionType, args: Any, kwargs: Any) -> Any:
    """Calls the twin of `function`, on real values."""
    # A compiler or a transform is shown the stock code.
    if is_traced() or is_in_torch_func():
        return function(*args, **kwargs)
    if twin.wrapper:  # It has no steps, and the function in it comes here again.
        twins.is_called = True
        return twin.call(function, None, True, args, kwargs)
    # Each choice that could differ when a checkpointed region runs again goes through this.
    choose = choices_of_checkpoint()
    if choose(twin.is_small is not None and twin.is_small(args, kwargs)):
        return function(*args, **kwargs)
    twins.is_called = True
    queue = Queue(twins, choose)
    try:
        result = twin.call(function, queue, True, args, kwargs)
    finally:  # after an error too, since the steps before it would have run
        if queue.queued:
            queue.flush()
    twin.is_small = sizes.test_for_no_larger(args, kwargs) if queue.outcomes == SMALL else None
    return result


class Queue(Roles):
    """The queue of one call of a fused module."""

    def __getitem__(self, index: object) -> object:
        """Lets a twin spell an index, as in `queue[..., ::2]`."""
        return index

    def dtype_of(self, x: Any) -> Any:
        """`x.dtype`. That of a pending sum is known, so the sum can wait for the norm that asks."""
        if is_pending(x) and x.op.name == "add" and not x.op.writes:
            dtypes = [y.dtype for y in x.args if type(y) in TENSORS and y.dim()]
            if len(dtypes) == len(x.args) == 2:
                return torch.promote_types(*dtypes)
        return self.real(x).dtype

    def read(self, x: Any) -> Any:
        """`x` as a real value, for an operator or a test."""
        return x if type(x) in (CONSTANTS if self.writes else _PLAIN) else self.value(x)

    def unpack(self, x: Any) -> Any:
        return x if type(x) is tuple else self.value(x)

    def each(self, items: Any) -> Any:
        is_plain = getattr(type(items), "__iter__", None) in PLAIN_LOOPS
        return items if is_plain else self._flushing(items)

    def _flushing(self, items: Any) -> Iterator[Any]:
        for item in self.value(items):
            yield item
            self.flush()

    def hold(self, x: Any) -> Any:
        """An argument of a layer. Steps wait for the layer if it cannot reach their one tensor."""
        if self.queued:
            tensors = [y for node in self.queued for y in node.args if type(y) in TENSORS]
            is_one = len({*map(id, tensors)}) == 1 and tensors[0].is_floating_point()
            if self.choose(is_one and is_private(tensors, 0, references=2 * len(tensors))):
                self.writes = False
                if self.had_grad is None:
                    self.had_grad = torch.is_grad_enabled()
                return x
            self.decline(self.queued[0].step, report.REACHABLE, self.queued[0].owner)
        return self.value(x)

    def call(self, step: Step, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        if op := FUNCTIONS.get(id(callee)):
            if kwargs:
                return step.apply(self, step, [*args, *kwargs.values()], (*kwargs,), op)
            return step.apply(self, step, [*args], (), op)
        if step.roles and (result := self.in_role(step, callee, args, kwargs)) is not NOT_CALLED:
            return result
        function, given, keywords = resolve(callee, args, kwargs)
        twin = type(function) is FunctionType and step.twins.get(id(function.__code__))
        is_module = isinstance(callee, nn.Module)
        if not (twin or (op := FUNCTIONS.get(id(function)))):
            if callee is checkpoint and args:
                args = (self._region(step, args[0]), *args[1:])
            elif any(each.function.__code__ is not each.code for each in step.twins.values()):
                self.twins.clear()  # a function has been edited, so the next call surveys again
        elif is_module and not self.choose(has_no_hooks(callee)):
            self.decline(step, report.HOOKED, id(callee))
        elif not twin:
            return self.apply(step, [*given, *keywords.values()], (*keywords,), op)
        elif twin.is_inlined and (is_module or not twin.is_method):
            owner, is_idle = self.owner, not (self.queued or self.cast or keywords)
            if is_module:
                self.owner = id(callee)
            if is_idle and Deferred in map(type, given):
                given = [*map(self.real, given)]
            try:
                return twin.call(function, self, is_idle, given, keywords)
            finally:
                self.owner = owner
        else:
            if twin.wrapper:  # whose steps go to another queue
                self.outcomes |= OTHER
            given, keywords = self.realized(given, keywords)
            result = twin.call(function, self, True, given, keywords)
            return self.real(result)
        return self.now(callee, args, kwargs)

    def _region(self, step: Step, callee: Any) -> Any:
        """What to checkpoint in the place of a function or a method."""
        function, bound, keywords = resolve(callee, (), {})
        twin = type(function) is FunctionType and step.twins.get(id(function.__code__))
        if not twin or isinstance(callee, nn.Module):
            return callee
        self.outcomes |= OTHER
        region = functools.partial(enter, self.twins, twin, function)
        return lambda *args, **kwargs: region((*bound, *args), keywords | kwargs)

    def join(self, step: Step, callee: Any, is_list: bool, /, *args: Any, **kwargs: Any) -> Any:
        """A call of `cat` or `stack`. The first two of `args` are the pair that it is given."""
        negated, first, *rest = args
        op = JOINS.get(id(callee))
        if op and self.is_turn(negated, first):
            whole, is_paired = first.args[1], op is PAIRS
            places = first.args[2], negated.args[0].args[2]
            axes = [*rest, *kwargs.values()]
            is_last = axes in ([-1], [whole.dim() - 1 + is_paired]) and kwargs.keys() <= {"dim"}
            # With other strides, `cat` could choose another layout than the contiguous one.
            is_usual = whole.stride(-1) == 1 and whole.size(-1) > 2
            if is_last and is_usual and places == ((-1, 0, is_paired), (-1, 1, is_paired)):
                return self.add(step, op, [negated, first], ())
        pair = (list if is_list else tuple)(map(self.value, (negated, first)))
        return self.now(callee, (pair, *rest), kwargs)

    def apply(self, step: Step, values: list[Any], names: Any, op: Any) -> Any:
        """`names` are the keywords of the last values. `op` is None unless the step is a call."""
        op = op or step.op
        if op.name in _SPECIAL:
            return self._apply_special(step, op, values, names)
        given = [*values]
        reason = self._look(step, op, values)
        if names and not op.keywords.issuperset(names):
            reason = report.UNUSUAL
        if not reason:
            return self._add(step, op, given, values, names)
        return self._at_once(step, op, values, names, reason)

    def _add(self, step: Step, op: Op, given: list[Any], values: list[Any], names: Any) -> Deferred:
        """Queues a step, and gives it a fast path for the next time that it comes like this."""
        fast_path = fast_paths.for_step(self, op, given, names)
        count, first = len(self.queued), id(values[0])
        result = self.add(step, op, values, names)
        if fast_path and len(self.queued) == count + 1 and id(result.args[0]) == first:
            step.apply = fast_path  # since it was queued as it came, with no flush
        return result

    def _apply_special(self, step: Step, op: Op, values: list[Any], names: Any) -> Any:
        """For the ops that are not queued as they are, or not always."""
        if op.name in RESHAPES:
            return self._reshape(step, op, values, names)
        if op.name in CONVOLUTIONS:
            return self.convolve(step, op, values, names)
        if op.name in POOLS:
            return self.pool(step, op, values, names)
        if op is UNBIND:
            return self.unbind(step, values, names)
        given = [*values]
        reason = self._look(step, op, values)
        is_odd = type(values[0] if values else None) in TENSORS and not is_dense(values[0])
        if is_odd or (names and op.name not in SPLITS and not op.keywords.issuperset(names)):
            reason = report.UNUSUAL
        elif not reason or reason is report.TOO_SMALL:
            if op.name in SPLITS:
                values = [self.read(self.real(x)) for x in values]
                return self._split(step, op, values, names, not reason)
            if _changes_nothing(op, values, names):
                return values[0]
            if op.name == "dropout":
                reason = report.DROPOUT
            elif not reason:
                return self._add(step, op, given, values, names)
        return self._at_once(step, op, values, names, reason)

    def _look(self, step: Step, op: Op, values: list[Any]) -> str:
        """Why a step must run at once, if it must. Makes real each value that is ready."""
        if self.had_grad is not None and self.had_grad != torch.is_grad_enabled():
            self.flush()
        # A mode does not come or go while steps are queued.
        if not self.queued and self.choose(has_function_mode()):
            return report.MODE
        if not _OPERANDS.issuperset(map(type, values)):
            waits = False
            for i, x in enumerate(values):
                if type(x) is Deferred:
                    if x.value is None:
                        waits = True
                        continue
                    values[i] = x = x.value
                if type(x) not in _OPERANDS:
                    if not _are_sizes(op, x):
                        return report.UNUSUAL
                    if op.name not in SPLITS:  # A schedule is looked up by them.
                        values[i] = (*x,)
            if waits:
                return ""
        for x in values:
            if type(x) in TENSORS and (size := x.numel()) >= step.least[x.is_cuda]:
                self.size = size
                return ""
        return report.TOO_SMALL

    def _at_once(self, step: Step, op: Op, values: list[Any], names: Any, reason: str) -> Any:
        self.decline(step, reason, self.owner)
        writes = self.writes or op.name in NORMS or op.is_in_place(values, names)
        if reason is report.TOO_SMALL and not writes:
            return op(values, names)  # which the queued steps need not run before
        return op([*map(self.value, values)], names)

    def _reshape(self, step: Step, op: Op, values: list[Any], names: Any) -> Any:
        """A view of a pending cast becomes a cast of the view, which a loss can then do without."""
        x, sizes = values[0], [self.read(self.real(size)) for size in values[1:]]
        if is_unshared(x) and not names and self.had_grad is None:
            is_pairs = x.op is PAIRS and op.name == "flatten"
            if is_pairs and sizes in ([-2], [x.args[1].args[1].dim() - 1]):
                return self.add(step, FLAT_PAIRS, [x], ())
            is_cast = x.op.name in CASTS and type(x.args[0]) in TENSORS
            if is_cast and x.args[0].is_contiguous() and {*map(type, sizes)} <= {int}:
                x.args[0] = op([x.args[0], *sizes], ())
                return x
        return op([self.read(self.real(x)), *sizes], names)

    def _split(self, step: Step, op: Op, values: list[Any], names: Any, is_large: bool) -> Any:
        """Makes the views now. Where one is half of the tensor, a site may read the whole."""
        whole, views = values[0], op(values, names)
        if not (is_large and type(whole) in TENSORS and is_dense(whole)):
            return views
        if type(views) is tuple and step.is_unpacked:
            return (*[self._half(step, view, whole) for view in views],)
        return self._half(step, views, whole) if type(views) is Tensor else views

    def _half(self, step: Step, view: Tensor, whole: Tensor) -> Any:
        place = half_of(whole, view)
        return self.add(step, HALF, [view, whole, place], ()) if place else view


def _are_sizes(op: Op, x: Any) -> bool:
    """Whether it tells where to split, or is a norm's shape or a mean's axes."""
    if op.name in SPLITS:
        return type(x) in (tuple, list, slice)
    is_sequence = op.name in _WITH_SIZES and type(x) in (tuple, list, torch.Size)
    return is_sequence and {*map(type, x)} == {int}


def _changes_nothing(op: Op, values: list[Any], names: tuple[str, ...]) -> bool:
    """Whether it is a cast or a dropout that gives its tensor back, for a later step to write."""
    if op.name == "dropout":
        rate = op.named(values, names).get("p") if names else (*values, None, None)[1]
        return type(rate) in (int, float) and not rate
    return type(values[0]) in TENSORS and (*values, torch.float32)[1] is values[0].dtype
