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

import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from torchops._fuse import lookup, report
from torchops._fuse.decorators import decorated, wrapped
from torchops._fuse.deferred import is_pending, is_unshared
from torchops._fuse.drafts import Draft, mark
from torchops._fuse.expressions import Expressions
from torchops._fuse.findings import Findings, State, queue_length
from torchops._fuse.liveness import SCOPES, liveness_of
from torchops._fuse.lookup import NUMBER, Unknown, may_be_tensor
from torchops._fuse.ops import AUGMENTED
from torchops._fuse.recompute import is_product
from torchops._fuse.source import Definition, definition_of, nested_codes
from torchops._fuse.twins import Twin, resolve
from torchops._torch_private import children_of

_DEEPEST = 6  # calls within calls
_FOREIGN = {"torch", "torchops", *sys.stdlib_module_names}
# The parts of those whose functions lead to steps.
_LAYERS = {f"torch.nn.modules.{name}" for name in ("activation", "container", "conv", "dropout")}
_LAYERS |= {"torch.nn.modules.transformer", "torchops.nn._drop_ins"}
# With these, a function would see its variables as the twin has them.
_INTROSPECTION = {"locals", "vars", "eval", "exec", "currentframe"}


def twin_of(function: FunctionType, args: Any, findings: Findings) -> Twin:
    """For a call that starts with `args`. It takes and returns real values."""
    code, twin, reason = function.__code__, None, ""
    if findings.entered.count(function):  # it calls itself
        return Twin(function, code)
    findings.entered.append(function)
    try:
        if inner := decorated(function):
            twin = wrapped(function, twin_of(inner, args, findings), findings.twins)
        elif _is_worth_reading(function):
            definition, reason = _source_of(function)
            if definition:
                draft = Draft(function, definition, is_inlined=False, is_forward=True)
                Survey(findings, draft, ()).result(args, {})
                findings.flush()
                twin = draft.twin() if draft.marked else None
    except Exception as error:  # A model that works must go on working.
        findings.queued, reason = [], report.FAILED.format(repr(error))
    findings.entered.pop()
    if reason:
        place = code.co_filename, code.co_firstlineno
        findings.sites[code] = report.Site(findings.name, code.co_name, *place, reason)
    return twin or Twin(function, code)


def _source_of(function: FunctionType) -> tuple[Definition | None, str]:
    """Or else why it cannot be used."""
    if not _INTROSPECTION.isdisjoint(function.__code__.co_names):
        return None, report.INTROSPECTS
    definition = definition_of(function)
    return definition, "" if definition else report.NO_SOURCE


def _is_worth_reading(function: Any) -> bool:
    is_lazy = inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function)
    if type(function) is not FunctionType or is_lazy:
        return False
    home = function.__module__ or ""
    is_foreign = home.partition(".")[0] in _FOREIGN
    return not is_foreign or home in _LAYERS or function is nn.Identity.forward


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
            case ast.Assign([target], value):
                if self.live.may_defer.get(target) and not isinstance(value, ast.Name):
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
            case ast.Expr(ast.Constant()) | ast.Pass():
                pass
            case _:
                self.other(node)
        return not isinstance(node, (ast.Return, ast.Raise, ast.Break, ast.Continue))

    def _branch(self, test: Any, body: Any, orelse: Any, then: list[ast.stmt]) -> bool:
        """Only one way is followed to the end. On the other, a site may still end in `then`."""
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

    def enter(self, node: ast.Call, callee: Any, values: list[Any], call: Any) -> Any:
        function, args, kwargs = call
        findings, path = self.findings, self.here(node, callee)
        module = path[-1].module
        first: Any = values[0] if values else Unknown()
        if is_unshared(first) and is_product(callee, with_adapters=True):
            inner = module.modules() if module is not None else ()
            drops = any(isinstance(m, nn.Dropout) and m.p for m in inner)
            findings.flush(first, path, report.DROPOUT * drops)
        tensors = {id(x) for step in findings.queued for x in step.args if type(x) is Unknown}
        is_layer = callee is F.linear or (
            module is not None and any(True for _ in module.parameters())
        )
        if len(tensors) == 1 and is_layer and not any(map(is_pending, values)):
            self.draft.holds.add(node)
            findings.passed.append(self.path)
            return Unknown()
        if type(callee) is Unknown and self.path and ast.Starred in map(type, node.args):
            self.draft.relays.append(node)  # as a dispatcher's wrapper passes its arguments on
        if callee is checkpoint and lookup.is_known(first) and not isinstance(first, nn.Module):
            function, args, _ = resolve(first, values[1:], {})
        # A child with children has a survey of its own.
        is_leaf = module is None or not children_of(module)
        if is_leaf and len(path) <= _DEEPEST and any(map(may_be_tensor, values)):
            if not (decorated(function) or callee is checkpoint):
                if draft := self._draft_for(
                    node, function, module is not None and args[0] is module
                ):
                    return self._follow(draft, path, args, kwargs)
            elif module is None and type(function) is FunctionType:
                findings.flush()
                twin = twin_of(function, [*map(findings.real, args)], findings)
                if twin.has_sites:
                    self.draft.step(node).twins[id(twin.code)] = twin
                    mark(path)
        self.set_quiet(node, False)
        return Unknown()

    def _draft_for(self, node: ast.Call, function: Any, is_forward: bool) -> Draft | None:
        if not (definition := _is_worth_reading(function) and _source_of(function)[0]):
            return None
        live, signature = liveness_of(definition.tree), definition.tree.args
        # A deferred value may go only to a variable that no other code reads.
        is_inlined = live.private.issuperset(live.parameters[is_forward:])
        is_inlined &= not (signature.vararg or signature.kwarg)
        draft = Draft(function, definition, is_inlined, is_forward)
        return self.draft.callees.setdefault((node, id(function.__code__)), draft)

    def _follow(self, draft: Draft, path: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        findings, (_, node, module) = self.findings, path[-1]
        self.draft.quiet[node] = False
        if not draft.is_inlined:
            findings.flush()
        owner, first = findings.owner, findings.queued[:1]
        findings.owner = id(module) if module is not None and draft.is_inlined else owner
        result = Survey(findings, draft, path).result(args, kwargs)
        findings.owner = owner
        if first and findings.queued[:1] == first:
            findings.passed.append(path)
        return result
