"""Schedules the steps that a survey meets. Where they form a site, it marks and reports them."""

from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import nn

from torchops._fuse import lookup, pooling, products, report, sizes
from torchops._fuse.deferred import Deferred, Pending
from torchops._fuse.drafts import Path, common, mark
from torchops._fuse.ops import ACTIVATIONS, BIAS, LOSS, NORMS, REDUCTIONS, ROW_NORMS, Op
from torchops._fuse.plans import describe
from torchops._fuse.recompute import is_product
from torchops._fuse.report import Site
from torchops._fuse.schedule import Action, schedule
from torchops._fuse.sites.bias import FOLLOWERS
from torchops._fuse.twins import LinearSites, Twins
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
        # The result of the last call and its path, if that was a Linear's and nothing has read it.
        self._linear: tuple[lookup.Unknown, Path] | None = None
        self._after_linear: dict[Deferred, Path] = {}  # the activations of such results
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
        draft.steps[node].is_elementwise = op is not BIAS and op.name not in REDUCTIONS
        linear = None if self.queued or op.name not in FOLLOWERS else self._linear
        result = self.add(draft.steps[node], op, lookup.stand_ins(op, args, names), names)
        self._paths[result] = path
        if linear and linear[0] is args[0]:
            self._after_linear[result] = linear[1]
        return result

    def meet_linear(self, path: Path) -> lookup.Unknown:
        """For the call of a stock Linear, with nothing queued. Returns its result.

        Its bias is not queued here, since a gate or a norm after it would then be missed.
        """
        draft, node, layer = path[-1]
        assert isinstance(layer, nn.Linear)
        step, result = draft.step(node), lookup.Unknown()
        step.is_elementwise = False
        sites = step.linears.setdefault(id(layer), LinearSites())
        if products.has_odd_width(layer.out_features, layer.in_features) and not sites.padded:
            name, file = self._names.get(id(layer), self.name), draft.function.__code__.co_filename
            sites.padded = Site(name, products.PADDED, file, node.lineno)
            self._rows[step, id(layer)] = Row(sites.padded, [], ())
            step.roles.add("linear")
            mark(path)
        if lookup.attribute(layer, "bias") is not None:
            self._linear = result, path
        return result

    def meet_pool(self, path: Path, op: Op) -> lookup.Unknown:
        self.flush()
        step = path[-1].draft.step(path[-1].node)
        step.is_elementwise = False
        self._paths[pool := Deferred(step, op, [], (), self.owner)] = path
        self._give(self._add_row([pool], pooling.PATTERN), pool)
        mark(path)
        return lookup.Unknown()

    def share(self, x: Any) -> Any:
        return super().share(self._read_again(x))

    def real(self, x: Any) -> Any:
        return super().real(self._read_again(x))

    def _read_again(self, x: Any) -> Any:
        if self._linear and self._linear[0] is x:
            self._linear = None
        return x

    def run_alone(self, x: Deferred) -> bool:
        x.value = lookup.Unknown()
        return True

    def add_lone(self, path: Path, pattern: str) -> None:
        """For a site that is one call, and is never queued."""
        draft, node, _ = path[-1]
        step, file = draft.step(node), draft.function.__code__.co_filename
        step.is_elementwise = False
        row = Row(Site(self.name, pattern, file, node.lineno), [], ())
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
            draft.step(call).roles.add("cast")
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
        nodes, passed, self.passed, self._linear = self.take(), self.passed, [], None
        if not nodes:
            return
        with torch.enable_grad():
            values, entries = describe(nodes, tensor_types=self.tensor_types)
        runs = [(a, [values[step.slot] for step in a.steps]) for a in schedule(entries)]
        paths = [self._paths[node] for node in nodes]
        is_fed = any(
            self._note_product(a, run, product, reason) for a, run in runs if run[-1] is fed
        )
        if is_fed:
            paths.append(product)
        # A lone activation takes over the bias of a Linear before it.
        linear = self._after_linear.get(nodes[0]) if runs[0][1] == nodes[:1] else None
        if linear:
            paths.insert(0, linear)
            self._note_bias(linear, *runs.pop(0))
        # Steps that are all in one child give no reason to follow that child's call, if it has a
        # survey of its own.
        within = common(paths)[:-1]
        while within and not self._has_survey(within[-1].module):
            within = within[:-1]
        for action, run in runs:
            self._note(action, run, within, is_read=bool(action.steps[-1].users) or is_fed)
        if is_fed or linear or any(action.kernel for action, _ in runs):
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
                if is_built_in and "group_norm" in names:
                    least = sizes.GROUP_NORM
            elif LOSS in names:
                least = sizes.LOSS
            elif names & {*REDUCTIONS, "turn"}:  # as in a written-out norm, and in a rotary
                least = sizes.ANY_SIZE
            for node in run:
                node.step.allow(least)
                self._give(site, node)
        elif action.reason and not is_read:
            self._add_row(run, action.pattern, action.reason, within=within)
        elif action.pattern in ACTIVATIONS and not is_read:
            self._add_row(run, action.pattern, report.ALONE)

    def _note_bias(self, linear: Path, action: Action, run: list[Deferred]) -> None:
        (draft, call, layer), (activation,) = linear[-1], run
        step = draft.step(call)
        self._paths[bias := Deferred(step, BIAS, [], (), id(layer))] = linear
        site = self._add_row([bias, activation], f"bias + {action.pattern}")
        step.linears[id(layer)].bias = activation.step.sites[id(layer)] = site
        step.roles.add("linear")
        self._give(site, activation)

    def _give(self, site: Site, node: Deferred) -> None:
        """Tells a step, and each call of a child that leads to it, which site to report to."""
        *calls, own = self._paths[node]
        for call in (own, *(call for call in calls if call.module is not None)):
            call.draft.step(call.node).sites.setdefault(node.owner, site)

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
        if not reason:
            draft.step(call).roles.add("product")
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
