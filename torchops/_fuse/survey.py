"""Follows a forward in the order in which it would run, and passes its steps to `Findings`.

Children, attributes and helper functions are looked up, and none is run. A survey only chooses
what to mark. If it is wrong or out of date, a site is missed, and the result is still right.
"""

import ast
import inspect
import itertools
import sys
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.utils.checkpoint import checkpoint

from torchops._fuse import layers, lookup, products, report
from torchops._fuse.decorators import decorated, wrapped
from torchops._fuse.deferred import is_pending, is_unshared
from torchops._fuse.drafts import Draft, Path, mark
from torchops._fuse.expressions import Expressions
from torchops._fuse.findings import Findings, State, queue_length
from torchops._fuse.liveness import SCOPES, liveness_of
from torchops._fuse.lookup import NUMBER, Unknown, may_be_tensor
from torchops._fuse.ops import ACTIVATIONS, AUGMENTED
from torchops._fuse.readers import only_multiplies
from torchops._fuse.recompute import is_product
from torchops._fuse.source import Definition, definition_of, nested_codes
from torchops._fuse.twins import Twin, resolve
from torchops._torch_private import children_of

_DEEPEST = 6  # calls within calls
_FOREIGN = {"torch", "torchops", *sys.stdlib_module_names}
# The parts of those whose functions lead to steps.
_KINDS = "activation batchnorm container conv dropout instancenorm loss normalization transformer"
_LAYERS = {*(f"torch.nn.modules.{kind}" for kind in _KINDS.split()), "torchops.nn._drop_ins"}
_POOLS = nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d
_FORWARDS: set[Any] = {kind.forward for kind in (nn.Identity, *_POOLS)}
# Layers that are always called. The first changes its class, and the second may communicate.
_OPAQUE = LazyModuleMixin, nn.SyncBatchNorm
# With these, a function would see its variables as the twin has them.
_INTROSPECTION = {"locals", "vars", "eval", "exec", "currentframe"}
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def twin_of(function: FunctionType, args: Any, findings: Findings) -> Twin:
    """For a call that starts with `args`. It takes and returns real values."""
    twin = None
    if function not in findings.entered:  # or it calls itself
        findings.entered.append(function)
        try:
            if inner := decorated(function):
                twin = wrapped(function, twin_of(inner, args, findings), findings.twins)
            elif definition := _source_of(function, findings):
                draft = Draft(function, definition, is_inlined=False, is_forward=True)
                Survey(findings, draft, ()).result(args, {})
                findings.flush()
                twin = draft.twin() if draft.marked else None
        except Exception as error:  # A model that works must go on working.
            findings.queued = []
            findings.skip(function, report.FAILED.format(repr(error)))
        findings.entered.pop()
    return twin or Twin(function, function.__code__)


def _is_own(function: FunctionType) -> bool:
    """Whether it is the model's code, and not a part of Python or PyTorch that has no steps."""
    home = function.__globals__.get("__name__") or ""
    return home.partition(".")[0] not in _FOREIGN or home in _LAYERS


def _source_of(function: FunctionType, findings: Findings) -> Definition | None:
    """None if it is not worth reading, or cannot be. That is reported where it may matter."""
    code = function.__code__
    if not _is_own(function):
        inner = getattr(function, "__wrapped__", None)
        if function is findings.entered[-1] and type(inner) is FunctionType and _is_own(inner):
            findings.skip(inner, report.DECORATED)
        return definition_of(function) if function in _FORWARDS else None
    if code.co_flags & _RESUMABLE or not _INTROSPECTION.isdisjoint(code.co_names):
        reason = report.INTROSPECTS
    elif definition := definition_of(function):
        return definition
    else:
        reason = report.NO_SOURCE
    if function is findings.entered[-1] or {*code.co_names} & {*ACTIVATIONS}:
        findings.skip(function, reason)
    return None


class Survey(Expressions):
    def result(self, args: Any, kwargs: dict[str, Any]) -> Any:
        signature = self.draft.definition.tree.args
        positional = (*signature.posonlyargs, *signature.args)
        self.variables.update(zip((arg.arg for arg in positional), args, strict=False), **kwargs)
        for arg in (*positional, *signature.kwonlyargs):
            is_scalar = getattr(arg.annotation, "id", "") in ("int", "float", "bool", "str")
            if is_scalar and type(self.variables[arg.arg]) is Unknown:
                self.variables[arg.arg] = NUMBER
        self._returns: list[tuple[Any, State]] = []
        if self._block(self.live.body):
            self._returns.append((None, self.findings.state()))
        return self.merge(self._returns) if self._returns else Unknown()

    def _block(self, statements: list[ast.stmt]) -> bool:
        """Whether it may reach its end."""
        return all(self._statement(s, statements[i + 1 : i + 4]) for i, s in enumerate(statements))

    def _statement(self, node: ast.stmt, following: list[ast.stmt]) -> bool:
        findings = self.findings
        match node:
            case ast.Assign([target], value) | ast.AnnAssign(target, _, value) if value:
                if self.live.may_defer.get(target):
                    self._bind(target, self.operand(value, len(getattr(target, "elts", ())) == 2))
                else:
                    self._bind(target, self.real(value))
            case ast.AugAssign(ast.Name() as target, op, value) if type(op) in AUGMENTED:
                args, x = [self.operand(target), self.operand(value)], NUMBER
                if may_be_tensor(args[0]) or may_be_tensor(args[1]):
                    x = self.apply(node, AUGMENTED[type(op)], args)
                self._bind(target, x if self.live.may_defer.get(target) else findings.value(x))
            case ast.Return(value):
                x = self.operand(value or ast.Constant(None))
                x = x if self.draft.is_inlined else findings.value(x)
                self._returns.append((x, findings.state()))
            case ast.If(test, body, orelse):
                simple = (ast.Assign, ast.AugAssign, ast.Return)
                then = [*itertools.takewhile(lambda s: isinstance(s, simple), following)]
                return self._branch(self.real(test), body, orelse, then)
            case ast.For(target, iterable, body):
                self._loop(target, iterable, lambda: self._block(body))
            case ast.FunctionDef(name):
                findings.flush()
                self.variables[name] = self._local_function(node)
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(), "add_")) as value):
                findings.drop(self.operand(value))
            case ast.Assert(test):
                self.real(test)
            case ast.Expr(ast.Constant()) | ast.Pass():
                pass
            case _:
                self.other(node)
        return not isinstance(node, (ast.Return, ast.Raise, ast.Break, ast.Continue))

    def _branch(self, test: Any, body: Any, orelse: Any, then: list[ast.stmt]) -> bool:
        """Follows both ways of an `if`, and goes on from the one with more steps queued.

        A site that starts on the other way may end soon after the `if`. So that way is given the
        next few statements, `then`, before its steps are flushed.
        """
        if lookup.is_constant(test):
            return self._block(body if test else orelse)
        before, state, ends = self.variables, self.findings.state(), []
        for block in (orelse, body):
            self.variables = dict(before)
            self.findings.restore(state)
            if self._block(block):
                ends.append((self.variables, self.findings.state()))
        if not ends:
            return False
        (other, other_state), (chosen, state) = sorted([ends[0], ends[-1]], key=queue_length)
        if other_state.queued != state.queued:
            self.variables = dict(other)
            self.findings.restore(other_state)
            self._block(then if other_state.queued else [])
            self.findings.flush()
        self.findings.restore(state)
        self.variables = {name: lookup.either(x, [other.get(name)]) for name, x in chosen.items()}
        return True

    def _loop(self, target: ast.AST, iterable: ast.AST, body: Callable[[], object]) -> None:
        items = lookup.items(container := self.real(iterable))
        for item in [lookup.item(container, ...)] if items is None else items:
            self._bind(target, item)
            if not body() or items is None:
                self.findings.flush()

    def _bind(self, target: Any, value: Any) -> None:
        if isinstance(target, ast.Name):
            self.variables[target.id] = value
        for i, part in enumerate(getattr(target, "elts", ())):
            self._bind(part, lookup.item(self.findings.real(value), i))

    def _local_function(self, node: ast.FunctionDef) -> Any:
        function = self.draft.function
        for code in nested_codes(function.__code__):
            if (code.co_name, code.co_firstlineno) == (node.name, node.lineno):
                cells = [CellType(self.variable(name)) for name in code.co_freevars]
                return FunctionType(code, function.__globals__, closure=(*cells,))
        return Unknown()

    def other(self, node: ast.AST) -> Any:
        self.findings.flush()
        match node:
            case ast.ListComp(part, [loop]) | ast.GeneratorExp(part, [loop]):
                outer = dict(self.variables)
                self._loop(loop.target, loop.iter, lambda: [self.real(part)])
                self.variables = outer
            case _ if not isinstance(node, (*SCOPES, ast.pattern)):
                for _, field in ast.iter_fields(node):
                    parts = field if isinstance(field, list) else [field]
                    self._block([part for part in parts if isinstance(part, ast.stmt)])
                    self.findings.flush()
                    for part in parts:
                        if isinstance(part, ast.AST) and not isinstance(part, ast.stmt):
                            (self.real if isinstance(part, ast.expr) else self.other)(part)
        return Unknown()

    def follow(self, node: ast.Call, callee: Any, values: list[Any], call: Any) -> Any:
        function, args, kwargs = call
        findings, path = self.findings, self.here(node, callee)
        module = path[-1].module
        if values and is_unshared(values[0]):
            self._offer_to_product(values[0], callee, path)
        elif (
            len(values) == 1 and type(values[0]) is Unknown and module and is_product(module, False)
        ):
            findings.meet_product(path, values[0])
        if (
            findings.starts_with_norm()
            and not any(map(is_pending, values))
            and layers.is_shortcut(callee, set())
        ):
            self.draft.step(node).roles.add("shortcut")
            findings.passed.append(path)
            return Unknown()
        if type(callee) is Unknown and self.path and ast.Starred in map(type, node.args):
            self.draft.relays.append(node)  # as a dispatcher's wrapper passes its arguments on
        if callee is checkpoint and values and not isinstance(values[0], nn.Module):
            function, args, _ = resolve(values[0], values[1:], {})
        # A call that is given no tensor has no site, and may well switch a mode.
        parts = (part for x in values for part in (x if type(x) is tuple else [x]))
        computes = any(map(may_be_tensor, parts)) and not isinstance(callee, type)
        # An activation of one tensor may wait for the other branch of its gate.
        tensors = {id(x) for step in findings.queued for x in step.args if type(x) is Unknown}
        may_wait = computes and len(tensors) == 1 and not any(map(is_pending, values))
        self.draft.quiet[node] = False
        if computes and len(path) <= _DEEPEST and _is_worth_following(function, module, may_wait):
            if decorated(function) or callee is checkpoint:
                return self._follow_apart(function, args, path)
            if definition := _source_of(function, findings):
                return self._follow_within(function, definition, args, kwargs, path)
        if may_wait:
            self.draft.holds.add(node)
            findings.passed.append(self.path)
            return lookup.result_of(module)
        findings.flush()
        if len(values) == 1 and products.is_stock_linear(module):
            return findings.meet_linear(path)
        return lookup.result_of(module)

    def _offer_to_product(self, x: Any, callee: Any, path: Path) -> None:
        if is_product(callee, with_adapters=True):
            inner = callee.modules() if isinstance(callee, nn.Module) else ()
            drops = any(isinstance(m, nn.Dropout) and m.p for m in inner)
            self.findings.flush(x, path, report.DROPOUT if drops else "")
        elif self.findings.starts_with_norm() and layers.as_convolution(callee):
            # Only a group or an instance norm widens its result, or gives it another layout.
            if self.findings.queued[0].op.name != "batch_norm":
                self.draft.step(path[-1].node).roles.add("convolution")
                self.findings.passed.append(path)
        elif isinstance(callee, nn.Linear):
            self.findings.flush(x, path, report.NO_PRODUCT)
        elif only_multiplies(callee):
            self.findings.flush(x, path)

    def _follow_apart(self, function: FunctionType, args: Any, path: Path) -> Unknown:
        """For a function that other code calls, a decorator's or `checkpoint`."""
        self.findings.flush()
        twin = twin_of(function, [*map(self.findings.real, args)], self.findings)
        if twin.has_sites:
            self.draft.step(path[-1].node).twins[id(twin.code)] = twin
            mark(path)
        return Unknown()

    def _follow_within(
        self, function: Any, source: Definition, args: Any, kwargs: Any, path: Path
    ) -> Any:
        """For a function that shares this one's queue."""
        findings, (_, node, module) = self.findings, path[-1]
        live, signature = liveness_of(source.tree), source.tree.args
        # A deferred value may go only to a variable that no other code reads.
        is_forward = module is not None and args[0] is module
        is_inlined = live.private.issuperset(live.parameters[is_forward:])
        is_inlined &= not (signature.vararg or signature.kwarg)
        draft = Draft(function, source, is_inlined, is_forward)
        draft = self.draft.callees.setdefault((node, id(function.__code__)), draft)
        if not is_inlined:
            findings.flush()
        owner, first = findings.owner, findings.queued[:1]
        findings.owner = id(module) if module is not None and is_inlined else owner
        result = Survey(findings, draft, path).result(args, kwargs)
        findings.owner = owner
        if first and findings.queued[:1] == first:
            findings.passed.append(path)
        return result


def _is_worth_following(function: Any, module: nn.Module | None, may_wait: bool) -> bool:
    """A child with children has a survey of its own, and a layer is better waited for."""
    if module is None or type(function) is not FunctionType:
        return type(function) is FunctionType
    if children_of(module) or decorated(function) or isinstance(module, _OPAQUE):
        return False
    is_layer = isinstance(module, _POOLS) or (isinstance(module, nn.Dropout) and module.p)
    is_layer = is_layer or any(True for _ in module.parameters())
    return not (may_wait and is_layer)
