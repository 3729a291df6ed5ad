"""Schedules the steps that a survey meets. Where they form a site, it marks and reports them."""

from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import nn

from torchops._fuse import lookup, report, sizes
from torchops._fuse.deferred import Deferred, Pending
from torchops._fuse.drafts import Path, common, mark
from torchops._fuse.ops import ACTIVATIONS, LOSS, NORMS, REDUCTIONS, ROW_NORMS, Op
from torchops._fuse.recompute import is_product
from torchops._fuse.report import Site
from torchops._fuse.schedule import Action, schedule
from torchops._fuse.sites import loss
from torchops._fuse.twins import Twins
from torchops._torch_private import children_of, has_no_hooks


def is_surveyed(module: nn.Module, method: Any) -> bool:
    """A layer of PyTorch's keeps its class. Its parent has the site, if it has one."""
    return bool(children_of(module)) or not (getattr(method, "__module__", None) or "").startswith(
        "torch."
    )


def _is_mlp(module: nn.Module | None) -> bool:
    """Of a module that reads a site's result: whether it hands that on to its own Linears."""
    return module is not None and not isinstance(module, nn.Linear) and not is_product(module, True)


class State(NamedTuple):
    """The queue at a fork."""

    queued: list[tuple[Deferred, int]]
    writes: bool
    passed: list[Path]


def queue_length(end: tuple[Any, State]) -> int:
    return len(end[1].queued)


class Row(NamedTuple):
    site: Site
    children: list[nn.Module]  # those that it runs through, whose own rows it replaces
    within: Path  # the calls down to the child that has all of it, if one has


class Findings(Pending):
    """Those for one module."""

    tensor_types = frozenset([lookup.Unknown])

    def __init__(self, name: str, module: nn.Module, twins: Twins) -> None:
        self.queued, self.name, self.twins = [], name, twins
        self.asked: set[int] = set()  # the modules whose exact class the code looks at
        self.passed: list[Path] = []  # the calls that the queued steps have waited through
        self.entered: list[object] = []  # the functions whose twins are being made
        self._rows: dict[object, Row] = {}
        self._paths: dict[Deferred, Path] = {}
        self._names = {id(child): path for path, child in module.named_modules(prefix=name)}

    def rows(self) -> list[Row]:
        """A child that no site of this module runs through is called, and has its own rows."""
        rows = self._rows.values()
        return [row for row in rows if all(c.node in c.draft.marked for c in row.within)]

    def skip(self, function: FunctionType, reason: str) -> None:
        code = function.__code__
        site = Site(self.name, code.co_name, code.co_filename, code.co_firstlineno, reason)
        self._rows[code] = Row(site, [], ())

    def meet(self, path: Path, op: Op, args: list[Any], names: tuple[str, ...]) -> Deferred:
        draft, node, _ = path[-1]
        draft.steps[node].reduces = op.name in REDUCTIONS
        result = self.add(draft.steps[node], op, lookup.stand_ins(op, args, names), names)
        self._paths[result] = path
        return result

    def run_alone(self, x: Deferred) -> bool:
        x.value = lookup.Unknown()
        return True

    def add_loss(self, path: Path) -> None:
        """For the call of a loss function that loss_adapter.py may take."""
        draft, node, _ = path[-1]
        step, file = draft.step(node), draft.function.__code__.co_filename
        step.is_loss, step.least = True, sizes.LOSS
        row = Row(Site(self.name, loss.PATTERN, file, node.lineno), [], ())
        step.sites[self.owner] = self._rows.setdefault(step, row).site
        mark(path)

    def meet_product(self, path: Path, x: object) -> None:
        """For the call of a Linear on a real tensor. Those of an attention may share one cast."""
        draft, node, _ = path[-1]
        calls = draft.products
        calls[node] = path, x
        layers = {id(way[-1].module) for way, _ in calls.values()}
        if len(layers) < 3 or len({id(given) for _, given in calls.values()}) == len(calls):
            return
        (first, *_), file = calls, draft.function.__code__.co_filename
        site = Site(self.name, "one cast for several Linears", file, first.lineno)
        site = self._rows.setdefault(draft.step(first), Row(site, [], ())).site
        for call, (way, _) in calls.items():
            draft.step(call).of_casts = site
            mark(way)

    def state(self) -> State:
        return State([(x, x.holders) for x in self.queued], self.writes, [*self.passed])

    def restore(self, state: State) -> None:
        self.queued, self.writes, self.passed = [], state.writes, [*state.passed]
        for node, holders in state.queued:
            node.holders, node.value = holders, None
            self.queued.append(node)

    def flush(self, fed: Deferred | None = None, product: Path = (), reason: str = "") -> None:
        """`product` is the call that reads `fed`. A `reason` speaks against recomputing there."""
        nodes, passed, self.passed = self.queued, self.passed, []
        if not nodes:
            return
        with torch.enable_grad():
            values, entries = self.take()
        runs = [(a, [values[step.slot] for step in a.steps]) for a in schedule(entries)]
        paths = [self._paths[node] for node in nodes]
        is_fed = any(
            self._note_product(a, run, product, reason) for a, run in runs if run[-1] is fed
        )
        if is_fed:
            paths.append(product)
        # Steps that are all in one child give no reason to follow that child's call, if it has a
        # survey of its own.
        within = common(paths)[:-1]
        while within and not self._has_survey(within[-1].module):
            within = within[:-1]
        for action, run in runs:
            self._note(action, run, within, is_read=bool(action.steps[-1].users) or is_fed)
        if is_fed or any(action.kernel for action, _ in runs):
            for path in (*paths, *passed):
                mark(path[len(within) :] if path[: len(within)] == within else ())
        for node in nodes:
            node.value = lookup.result_of(node.op.name)

    def _has_survey(self, module: nn.Module | None) -> bool:
        return (
            module is not None
            and id(module) in self._names
            and is_surveyed(module, type(module).forward)
        )

    def _note(self, action: Action, run: list[Deferred], within: Path, is_read: bool) -> None:
        if action.kernel:
            site = self._add_row(run, action.pattern, within=within)
            run[-1].step.sites[run[0].owner] = site
            # On small tensors, a formula with an activation may still leave a gate.
            is_built_in = action.any_size or (
                len(run) > 1 and any(node.op.name in ACTIVATIONS for node in run)
            )
            least = sizes.BUILT_IN if is_built_in else sizes.FORMULA
            names = {node.op.name for node in run}
            if names & {*NORMS, *ROW_NORMS}:
                least = sizes.NORM if is_built_in else sizes.LONE_NORM
            elif LOSS in names:
                least = sizes.LOSS
            elif names & {*REDUCTIONS, "turn"}:  # as in a written-out norm, and in a rotary
                least = sizes.ANY_SIZE
            for node in run:
                node.step.allow(least)
                *calls, own = self._paths[node]
                for call in (own, *(call for call in calls if call.module is not None)):
                    call.draft.step(call.node).sites.setdefault(node.owner, site)
        elif action.reason and not is_read:
            self._add_row(run, action.pattern, action.reason, within=within)
        elif action.pattern in ACTIVATIONS and not is_read:
            self._add_row(run, action.pattern, report.ALONE)

    def _note_product(self, action: Action, run: list[Deferred], at: Path, reason: str) -> bool:
        """Whether the product's call must be a step: to recompute, or to be given 16 bits."""
        draft, call, module = at[-1]
        if self.twins.recompute and action.keeps_inputs and not _is_mlp(module):
            site = self._add_row(run, f"{action.pattern}, recomputed", reason, at=at)
            if not reason:
                draft.step(call).sites[id(module)] = site
                for node in run:
                    node.step.allow(sizes.ANY_SIZE)
                    node.step.any_size = True
        elif not action.may_narrow:
            return False
        draft.step(call).is_product = not reason
        return not reason

    def _add_row(
        self, run: list[Deferred], pattern: str, reason: str = "", at: Path = (), within: Path = ()
    ) -> Site:
        paths = [self._paths[node] for node in run]
        children = [call.module for path in paths for call in path if call.module is not None]
        # Its line is the innermost that has all of it, but not one within a layer of PyTorch's.
        outer, *inner = at or common(paths)
        own = [c for c in inner if not (c.draft.function.__module__ or "").startswith("torch.")]
        function, node = (call := (outer, *own)[-1]).draft.function, call.node
        name = self.name
        if function is nn.Sequential.forward:  # whose line says nothing
            name = self._names.get(id(paths[0][0].module), name)
        # A way through the code that meets the same steps again finds the same row.
        key = run[-1].step, run[0].owner, bool(at), bool(reason)
        if not all(map(has_no_hooks, children)):
            reason = reason or report.HOOKED
        site = Site(name, pattern, function.__code__.co_filename, node.lineno, reason)
        return self._rows.setdefault(key, Row(site, children, within)).site
