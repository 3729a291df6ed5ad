"""What a twin calls at its steps. Each looks at its callee and its tensors when it is reached."""

import functools
import itertools
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from torchops._fuse import execute, layers, loss_adapter, report, sizes
from torchops._fuse.deferred import Deferred, Pending, is_pending, is_unshared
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
    REDUCTIONS,
    RESHAPES,
    ROW_NORMS,
    SPLITS,
    TENSORS,
    Op,
    Product,
    half_of,
)
from torchops._fuse.readers import only_multiplies
from torchops._fuse.recompute import Recipe, is_product, is_unhooked
from torchops._fuse.sites import convolution, loss
from torchops._fuse.twins import Step, Twin, Twins, resolve
from torchops._interop.route import is_traced
from torchops._torch_private import (
    can_add_saved_tensors_hooks,
    choices_of_checkpoint,
    has_function_mode,
    has_no_hooks,
    is_any_autocast_enabled,
    is_in_torch_func,
    is_private,
)

# Operators and tests on these run none of the model's code.
_PLAIN = CONSTANTS | {*TENSORS, tuple, list, dict, slice, torch.Size, torch.device, ModuleType}
_SPECIAL = {*CASTS, *CONVOLUTIONS, *SPLITS, "dropout"}
# The bits of `Queue.outcomes`: a step's tensors were too small, and a step had another outcome.
_SMALL, _OTHER = 1, 2


def enter(twins: Twins, twin: Twin, function: FunctionType, args: Any, kwargs: Any) -> Any:
    """Calls the twin of `function`, on real values."""
    # A compiler or a transform is shown the stock code.
    if is_traced() or is_in_torch_func():
        return function(*args, **kwargs)
    twins.is_called = True
    if twin.wrapper:  # It has no steps, and the function in it comes here again.
        return twin.bind(function, None)(*args, **kwargs)
    # Each choice that could differ when a checkpointed region runs again goes through this.
    choose = choices_of_checkpoint()
    if choose(twin.too_small is not None and twin.too_small == _sizes(args, kwargs)):
        return function(*args, **kwargs)
    queue = Queue(twins, choose)
    try:
        result = twin.bind(function, queue)(*args, **kwargs)
    finally:  # after an error too, since the steps before it would have run
        queue.flush()
    twin.too_small = _sizes(args, kwargs) if queue.outcomes == _SMALL else None
    return result


def _sizes(positional: Any, keywords: dict[str, Any]) -> list[Any]:
    """What arguments tell of the sizes of a call's tensors. An unknown object equals nothing."""
    found: list[Any] = [torch.is_grad_enabled(), is_any_autocast_enabled()]
    args = [*positional, *keywords.values()]
    for x in args:
        if (kind := type(x)) is Tensor or kind is nn.Parameter:
            found += x.numel(), x.is_cuda
        elif kind in CONSTANTS:
            found.append(x)
        elif (kind is tuple or kind is list or kind is dict) and len(args) < 64:
            args += itertools.islice(x.values() if kind is dict else x, 64)
        elif not isinstance(x, nn.Module):
            found.append(object())
    return found


class Queue(Pending):
    """That of one call of a module."""

    _had_grad: bool | None = None  # the grad mode before a call that steps waited for
    # The input of the last Linear and its cast, for as long as no other code has run.
    _cast: tuple[Tensor, Tensor] | None = None

    def __init__(self, twins: Twins, choose: Callable[[bool], bool]) -> None:
        self.queued, self._twins, self._choose = [], twins, choose
        self.outcomes = 0

    def __getitem__(self, index: object) -> object:
        """Lets a twin spell an index, as in `queue[..., ::2]`."""
        return index

    def flush(self, fed: Deferred | None = None, by: Product | None = None) -> Recipe | None:
        """Returns how to make `fed` again, if there is a way that holds no more memory.

        If it is read only `by` a product, it may get another dtype or layout than the stock one.
        """
        self._cast = None
        if not (nodes := self.queued):
            return None
        had_grad, self._had_grad = self._had_grad, None
        if had_grad not in (None, torch.is_grad_enabled()):
            with torch.set_grad_enabled(bool(had_grad)):
                return self.flush(fed, by)
        self.outcomes |= _OTHER
        values, entries = self.take(fed, by)
        for node in nodes:
            node.args.clear()  # so that `values` may be all that holds a tensor
        return execute.run(values, entries, self._choose, fed if self._twins.recompute else None)

    def value(self, x: Any) -> Any:
        if self.queued or self._cast:
            self.flush()
        return x.value if type(x) is Deferred else x

    def run_alone(self, x: Deferred) -> bool:
        if self._had_grad is None:
            x.value = x.op(x.args, x.names)
        return x.value is not None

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
        return (
            items
            if getattr(type(items), "__iter__", None) in PLAIN_LOOPS
            else self._flushing(items)
        )

    def _flushing(self, items: Any) -> Iterator[Any]:
        for item in self.value(items):
            yield item
            self.flush()

    def hold(self, x: Any) -> Any:
        """An argument of a layer. Steps wait for the layer if it cannot reach their one tensor."""
        if self.queued:
            tensors = [y for node in self.queued for y in node.args if type(y) in TENSORS]
            is_one = len({*map(id, tensors)}) == 1 and tensors[0].is_floating_point()
            if self._choose(is_one and is_private(tensors, 0, references=2 * len(tensors))):
                self.writes = False
                if self._had_grad is None:
                    self._had_grad = torch.is_grad_enabled()
                return x
            self._decline(self.queued[0].step, report.REACHABLE, self.queued[0].owner)
        return self.value(x)

    def call(self, step: Step, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        if op := FUNCTIONS.get(id(callee)):
            return self.apply(step, [*args, *kwargs.values()], (*kwargs,), op)
        if step.is_product and args and is_unshared(args[0]):
            if self._choose(is_product(callee, self._twins.recompute) and is_unhooked(callee)):
                return self._feed(step, callee, args, kwargs)
            if self._choose(is_any_autocast_enabled() and only_multiplies(callee)):
                self.flush(args[0], Product.LINEAR)
            self._decline(step, report.NO_PRODUCT, id(callee))
        if step.of_casts and len(args) == 1 and not (kwargs or self.queued):
            return self._share_cast(step.of_casts, callee, self.real(args[0]))
        if step.is_loss:
            return self._loss(step, callee, args, kwargs)
        if step.is_convolution and args and is_unshared(args[0]):
            product = layers.as_convolution(callee)
            if self._choose(product is not None) and self.starts_with_norm():
                self.flush(args[0], product or Product.CONVOLUTION)
        if step.is_shortcut and not kwargs:
            args = (*map(self.real, args),)
            if self.starts_with_norm() and self._choose(self._may_wait_for(callee)):
                return callee(*args)
        if callee is checkpoint and args:
            return self._now(callee, (self._region(step, args[0]), *args[1:]), kwargs)
        function, given, keywords = resolve(callee, args, kwargs)
        op, is_module = FUNCTIONS.get(id(function)), isinstance(callee, nn.Module)
        twin = step.twins.get(id(function.__code__)) if type(function) is FunctionType else None
        if not (op or twin):
            if any(each.function.__code__ is not each.code for each in step.twins.values()):
                self._twins.clear()  # a function has been edited, so the next call surveys again
        elif is_module and not self._choose(has_no_hooks(callee)):
            self._decline(step, report.HOOKED, id(callee))
        elif op:
            return self.apply(step, [*given, *keywords.values()], (*keywords,), op)
        elif twin and twin.is_inlined:
            return self._inline(step, twin, function, callee, given, keywords)
        elif twin:
            if twin.wrapper:  # whose steps go to another queue
                self.outcomes |= _OTHER
            return self._now(twin.bind(function, self), given, keywords)
        return self._now(callee, args, kwargs)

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
        return self._now(callee, (pair, *rest), kwargs)

    def _share_cast(self, site: report.Site, product: Any, x: Any) -> Any:
        """Calls a Linear. Autocast would cast x again for each one that reads it."""
        is_wide = type(x) is Tensor and x.dtype is torch.float32 and x.layout is torch.strided
        if not (is_wide and (x.is_cuda or x.is_cpu) and torch.is_autocast_enabled(x.device.type)):
            reason = report.NO_CAST
        elif x.is_nested or x.numel() < sizes.LONE_NORM[x.is_cuda]:
            reason = report.TOO_SMALL
        elif self._choose(
            is_product(product, False) and only_multiplies(product) and not has_function_mode()
        ):
            if self._cast and self._cast[0] is x:
                site.count(site.pattern)
            else:
                self._cast = x, x.to(torch.get_autocast_dtype(x.device.type))
            self.outcomes |= _OTHER
            return product(self._cast[1])
        else:
            reason = report.NO_PRODUCT
        self.outcomes |= _OTHER if reason is report.NO_PRODUCT else _SMALL
        site.reason = reason
        return self._now(product, (x,), {})

    def _loss(self, step: Step, callee: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.flush()
        args, logits = [*map(self.real, args)], self.real(kwargs.get("logits", args and args[0]))
        if not self._choose(loss_adapter.takes(callee, logits) and not has_function_mode()):
            self._decline(step, report.OWN_LOSS, self.owner)
        elif logits.numel() < step.least[logits.is_cuda]:
            self._decline(step, report.TOO_SMALL, self.owner)
        elif site := step.site(self.owner):
            self.outcomes |= _OTHER
            site.reason = report.REFUSED
            logits = loss_adapter.Logits.of(logits, logits.dtype, lambda: site.count(loss.PATTERN))
            kwargs, args = (
                (kwargs | {"logits": logits}, args)
                if "logits" in kwargs
                else (kwargs, [logits, *args[1:]])
            )
        return self._now(callee, args, kwargs)

    def _may_wait_for(self, layer: Any) -> bool:
        """Not under checkpointing, whose second run may end at the norm, and skip the layer."""
        operands = {id(x) for node in self.queued for x in node.args}
        return can_add_saved_tensors_hooks() and layers.is_shortcut(layer, operands)

    def _inline(
        self, step: Step, twin: Twin, function: Any, callee: Any, args: Any, kwargs: Any
    ) -> Any:
        """Calls a twin that shares this queue, or the stock forward of a child on small tensors."""
        child = id(callee)
        is_alone = not self.queued and child in step.sites
        known = step.too_small.get(child)
        if is_alone and self._choose(known is not None and known == _sizes(args, kwargs)):
            self._decline(step, report.TOO_SMALL, child)
            return function(*args, **kwargs)
        owner, earlier, self.outcomes = self.owner, self.outcomes, 0
        self.owner = child if isinstance(callee, nn.Module) else owner
        try:
            result = twin.bind(function, self)(*args, **kwargs)
            if is_alone and self.outcomes == _SMALL and not self.queued:
                step.too_small[child] = _sizes(args, kwargs)
            return result
        finally:
            self.owner, self.outcomes = owner, self.outcomes | earlier

    def _region(self, step: Step, callee: Any) -> Any:
        """What to checkpoint in the place of a function or a method."""
        function, bound, keywords = resolve(callee, (), {})
        twin = type(function) is FunctionType and step.twins.get(id(function.__code__))
        if not twin or isinstance(callee, nn.Module):
            return callee
        self.outcomes |= _OTHER
        region = functools.partial(enter, self._twins, twin, function)
        return lambda *args, **kwargs: region((*bound, *args), keywords | kwargs)

    def _now(self, callee: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.flush()
        return callee(*map(self.real, args), **{name: self.real(x) for name, x in kwargs.items()})

    def _decline(self, step: Step, reason: str, owner: int) -> None:
        self.outcomes |= _SMALL if reason is report.TOO_SMALL else _OTHER
        if site := step.site(owner):
            site.reason = reason

    def apply(self, step: Step, values: list[Any], names: Any, op: Any = None) -> Any:
        """`names` are the keywords of the last values. `op` is given for a call."""
        op = op or step.op
        if op.name in RESHAPES:
            return self._reshape(step, op, values, names)
        reason = self._look(step, op, values)
        if names and op.name not in SPLITS and not op.takes(names):
            reason = report.UNUSUAL
        if op.name in _SPECIAL and reason in ("", report.TOO_SMALL):
            if op.name in SPLITS:
                return self._split(
                    step, op, [self.read(self.real(x)) for x in values], names, not reason
                )
            if _changes_nothing(op, values, names):
                return values[0]
            if op.name in CONVOLUTIONS:
                values = [*map(self.value, values)]
                reason = convolution.obstacle(op.named(values, names), step.least)
            elif op.name == "dropout":
                reason = report.DROPOUT
        if not reason:
            return self.add(step, op, values, names)
        self._decline(step, reason, self.owner)
        writes = self.writes or op.name in NORMS or op.is_in_place(values, names)
        if reason is report.TOO_SMALL and not writes:
            return op(values, names)  # which the queued steps need not run before
        return op([*map(self.value, values)], names)

    def _look(self, step: Step, op: Op, values: list[Any]) -> str:
        """Why a step must run at once, if it must. Makes real each value that is ready."""
        if self._had_grad is not None and self._had_grad != torch.is_grad_enabled():
            self.flush()
        # A mode does not come or go while steps are queued.
        if not (self.queued or self._choose(not has_function_mode())):
            return report.MODE
        reason = report.TOO_SMALL
        for i, x in enumerate(values):
            if (kind := type(x)) is Deferred:
                if x.value is None:
                    reason = ""
                    continue
                values[i] = x = x.value
                kind = type(x)
            if kind in TENSORS and x.layout is torch.strided and not x.is_nested:
                if reason and x.numel() >= step.least[x.is_cuda]:
                    reason = ""
            elif kind not in CONSTANTS:
                if not _are_sizes(op, x):
                    return report.UNUSUAL
                if op.name not in SPLITS:  # A schedule is looked up by them.
                    values[i] = (*x,)
        return reason

    def _reshape(self, step: Step, op: Op, values: list[Any], names: Any) -> Any:
        """A view of a pending cast becomes a cast of the view, which a loss can then do without."""
        x, sizes = values[0], [self.read(self.real(size)) for size in values[1:]]
        if is_unshared(x) and not names and self._had_grad is None:
            if (
                x.op is PAIRS
                and op.name == "flatten"
                and sizes in ([-2], [x.args[1].args[1].dim() - 1])
            ):
                return self.add(step, FLAT_PAIRS, [x], ())
            is_cast = x.op.name in CASTS and type(x.args[0]) in TENSORS
            if is_cast and x.args[0].is_contiguous() and {*map(type, sizes)} <= {int}:
                x.args[0] = op([x.args[0], *sizes], ())
                return x
        return op([self.read(self.real(x)), *sizes], names)

    def _split(self, step: Step, op: Op, values: list[Any], names: Any, is_large: bool) -> Any:
        """Makes the views now. Where one is half of the tensor, a site may read the whole."""

        def defer(view: Tensor) -> Any:
            place = is_large and type(values[0]) in TENSORS and half_of(values[0], view)
            return self.add(step, HALF, [view, values[0], place], ()) if place else view

        views = op(values, names)
        if type(views) is tuple and step.is_unpacked:
            return (*map(defer, views),)
        return defer(views) if type(views) is Tensor else views

    def _feed(self, step: Step, product: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Calls a Linear on a result that nothing else will read."""
        narrows = is_any_autocast_enabled() and is_product(product, with_adapters=False)
        if narrows:  # A tensor subclass might not cast its input.
            weights = product.parameters() if isinstance(product, nn.Module) else args[1:2]
            narrows = all(type(weight) in TENSORS for weight in weights)
        recipe = self.flush(args[0], Product.LINEAR if self._choose(narrows) else None)
        # Only the innermost hooks apply, and ours would hide those of checkpointing or offloading.
        if not (recipe and can_add_saved_tensors_hooks()):
            self._decline(step, report.NO_RECIPE, id(product))
            return self._now(product, args, kwargs)
        with recipe:
            result = self._now(product, args, kwargs)
        if not recipe.uses:
            self._decline(step, report.NOT_SAVED, id(product))
        elif site := step.site(id(product)):
            site.count(recipe.pattern)
        return result


def _are_sizes(op: Op, x: Any) -> bool:
    """Whether it tells where to split, or is a convolution's strides or a norm's shape."""
    if op.name in SPLITS:
        return type(x) in (tuple, list, slice)
    takes_sizes = op.name in (*CONVOLUTIONS, *ROW_NORMS, *REDUCTIONS)
    return takes_sizes and type(x) in (tuple, list, torch.Size) and {*map(type, x)} == {int}


def _changes_nothing(op: Op, values: list[Any], names: tuple[str, ...]) -> bool:
    """Whether it is a cast or a dropout that gives its tensor back, for a later step to write."""
    if op.name == "dropout":
        rate = op.named(values, names).get("p")
        return type(rate) in (int, float) and not rate
    is_cast = op.name in CASTS and type(values[0]) in TENSORS
    return is_cast and (*values, torch.float32)[1] is values[0].dtype
