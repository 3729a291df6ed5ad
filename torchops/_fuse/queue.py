"""What a twin calls at its steps. Each looks at its callee and its tensors when it is reached."""

from collections.abc import Iterator
from types import EllipsisType, FunctionType, NoneType
from typing import Any

import torch
from torch import Tensor, nn

from torchops._fuse import execute, report
from torchops._fuse.deferred import Deferred, Pending, is_pending
from torchops._fuse.ops import CASTS, CONVOLUTIONS, FUNCTIONS, HALF, KEYWORDS, SPLITS, Op, half_of
from torchops._fuse.recompute import Recipe, is_product
from torchops._fuse.schedule import SMALL
from torchops._fuse.sites import convolution
from torchops._fuse.twins import Step, Twin, Twins, resolve
from torchops._torch_private import (
    can_add_saved_tensors_hooks,
    choices_of_checkpoint,
    has_function_mode,
    has_no_hooks,
    is_private,
)

_TENSORS = (Tensor, nn.Parameter)
_CONSTANTS = frozenset((int, float, bool, str, NoneType, torch.dtype))
# Operators, tests and loops on these run none of the model's code.
_PLAIN = _CONSTANTS | {*_TENSORS, tuple, list, dict, slice, EllipsisType, torch.Size, torch.device}
_LOOPS = (nn.Sequential.__iter__, nn.ModuleList.__iter__, list.__iter__, tuple.__iter__)


class Queue(Pending):
    """That of one call of a module."""

    def __init__(self, twins: Twins) -> None:
        self.queued, self._twins = [], twins
        # Each choice that could differ when a checkpointed region runs again goes through this.
        self._choose = choices_of_checkpoint()

    def __getitem__(self, index: object) -> object:
        """Lets a twin spell an index, as in `queue[..., ::2]`."""
        return index

    def enter(self, twin: Twin, function: FunctionType, args: Any, kwargs: Any) -> Any:
        try:
            return twin.bind(function, self)(*args, **kwargs)
        finally:  # after an error too, since the steps before it would have run
            self.flush()

    def flush(self, fed: Deferred | None = None, narrows: bool = False) -> Recipe | None:
        """Returns how to make `fed` again, if there is a way that holds no more memory."""
        if not (nodes := self.queued):
            return None
        values, entries = self.take(fed if narrows else None)
        for node in nodes:
            node.args.clear()  # so that `values` may be all that holds a tensor
        return execute.run(values, entries, self._choose, fed if self._twins.recompute else None)

    def read(self, x: Any) -> Any:
        """`x` as a real value, for an operator or a test."""
        return x if type(x) in _PLAIN and not self.writes else self.value(x)

    def unpack(self, x: Any) -> Any:
        return x if type(x) is tuple else self.value(x)

    def each(self, items: Any) -> Any:
        return items if getattr(type(items), "__iter__", None) in _LOOPS else self._flushing(items)

    def _flushing(self, items: Any) -> Iterator[Any]:
        for item in self.value(items):
            yield item
            self.flush()

    def hold(self, x: Any) -> Any:
        """An argument of a layer. Steps wait for the layer if it cannot reach their one tensor."""
        if self.queued:
            tensors = [y for node in self.queued for y in node.args if type(y) in _TENSORS]
            is_one = len({*map(id, tensors)}) == 1 and tensors[0].is_floating_point()
            if self._choose(is_one and is_private(tensors, 0, references=2 * len(tensors))):
                self.writes = False
                return x
            self._decline(self.queued[0].step, report.REACHABLE, self.queued[0].owner)
        return self.value(x)

    def call(self, step: Step, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        callee = self.real(callee)
        if op := FUNCTIONS.get(id(callee)):
            return self._apply(step, op, args, kwargs)
        if step.is_product and args and is_pending(args[0]) and args[0].holders == 1:
            if self._choose(is_product(callee, with_adapters=self._twins.recompute)):
                return self._feed(step, callee, args, kwargs)
            self._decline(step, report.NO_PRODUCT, id(callee))
        function, given, keywords = resolve(callee, args, kwargs)
        op, is_module = FUNCTIONS.get(id(function)), isinstance(callee, nn.Module)
        twin = step.twins.get(id(function.__code__)) if type(function) is FunctionType else None
        if not (op or twin):
            if any(each.function.__code__ is not each.code for each in step.twins.values()):
                self._twins.clear()  # a function has been edited, so the next call surveys again
        elif is_module and not self._choose(has_no_hooks(callee)):
            self._decline(step, report.HOOKED, id(callee))
        elif op:
            return self._apply(step, op, given, keywords)
        elif twin and twin.is_inlined:
            owner, self.owner = self.owner, id(callee) if is_module else self.owner
            try:
                return twin.bind(function, self)(*given, **keywords)
            finally:
                self.owner = owner
        elif twin:
            return self._now(twin.bind(function, self), given, keywords)
        return self._now(callee, args, kwargs)

    def apply(self, step: Step, /, *args: Any, **kwargs: Any) -> Any:
        assert step.op
        return self._apply(step, step.op, args, kwargs)

    def _now(self, callee: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.flush()
        return callee(*map(self.real, args), **{name: self.real(x) for name, x in kwargs.items()})

    def _decline(self, step: Step, reason: str, owner: int) -> None:
        if site := step.sites.get(owner):
            site.decline(reason)

    def _apply(self, step: Step, op: Op, args: Any, kwargs: dict[str, Any]) -> Any:
        given, names = (*args, *kwargs.values()), (*kwargs,)
        values = [x if type(x) is not Deferred or x.value is None else x.value for x in given]
        if op.name in SPLITS:
            return self._split(step, op, [*map(self.read, values)], names)
        if op.name == "dropout":
            rate = op.named(values, names).get("p")
            is_idle = type(rate) in (int, float) and not rate and not has_function_mode()
            return values[0] if self._choose(is_idle) else self._now(op.function, args, kwargs)
        if not (reason := self._obstacle(step, op, values, names)):
            # A cast that changes nothing gives the tensor itself, which a later step may write to.
            is_cast = op.name in CASTS and type(values[0]) in _TENSORS
            if is_cast and (*values, torch.float32)[1] is values[0].dtype:
                return op(values, names)
            return self.add(step, op, values, names)
        self._decline(step, reason, self.owner)
        if reason is report.TOO_SMALL and not (self.writes or op.is_in_place(values, names)):
            return op(values, names)  # which the other steps need not run before
        return self._now(op.function, args, kwargs)

    def _obstacle(self, step: Step, op: Op, values: list[Any], names: tuple[str, ...]) -> str:
        """Why a step must run at once, if it must."""
        is_convolution, is_large = op.name in CONVOLUTIONS, False
        for x in values:
            if type(x) is Deferred:
                is_large = True
            elif type(x) in _TENSORS and x.layout is torch.strided and not x.is_nested:
                is_large = is_large or step.waits or x.numel() >= SMALL
            elif type(x) not in _CONSTANTS and not (is_convolution and type(x) is tuple):
                return report.UNUSUAL
        if names and not KEYWORDS.issuperset(names):
            return report.UNUSUAL
        if not is_large:
            return report.TOO_SMALL
        if not self._choose(not has_function_mode()):
            return report.MODE
        if is_convolution:
            has_pass = convolution.has_bias_pass(op.named(values, names))
            values[:] = map(self.value, values)
            if not (has_pass and convolution.adds_bias_apart(values[0])):
                return report.NO_CUDNN
        return ""

    def _split(self, step: Step, op: Op, values: list[Any], names: tuple[str, ...]) -> Any:
        """Makes the views now. Where one is half of the tensor, a site may read the whole."""
        views = op(values, names)
        x = values[0] if values else None
        if not self._choose(type(x) in _TENSORS and not has_function_mode()):
            return views

        def defer(view: Tensor) -> Any:
            place = half_of(x, view)
            return self.add(step, HALF, [view, x, place], ()) if place else view

        if type(views) is tuple:
            return (*map(defer, views),) if step.is_unpacked else views
        return defer(views)

    def _feed(self, step: Step, product: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Calls a Linear on a result that nothing else will read."""
        weight = args[1] if args[1:] else getattr(product, "weight", None)
        is_plain = type(weight) in _TENSORS and is_product(product, with_adapters=False)
        recipe = self.flush(args[0], narrows=self._choose(is_plain))
        # Only the innermost hooks apply, and ours would hide those of checkpointing or offloading.
        if recipe and can_add_saved_tensors_hooks():
            with recipe:
                result = self._now(product, args, kwargs)
            if recipe.uses and (site := step.sites.get(id(product))):
                site.count(site.pattern)
        else:
            result = self._now(product, args, kwargs)
        self._decline(step, report.NOT_SAVED, id(product))
        return result
