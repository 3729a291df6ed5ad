"""Schedules the steps that a survey meets. Where they form a site, it marks and reports them."""

from typing import Any, NamedTuple

import torch
from torch import nn

from torchops._fuse import report, sizes
from torchops._fuse.deferred import Deferred, Pending
from torchops._fuse.drafts import Path, common, mark
from torchops._fuse.lookup import Unknown, stand_ins
from torchops._fuse.ops import ACTIVATIONS, Op
from torchops._fuse.report import Site
from torchops._fuse.schedule import Action, schedule
from torchops._fuse.twins import Twins
from torchops._torch_private import has_no_hooks


class State(NamedTuple):
    """The queue at a fork."""

    queued: list[tuple[Deferred, int, bool]]
    writes: bool
    passed: list[Path]


def queue_length(end: tuple[Any, State]) -> int:
    return len(end[1].queued)


class Findings(Pending):
    """Those for one module."""

    def __init__(self, name: str, module: nn.Module, twins: Twins) -> None:
        self.queued, self.name, self.twins = [], name, twins
        self.sites: dict[object, Site] = {}
        self.covered: set[int] = set()  # the children whose own rows these sites replace
        self.asked: set[int] = set()  # the modules whose exact class the code looks at
        self.passed: list[Path] = []  # the calls that the queued steps have waited through
        self.entered: list[object] = []  # the functions whose twins are being made
        self._paths: dict[Deferred, Path] = {}
        self._members = set(map(id, module.modules()))

    def meet(self, path: Path, op: Op, args: list[Any], names: tuple[str, ...]) -> Deferred:
        draft, node, _ = path[-1]
        result = self.add(draft.steps[node], op, stand_ins(op, args), names)
        self._paths[result] = path
        return result

    def state(self) -> State:
        return State([(x, x.holders, x.is_used) for x in self.queued], self.writes, [*self.passed])

    def restore(self, state: State) -> None:
        self.queued, self.writes, self.passed = [], state.writes, [*state.passed]
        for node, holders, is_used in state.queued:
            node.holders, node.is_used, node.value = holders, is_used, None
            self.queued.append(node)

    def flush(self, fed: Deferred | None = None, product: Path = (), reason: str = "") -> None:
        """`product` is the call that reads `fed`. A `reason` speaks against recomputing there."""
        nodes, passed, self.passed = self.queued, self.passed, []
        if not nodes:
            return
        with torch.enable_grad():
            values, entries = self.take()
        found = [(a, [values[step.slot] for step in a.steps]) for a in schedule(entries)]
        paths = [self._paths[node] for node in nodes]
        is_fed = any(self._feed(a, run, product, reason) for a, run in found if run[-1] is fed)
        # Steps that are all in one child are left to that child.
        is_own = is_fed or all(id(c.module) not in self._members for c in common(paths)[:-1])
        for action, run in found:
            if action.kernel and is_own:
                run[-1].step.sites[run[0].owner] = site = self._report(run, action.pattern)
                # On small tensors, a formula with an activation may still leave a gate.
                is_built_in = action.any_size or any(node.op.name in ACTIVATIONS for node in run)
                for node in run:
                    for call in self._paths[node]:
                        if call.module is not None or call is self._paths[node][-1]:
                            call.draft.step(call.node).sites.setdefault(node.owner, site)
                    node.step.allow(sizes.BUILT_IN if is_built_in else sizes.FORMULA)
            elif not (action.kernel or run[-1].is_used or is_fed):
                if action.reason and is_own:
                    self._report(run, action.pattern, action.reason)
                elif action.pattern in ACTIVATIONS:
                    self._report(run, action.pattern, report.ALONE)
        if is_fed or (is_own and any(action.kernel for action, _ in found)):
            for path in (*paths, *passed, *[product] * is_fed):
                mark(path)
        for node in nodes:
            node.value = Unknown()

    def _feed(self, action: Action, run: list[Deferred], product: Path, reason: str) -> bool:
        """Whether the product's call must be a step: to recompute, or to be given 16 bits."""
        draft, call, module = product[-1]
        recomputes = self.twins.recompute and action.keeps_inputs
        if recomputes:
            site = self._report(run, f"{action.pattern}, recomputed", reason, product)
        if reason or not (recomputes or (action.kernel and action.may_narrow)):
            return False
        step = draft.step(call)
        step.is_product = True
        if recomputes:
            for node in run:
                node.step.allow(sizes.ANY_SIZE)
            step.sites[id(module or torch.nn.functional.linear)] = site
        return True

    def _report(self, run: list[Deferred], pattern: str, reason: str = "", at: Path = ()) -> Site:
        paths = [self._paths[node] for node in run]
        modules = [call.module for path in paths for call in path if call.module is not None]
        self.covered.update(map(id, modules))
        # The innermost place that has all of it, but not within a layer of PyTorch's.
        outer, *inner = at or common(paths)
        own = [c for c in inner if not (c.draft.function.__module__ or "").startswith("torch.")]
        draft, node, _ = (outer, *own)[-1]
        key = run[-1].step, run[0].owner, bool(at), bool(reason)
        reason = reason or report.HOOKED * (not all(map(has_no_hooks, modules)))
        site = Site(self.name, pattern, draft.function.__code__.co_filename, node.lineno, reason)
        return self.sites.setdefault(key, site)
