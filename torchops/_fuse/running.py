"""The queue of a real call: its state, and how it is emptied."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchops._fuse import execute, report
from torchops._fuse.deferred import Deferred, Pending
from torchops._fuse.ops import Product
from torchops._fuse.plans import planned
from torchops._fuse.recompute import Recipe
from torchops._fuse.twins import Step, Twins

# The bits of `outcomes`: a step was declined that a like call would decline too, as one with small
# tensors is; and a step had another outcome.
SMALL, OTHER = 1, 2
_FOR_LIKE_CALLS = {report.TOO_SMALL, report.OWN_BIAS, report.NO_CAST, report.NOT_ON_GPU}


class Running(Pending):
    """The base of `Queue`: what its steps have queued, and what has become of them."""

    def __init__(self, twins: Twins, choose: Callable[[bool], bool]) -> None:
        self.queued, self.twins, self.choose = [], twins, choose
        self.writes, self.owner, self.outcomes = False, 0, 0
        self.size = 0  # of the last tensor that was large enough for its step
        self.had_grad: bool | None = None  # the grad mode before a call that steps waited for
        # The input of the last Linear and its cast, for as long as no other code has run.
        self.cast: tuple[Tensor, Tensor] | None = None

    def flush(self, fed: Deferred | None = None, by: Product | None = None) -> Recipe | None:
        """Returns how to make `fed` again, if there is a way that holds no more memory.

        If it is read only `by` a product, it may get another dtype or layout than the stock one.
        """
        self.cast = None
        if not self.queued:
            return None
        if (had_grad := self.had_grad) is not None:
            self.had_grad = None
            if had_grad != torch.is_grad_enabled():
                with torch.set_grad_enabled(had_grad):
                    return self.flush(fed, by)
        self.outcomes |= OTHER
        values, actions = planned(nodes := self.take(), self.size, fed, by)
        for node in nodes:
            node.args.clear()  # so that `values` may be all that holds a tensor
        return execute.run(actions, values, self.choose, fed if self.twins.recompute else None)

    def value(self, x: Any) -> Any:
        if self.queued or self.cast:
            self.flush()
        return x.value if type(x) is Deferred else x

    def run_alone(self, x: Deferred) -> bool:
        if self.had_grad is None:
            x.value = x.op(x.args, x.names)
        return x.value is not None

    def realized(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Arguments as real values, for code that may do anything."""
        if self.queued or self.cast:
            self.flush()
        if Deferred in map(type, args):
            args = [*map(self.real, args)]
        return args, kwargs and {name: self.real(x) for name, x in kwargs.items()}

    def now(self, callee: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        args, kwargs = self.realized(args, kwargs)
        return callee(*args, **kwargs)

    def decline(self, step: Step, reason: str, owner: int) -> None:
        self.note(step.site(owner), reason)

    def count(self, site: report.Site | None, pattern: str) -> None:
        """Tells the report that a site ran which is never queued."""
        self.outcomes |= OTHER
        if site:
            site.count(pattern)

    def note(self, site: report.Site | None, reason: str) -> None:
        """Tells the report why a site did not run."""
        self.outcomes |= SMALL if reason in _FOR_LIKE_CALLS else OTHER
        if site:
            site.reason = reason
