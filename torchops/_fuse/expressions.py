"""The half of a survey that follows expressions. survey.py has the statements."""

import abc
import ast
import inspect
import math
from typing import Any

import torch
from torch import Tensor, nn

from torchops._fuse import lookup, loss_adapter, products, report
from torchops._fuse.deferred import is_pending, is_unshared
from torchops._fuse.drafts import Call, Draft, Path
from torchops._fuse.findings import Findings, State, queue_length
from torchops._fuse.liveness import liveness_of
from torchops._fuse.lookup import DTYPE, LOUD, Unknown, is_constant, may_be_tensor
from torchops._fuse.ops import (
    BIAS,
    CASTS,
    CONVOLUTIONS,
    FLAT_PAIRS,
    FUNCTIONS,
    HALF,
    JOINS,
    LOSS,
    METHODS,
    NORMS,
    OPERATORS,
    PAIRS,
    POOLS,
    REDUCTIONS,
    RESHAPES,
    ROW_NORMS,
    SPLITS,
    UNBIND,
    Op,
)
from torchops._fuse.sites import loss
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

    def operand(self, node: Any, is_unpacked: bool = False) -> Any:
        """The value of an expression, which may be deferred."""
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                x = self.variable(name)
                return x if self.live.is_last.get(node) else self.findings.share(x)
            case ast.Attribute(ast.Name(name), "dtype") if _is_sum(self.variable(name)):
                self.set_quiet(node, True)
                return DTYPE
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
                found = (*map(self.operand if is_unpacked else self.real, parts),)
                return found if found and ast.Starred not in map(type, parts) else Unknown()
            case ast.Slice(lower, upper, step):
                for bound in filter(None, (lower, upper, step)):
                    self.real(bound)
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
        values: list[Any] = []
        for part in parts:
            # In `x + f(norm(x))`, the sum x stays pending only if this operator is a step.
            if values and _is_sum(values[0]) and isinstance(part, ast.Call):
                self.draft.step(node, OPERATORS[type(op)])
                self.findings.passed.append(self.here(node))
            values.append((self.operand if type(op) in OPERATORS else self.real)(part))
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
            fits = fits and given.get("bias") is not None
        elif op.name in NORMS:
            fits = fits and not isinstance(args[0], Tensor)  # as in a standardised weight
        elif op.name in (*ROW_NORMS, *POOLS, LOSS):
            fits = may_be_tensor(args[0]) and not isinstance(args[0], Tensor)
        elif op.name in REDUCTIONS:  # which must be of one axis of an activation, and keep that
            dim = given.get("dim")
            is_one = (
                dim is lookup.NUMBER or type(dim) is int or (type(dim) is tuple and len(dim) == 1)
            )
            fits = is_one and given.get("keepdim") is True
        fits = fits and op.keywords.issuperset(names)
        if not (fits and tensors) or op.name in ("dropout", *SPLITS):
            self.set_quiet(node, False)
            return Unknown()
        if all(isinstance(x, Tensor) for x in tensors) and not op.is_in_place(args, names):
            self.set_quiet(node, not isinstance(callee, nn.Module))
            return tensors[0]  # arithmetic on parameters alone is no pass over an activation
        self.draft.step(node, None if callee is not None else op)
        if op.name in POOLS:
            return self.findings.meet_pool(self.here(node, callee), op)
        if op.name in CONVOLUTIONS:  # which runs at once, and leaves its bias
            self.findings.flush()
            op, args, names = BIAS, [Unknown(), lookup.row()], ()
        return self.findings.meet(self.here(node, callee), op, args, names)

    def _call(self, node: ast.Call, is_unpacked: bool) -> Any:
        callee, receiver, name = None, None, getattr(node.func, "attr", "")
        is_loss = False
        if isinstance(node.func, ast.Attribute):
            receiver = (self.operand if name in METHODS else self.real)(node.func.value)
            if name in RESHAPES and not _may_reshape(receiver, node):
                receiver = self.findings.real(receiver)
            if may_be_tensor(receiver):
                self.set_quiet(node.func, name in {*METHODS, *_VIEWS, *_LOOKS})
            else:
                is_loss = loss_adapter.is_registry(receiver, name)
                callee, receiver, name = lookup.attribute(receiver, name), None, ""
                self.set_quiet(node.func, callee is not LOUD)
        else:
            callee = self.real(node.func)
        if id(callee) in JOINS and _has_pair(node):
            return self._join(node, JOINS[id(callee)])
        if name in RESHAPES and may_be_tensor(receiver):
            return self._reshape(node, receiver)
        args = [*map(self.operand, node.args)]
        kwargs = {str(keyword.arg): self.operand(keyword.value) for keyword in node.keywords}
        values, starts = [*args, *kwargs.values()], [*map(type, node.args), ast.Starred]
        call = function, given, keywords = resolve(
            callee, args[: starts.index(ast.Starred)], kwargs
        )
        op = METHODS.get(name) or FUNCTIONS.get(id(function))
        is_plain = ast.Starred not in starts[:-1] and all(keyword.arg for keyword in node.keywords)
        if op and is_plain:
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
            return lookup.view(self.findings.real(receiver), name) if name in _VIEWS else result
        if name == "unbind" and type(receiver) is Unknown and receiver.is_permuted and is_plain:
            self.set_quiet(node, False)
            self.draft.step(node, UNBIND)
            self.findings.add_lone(self.here(node), products.UNBIND)
            return Unknown()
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
        result = self.follow(node, callee, values, call)
        if is_loss:
            self.draft.step(node).roles.add("loss")
            self.findings.add_lone(self.here(node), loss.PATTERN)
        # Models make their loss where they use it.
        return nn.CrossEntropyLoss() if callee is nn.CrossEntropyLoss else result

    def _join(self, node: Any, op: Op) -> Any:
        pair = [*map(self.operand, node.args[0].elts)]
        for other in (*node.args[1:], *(keyword.value for keyword in node.keywords)):
            self.real(other)
        if not self.findings.is_turn(*pair):
            self.set_quiet(node, False)
            return Unknown()
        self.draft.step(node).is_join = True
        return self.findings.meet(self.here(node), op, pair, ())

    def _reshape(self, node: Any, x: Any) -> Any:
        for size in (*node.args, *(keyword.value for keyword in node.keywords)):
            self.real(size)
        self.set_quiet(node, True)
        if not is_pending(x):
            return lookup.item(self.findings.real(x), ...)
        self.draft.step(node, METHODS[node.func.attr])
        if x.op is PAIRS:
            return self.findings.meet(self.here(node), FLAT_PAIRS, [x], ())
        self.findings.passed.append(self.here(node))
        return x


def _is_sum(x: Any) -> bool:
    return is_pending(x) and x.op.name == "add" and not any(map(is_pending, x.args))


def _has_pair(call: ast.Call) -> bool:
    """Whether its first argument is two values, written out, and it unpacks nothing."""
    first = call.args[0] if call.args else None
    pair = first.elts if isinstance(first, (ast.Tuple, ast.List)) else []
    is_plain = ast.Starred not in map(type, (*pair, *call.args)) and all(
        k.arg for k in call.keywords
    )
    return len(pair) == 2 and is_plain


def _may_reshape(x: Any, call: ast.Call) -> bool:
    """Whether a step may stay pending through this view of it. See `Queue._reshape`."""
    is_plain = not call.keywords and ast.Starred not in map(type, call.args)
    return is_plain and is_unshared(x) and (x.op is PAIRS or x.op.name in CASTS)


def _is_slice(node: ast.AST) -> bool:
    """Whether it is a subscript that cuts one axis and no more, as x[..., :n] does."""
    index = getattr(node, "slice", None)
    parts = [p for p in getattr(index, "elts", [index]) if getattr(p, "value", None) is not ...]
    slices = [p for p in parts if isinstance(p, ast.Slice)]
    return slices == parts and sum(bool(p.lower or p.upper or p.step) for p in slices) == 1
