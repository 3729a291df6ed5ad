"""Changes a function's syntax tree so that its marked steps go to a queue.

`h = self.act(g) * self.up(x)` becomes, in effect:

    h = queue.apply(steps[1], [queue.call(steps[0], self.act, g), self.up(queue.hold(x))])

Whatever is marked, two things hold. No other code is given a deferred value. And the queue is
flushed before anything runs that is not known to be quiet, that is, free of side effects. The calls
that see to this are left out where the queue is sure to be idle, or a variable to be real.
"""

import ast
import copy
import functools
import operator
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple

from torchops._fuse.liveness import COMPREHENSIONS, SCOPES, are_names, liveness_of, names_in
from torchops._fuse.source import Definition, compile_like

QUEUE, STEPS = "_torchops_queue", "_torchops_steps"  # the parameters that a function gains


class Marks(NamedTuple):
    steps: tuple[ast.AST, ...]
    calls: frozenset[ast.AST]  # the steps whose callee is looked at when it is reached
    joins: frozenset[ast.AST]  # those of them whose first argument is a pair of operands
    quiet: frozenset[ast.AST]  # the calls and attributes that are quiet
    holds: frozenset[ast.AST]  # the calls that a step may wait for
    is_inlined: bool  # whether it takes and returns deferred values
    is_method: bool  # whether its first argument is a module, which is never deferred


@functools.lru_cache(4096)
def rewritten(
    code: CodeType, file: str, definition: Definition, marks: Marks, starts_idle: bool
) -> CodeType:
    """`file` is the code's, which equality of code leaves out.

    If it `starts_idle`, it may be called only with real arguments, and with nothing queued.
    """
    rewriter, tree = _Rewriter(definition, marks, starts_idle), copy.copy(definition.tree)
    body: Any = rewriter.block(rewriter.live.body)
    tree.body = body[0].value if isinstance(tree, ast.Lambda) else body
    tree.args = args = copy.copy(tree.args)
    args.kwonlyargs = [*args.kwonlyargs, ast.arg(QUEUE), ast.arg(STEPS)]
    args.kw_defaults = [*args.kw_defaults, None, None]
    return compile_like(code, definition._replace(tree=tree))


def _name(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _item(sequence: ast.expr, index: int) -> ast.expr:
    return ast.Subscript(sequence, ast.Constant(index), ast.Load())


def _queue(method: str, *args: Any, keywords: Any = ()) -> ast.expr:
    return ast.Call(ast.Attribute(_name(QUEUE), method, ast.Load()), [*args], [*keywords])


def _changed(node: Any, **fields: Any) -> Any:
    """The tree is shared, so it is copied and never edited."""
    return ast.copy_location(type(node)(**{**dict(ast.iter_fields(node)), **fields}), node)


class _Rewriter:
    """Goes through the statements in order. Two facts hold where it has got to.

    `_is_idle` is true only if the queue is empty, and `_deferred` has each variable that may hold
    a deferred value.
    """

    def __init__(self, definition: Definition, marks: Marks, starts_idle: bool) -> None:
        self.live, self._marks, self._is_idle = liveness_of(definition.tree), marks, starts_idle
        self._steps = {node: _item(_name(STEPS), i) for i, node in enumerate(marks.steps)}
        self._deferred = frozenset(() if starts_idle else self.live.parameters[marks.is_method :])

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        return [ast.copy_location(new, old) for old in statements for new in self._statement(old)]

    def _has_steps(self, *nodes: Any) -> bool:
        return any(x in self._steps for node in nodes if node for x in ast.walk(node))

    def _may_be_deferred(self, node: Any) -> bool:
        if isinstance(node, (ast.IfExp, ast.Tuple)):
            return any(map(self._may_be_deferred, ast.iter_child_nodes(node)))
        return node in self._steps or getattr(node, "id", "") in self._deferred

    def _evaluated(self, rewrite: Callable[[Any], Any], node: Any) -> Any:
        """`rewrite(node)`, for all that a statement evaluates."""
        # A step's operands come before it. Among any other steps, the order is not followed.
        self._is_idle &= not self._has_steps(*ast.iter_child_nodes(node))
        new, marks = rewrite(node), self._marks
        if node in self._steps:
            self._is_idle = False
        elif isinstance(node, ast.Call) and node not in marks.quiet and node not in marks.holds:
            self._is_idle = True
        return new

    def _statement(self, node: Any) -> list[ast.stmt]:
        match node:
            case ast.Assign([target], value) | ast.AnnAssign(target, _, value) if (
                self.live.may_defer.get(target)
            ):
                new = self._evaluated(functools.partial(self._assigned, target), value)
                change = operator.or_ if self._may_be_deferred(value) else operator.sub
                self._deferred = change(self._deferred, names_in(target))
                return [ast.Assign([target], new)]
            case ast.AugAssign(ast.Name(name) as target) if node in self._steps:
                step = self._evaluated(self._step, node)
                if not self.live.may_defer.get(target):
                    return [ast.Assign([target], _queue("value", step))]
                self._deferred |= {name}
                return [ast.Assign([target], step)]
            case ast.AugAssign(ast.Name(name) as target) if name in self._deferred:
                self._is_idle = not self._has_steps(node)
                return [ast.Assign([target], _queue("value", _name(name))), self._parts(node)]
            case ast.Return(value) if value:
                rewrite = self._operand if self._marks.is_inlined else self._real
                return [ast.Return(self._evaluated(rewrite, value))]
            case ast.If():
                return [self._branch(node)]
            case ast.For(target, iterable) if are_names(target):
                self._enter(node)
                return [_changed(self._parts(node), iter=self._each(iterable))]
            case ast.Assert(test, message):
                self._enter(node)
                return [ast.Assert(self._read(test), message and self._read(message, "value"))]
            case ast.Expr(value) if value in self._steps:
                return [ast.Expr(_queue("drop", self._evaluated(self._step, value)))]
            case ast.Expr(ast.Constant()) | ast.Pass() | ast.Global() | ast.Nonlocal():
                return [node]
        flush, self._is_idle = [] if self._is_idle else [ast.Expr(_queue("flush"))], True
        self._enter(node)
        return [*flush, self._parts(node)]

    def _branch(self, node: ast.If) -> ast.If:
        test = self._evaluated(self._read, node.test)
        before = self._is_idle, self._deferred
        body = self.block(node.body)
        is_idle, deferred = self._is_idle, self._deferred
        self._is_idle, self._deferred = before
        orelse = self.block(node.orelse)
        self._is_idle &= is_idle
        self._deferred |= deferred
        return ast.If(test, body, orelse)

    def _enter(self, node: ast.stmt) -> None:
        """Weakens the facts so that they hold all through a statement, in any order."""
        has_steps = self._has_steps(node)
        self._is_idle &= not has_steps
        if has_steps or self._deferred:
            self._deferred |= names_in(*filter(self.live.may_defer.get, ast.walk(node)))

    def _each(self, iterable: ast.expr) -> Any:
        return self._real(iterable) if self._is_idle else _queue("each", self._real(iterable))

    def _parts(self, node: Any) -> Any:
        """The node with real values for its expressions. Each of its blocks ends in a flush."""
        if isinstance(node, SCOPES):
            return node

        def part(value: Any) -> Any:
            if isinstance(value, list) and value and isinstance(value[0], ast.stmt):
                facts, block = (self._is_idle, self._deferred), self.block(value)
                self._is_idle, self._deferred = facts
                if self._is_idle or (isinstance(node, ast.For) and are_names(node.target)):
                    return block
                return [ast.Try(block, [], [], [ast.Expr(_queue("flush"))])]
            if isinstance(value, list):
                return [*map(part, value)]
            if isinstance(value, ast.expr):
                return self._real(value)
            is_leaf = not isinstance(value, ast.AST) or isinstance(value, ast.pattern)
            return value if is_leaf else self._parts(value)

        return _changed(node, **{field: part(value) for field, value in ast.iter_fields(node)})

    def _assigned(self, target: Any, value: Any) -> Any:
        if isinstance(target, ast.Name):
            return self._operand(value)
        if value in self._steps:
            return _queue("unpack", self._step(value))
        if isinstance(value, ast.Tuple) and len(value.elts) == len(target.elts) == 2:
            return _changed(value, elts=[*map(self._assigned, target.elts, value.elts)])
        return self._read(value)

    def _step(self, node: Any) -> ast.expr:
        step = self._steps[node]
        names: Any = ()
        match node:
            case ast.Call(callee, [pair, *rest], keywords) if node in self._marks.joins:
                kind = ast.Constant(isinstance(pair, ast.List))
                args = [self._real(callee), kind, *map(self._operand, pair.elts)]  # type: ignore[attr-defined]
                args += map(self._read, rest)
                call = _queue("join", step, *args, keywords=map(self._read, keywords))
                return ast.copy_location(call, node)
            case ast.Call(callee, args, keywords) if node in self._marks.calls:
                args = [self._real(callee), *map(self._operand, args)]
                keywords = [
                    _changed(k, value=(self._operand if k.arg else self._read)(k.value))
                    for k in keywords
                ]
                return ast.copy_location(_queue("call", step, *args, keywords=keywords), node)
            case ast.Call(ast.Attribute(receiver), args, keywords):
                names = tuple(k.arg for k in keywords)
                values = [*map(self._operand, (receiver, *args, *(k.value for k in keywords)))]
            case ast.Subscript(whole, index):
                index = ast.Subscript(_name(QUEUE), self._real(index), ast.Load())
                values = [self._operand(whole), index]
            case _:
                parts = (x for x in ast.iter_child_nodes(node) if isinstance(x, ast.expr))
                values = [*map(self._operand, parts)]
        given = [
            _name(QUEUE),
            step,
            ast.List(values, ast.Load()),
            *map(ast.Constant, (names, None)),
        ]
        call = ast.Call(ast.Attribute(step, "apply", ast.Load()), given, [])
        return ast.copy_location(call, node)

    def _operand(self, node: Any) -> Any:
        """An expression whose value may be deferred."""
        if node in self._steps:
            return self._step(node)
        match node:
            case ast.IfExp(test, body, orelse):
                return ast.IfExp(self._read(test), self._operand(body), self._operand(orelse))
            case ast.Name(name) if self.live.is_last.get(node):
                # The variable lets go of its tensor, which may then prove to be the queue's alone.
                clear = ast.NamedExpr(ast.Name(name, ast.Store()), ast.Constant(None))
                return _item(ast.Tuple([_name(name), clear], ast.Load()), 0)
            case ast.Name(name):
                return _queue("share", _name(name)) if name in self._deferred else _name(name)
        return self._real(node)

    def _read(self, node: Any, method: str = "read") -> Any:
        """A real value that an operator or a test is about to look at."""
        if isinstance(node, (ast.Starred, ast.keyword)):
            return _changed(node, value=self._read(node.value, method))
        if self._is_idle and node not in self._steps:
            return self._real(node)
        if isinstance(node, (ast.Slice, ast.Tuple)) and method == "read":
            return self._real(node)
        is_constant = isinstance(node, ast.Constant) and method == "read"
        return node if is_constant else _queue(method, self._real(node))

    def _real(self, node: Any) -> Any:
        """An expression whose value is never deferred."""
        if node in self._steps:
            return _queue("real", self._step(node))
        if not isinstance(getattr(node, "ctx", ast.Load()), ast.Load):
            return self._parts(node)
        is_quiet = node in self._marks.quiet
        match node:
            case ast.Name(name):
                return _queue("real", node) if name in self._deferred else node
            case ast.Attribute(ast.Name(name) as owner, "dtype") if (
                is_quiet and name in self._deferred
            ):
                return _queue("dtype_of", owner)
            case ast.Attribute(owner):
                owner = self._real(owner) if is_quiet else self._read(owner, "value")
                return _changed(node, value=owner)
            case ast.Call(callee, args, keywords):
                barrier = "read" if is_quiet else "hold" if node in self._marks.holds else "value"
                parts = [self._read(x, barrier) for x in (*args, *keywords)]
                if is_quiet and isinstance(callee, ast.Attribute):  # a method reads its tensor too
                    callee = _changed(callee, value=self._read(callee.value))
                else:
                    callee = self._real(callee) if parts else self._read(callee, barrier)
                return _changed(
                    node, func=callee, args=parts[: len(args)], keywords=parts[len(args) :]
                )
            case ast.Compare(_, [ast.Is() | ast.IsNot()]) | ast.Slice() | ast.Tuple() | ast.List():
                return self._parts(node)
            case (
                ast.Starred()
                | ast.UnaryOp()
                | ast.BinOp()
                | ast.BoolOp()
                | ast.Compare()
                | ast.IfExp()
                | ast.Subscript()
            ):
                fields = {f: v for f, v in ast.iter_fields(node) if f not in ("op", "ops", "ctx")}
                each = {
                    f: [*map(self._read, v)] if isinstance(v, list) else self._read(v)
                    for f, v in fields.items()
                }
                return _changed(node, **each)
        new = self._parts(node)
        if isinstance(node, ast.GeneratorExp) and self._has_steps(node):
            new.elt = _queue("value", new.elt)  # Other code runs between its items.
        is_fragment = not isinstance(node, (*COMPREHENSIONS, ast.Dict, ast.Set))
        return new if is_fragment or self._is_idle else ast.BoolOp(ast.Or(), [_queue("flush"), new])
