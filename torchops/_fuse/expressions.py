"""The half of a survey that follows expressions. survey.py has the statements."""

import abc
import ast
import inspect
import math
from typing import Any

import torch
from torch import Tensor, nn

from torchops._fuse import lookup, report
from torchops._fuse.deferred import is_pending
from torchops._fuse.drafts import Call, Draft, Path
from torchops._fuse.findings import Findings, State, queue_length
from torchops._fuse.liveness import liveness_of
from torchops._fuse.lookup import DTYPE, LOUD, Unknown, is_constant, may_be_tensor
from torchops._fuse.ops import (
    CASTS,
    CONVOLUTIONS,
    FUNCTIONS,
    HALF,
    METHODS,
    NORMS,
    OPERATORS,
    SPLITS,
    Op,
)
from torchops._fuse.sites.convolution import has_bias_pass
from torchops._fuse.twins import resolve

# Methods of a tensor, and built-ins, that have no effect.
_VIEWS = {"view", "view_as", "reshape", "unsqueeze", "expand", "expand_as", "permute", "transpose"}
_VIEWS |= {"t", "squeeze", "flatten", "contiguous"}
_LOOKS = {"size", "dim", "numel"}
_BUILTINS = {*map(id, (len, isinstance, int, float, range))}


class Expressions(abc.ABC):
    """Those of one call of one function. `path` is the calls that led to it."""

    def __init__(self, findings: Findings, draft: Draft, path: Path) -> None:
        self.findings, self.draft, self.path = findings, draft, path
        self.live = liveness_of(draft.definition.tree)
        self.variables: dict[str, Any] = {name: Unknown() for name in self.live.names}

    @abc.abstractmethod
    def other(self, node: ast.AST) -> Any:
        """Follows something that may have any effect, for the sites within it."""

    @abc.abstractmethod
    def follow(self, node: ast.Call, callee: Any, values: list[Any], call: Any) -> Any:
        """Follows a call that is no step. `call` is what `resolve` makes of it."""

    def merge(self, ends: list[tuple[Any, State]]) -> Any:
        """Goes on from the way with most steps queued, and returns what comes with it."""
        *others, (chosen, state) = sorted(ends, key=queue_length)
        for other in (other for _, other in others if other.queued != state.queued):
            self.findings.restore(other)
            self.findings.flush()
        self.findings.restore(state)
        return lookup.either(chosen, (value for value, _ in others))

    def variable(self, name: str) -> Any:
        known = self.variables
        return known[name] if name in known else lookup.variable(self.draft.function, name)

    def here(self, node: ast.AST, callee: Any = None) -> Path:
        return *self.path, Call(self.draft, node, callee if isinstance(callee, nn.Module) else None)

    def set_quiet(self, node: ast.AST, is_quiet: bool) -> None:
        self.draft.quiet[node] = is_quiet and self.draft.quiet.get(node, True)
        if not is_quiet:
            self.findings.flush()

    def real(self, node: Any) -> Any:
        x = self.variable(node.id) if isinstance(node, ast.Name) else self.operand(node)
        return self.findings.real(x)

    def assigned(self, node: Any, is_unpacked: bool = False) -> Any:
        """The value for a variable. An alias gets a real one."""
        return self.real(node) if isinstance(node, ast.Name) else self.operand(node, is_unpacked)

    def operand(self, node: Any, is_unpacked: bool = False) -> Any:
        """The value of an expression, which may be deferred."""
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                x = self.variable(name)
                return x if self.live.is_last.get(node) else self.findings.share(x)
            case ast.Attribute(owner, name):
                found = lookup.attribute(owner := self.real(owner), name)
                self._ask(owner, name == "__class__")
                self.set_quiet(node, found is not LOUD)
                return Unknown() if found is LOUD else found
            case ast.BinOp(a, op, b) | ast.Compare(a, [op], [b]):
                return self._operator(node, op, a, b)
            case ast.UnaryOp(op, a):
                return self._operator(node, op, a)
            case ast.BoolOp(op, parts):
                values, decides = [*map(self.real, parts)], isinstance(op, ast.Or)
                deciding = (x for x in values if is_constant(x) and bool(x) == decides)
                return next(deciding, values[-1] if is_constant((*values,)) else Unknown())
            case ast.IfExp(test, body, orelse):
                if is_constant(test := self.real(test)):
                    return self.operand(body if test else orelse)
                state, ends = self.findings.state(), []
                for part in (orelse, body):
                    self.findings.restore(state)
                    ends.append((self.operand(part), self.findings.state()))
                return self.merge(ends)
            case ast.Tuple(parts) | ast.List(parts):
                found = (*map(self.assigned if is_unpacked else self.real, parts),)
                return found if found and ast.Starred not in map(type, parts) else Unknown()
            case ast.Slice():
                return slice(None)
            case ast.Subscript(whole, index):
                whole, index = self.real(whole), self.real(index)
                if type(whole) is Unknown and _is_slice(node):
                    return self._half(node, OPERATORS[ast.Subscript], whole)
                return lookup.item(whole, index)
            case ast.Call():
                return self._call(node, is_unpacked)
        return self.other(node)

    def _ask(self, x: Any, for_class: bool) -> None:
        if for_class and x is not self._self:
            self.findings.asked.add(id(x))

    @property
    def _self(self) -> Any:
        return self.variables.get(next(iter(self.live.parameters), ""))

    def _operator(self, node: ast.AST, op: ast.AST, *parts: ast.AST) -> Any:
        values = [*map(self.operand if type(op) in OPERATORS else self.real, parts)]
        if type(op) in OPERATORS and any(map(may_be_tensor, values)):
            return self.apply(node, OPERATORS[type(op)], values)
        return lookup.compute(op, *values)

    def _half(self, node: ast.AST, op: Op | None, whole: Any) -> Any:
        self.draft.step(node, op)
        count = sum(x.op is HALF and x.args[1] is whole for x in self.findings.queued)
        place = (-1, count % 2, False)
        return self.findings.meet(self.here(node), HALF, [Unknown(), whole, place], ())

    def apply(self, node: Any, op: Op, args: list[Any], names: Any = (), callee: Any = None) -> Any:
        """`callee` is given for a step that will look at its own."""
        given, tensors = op.named(args, names), [*filter(may_be_tensor, args)]
        if op.name == "dropout" and is_pending(args[0]):
            if is_constant(rate := given.get("p", 0.5)) and not rate:
                self.findings.passed.append(self.here(node))
                return args[0]
            self.findings.flush(args[0], self.here(node), report.DROPOUT)
        fits = all(is_constant(x) or may_be_tensor(x) or not lookup.is_known(x) for x in args)
        if op.name in CASTS:
            fits = op.name == "type_as" or all(
                x is DTYPE or type(x) is torch.dtype for x in args[1:]
            )
        elif op.name == "where":  # which with one argument gives indices
            fits = fits and len(args) == 3
        elif op.name in CONVOLUTIONS:
            fits = fits and has_bias_pass(given)
        elif op.name in NORMS:
            fits = fits and not isinstance(args[0], Tensor)  # as in a standardised weight
        if not (fits and tensors and op.takes(names)) or op.name in ("dropout", *SPLITS):
            self.set_quiet(node, False)
            return Unknown()
        if all(isinstance(x, Tensor) for x in tensors) and not op.is_in_place(args, names):
            self.set_quiet(node, not isinstance(callee, nn.Module))
            return tensors[0]  # arithmetic on parameters alone is no pass over an activation
        self.draft.step(node, None if callee is not None else op)
        return self.findings.meet(self.here(node, callee), op, args, names)

    def _call(self, node: ast.Call, is_unpacked: bool) -> Any:
        callee, receiver, name = None, None, getattr(node.func, "attr", "")
        if isinstance(node.func, ast.Attribute):
            receiver = (self.operand if name in METHODS else self.real)(node.func.value)
            if may_be_tensor(receiver):
                self.set_quiet(node.func, name in {*METHODS, *_VIEWS, *_LOOKS})
            else:
                callee, receiver, name = lookup.attribute(receiver, name), None, ""
                self.set_quiet(node.func, callee is not LOUD)
        else:
            callee = self.real(node.func)
        args = [*map(self.operand, node.args)]
        kwargs = {str(keyword.arg): self.operand(keyword.value) for keyword in node.keywords}
        values, starts = [*args, *kwargs.values()], [*map(type, node.args), ast.Starred]
        call = function, given, keywords = resolve(
            callee, args[: starts.index(ast.Starred)], kwargs
        )
        op = METHODS.get(name) or FUNCTIONS.get(id(function))
        if op and ast.Starred not in starts[:-1] and all(keyword.arg for keyword in node.keywords):
            values = [receiver, *values] if name else [*given, *keywords.values()]
            if not (op.name in SPLITS and is_unpacked and values and may_be_tensor(values[0])):
                return self.apply(node, op, values, (*keywords,), callee)
            whole = self.findings.real(values[0])
            self.draft.step(node, op if name else None).is_unpacked = True
            return self._half(node, None, whole), self._half(node, None, whole)
        is_math = inspect.isbuiltin(callee) and callee.__self__ is math
        if name in _VIEWS | _LOOKS or id(callee) in _BUILTINS or is_math:
            self.set_quiet(node, True)
            result = lookup.compute(callee, *map(self.findings.real, values))
            return lookup.item(self.findings.real(receiver), ...) if name in _VIEWS else result
        if callee is getattr and len(args) > 1 and type(args[1]) is str:
            self.set_quiet(node, (found := lookup.attribute(*args[:2])) is not LOUD)
            return Unknown() if found is LOUD else found
        if callee is zip or callee is enumerate:
            self.set_quiet(node, False)
            return lookup.paired(callee, args)
        kind = self.variable("__class__") if callee is super and not args else None
        if isinstance(kind, type) and isinstance(self._self, kind):
            self.set_quiet(node, True)
            return super(kind, self._self)
        self._ask(args and args[0], callee is type)
        return self.follow(node, callee, values, call)


def _is_slice(node: ast.AST) -> bool:
    """Whether it is a subscript that cuts one axis and no more, as x[..., :n] does."""
    index = getattr(node, "slice", None)
    parts = [p for p in getattr(index, "elts", [index]) if getattr(p, "value", None) is not ...]
    slices = [p for p in parts if isinstance(p, ast.Slice)]
    return slices == parts and sum(bool(p.lower or p.upper or p.step) for p in slices) == 1
