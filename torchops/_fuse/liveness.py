"""Which reads of a function's variables are the last, and which variables other code can see."""

import ast
import functools
from typing import Any

from torchops._fuse.source import Function

COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
# Expressions whose parts are evaluated in the order of their fields.
_IN_ORDER: tuple[type, ...] = (
    ast.BinOp,
    ast.UnaryOp,
    ast.Compare,
    ast.Call,
    ast.keyword,
    ast.Attribute,
)
_IN_ORDER += (ast.Tuple, ast.List)
Names = frozenset[str]


def names_in(*nodes: ast.AST, stored: bool | None = None) -> Names:
    found = (n for node in nodes for n in ast.walk(node) if isinstance(n, ast.Name))
    return frozenset(n.id for n in found if stored in (None, isinstance(n.ctx, ast.Store)))


def are_names(target: ast.AST) -> bool:
    return all(isinstance(each, ast.Name) for each in getattr(target, "elts", [target]))


class Liveness:
    """It errs towards "read again". A variable is live if its value may be read later."""

    def __init__(self, tree: Function) -> None:
        body: list[Any] = tree.body if isinstance(tree.body, list) else [ast.Return(tree.body)]
        nodes = [node for statement in body for node in ast.walk(statement)]
        given = [a.arg for a in (*tree.args.posonlyargs, *tree.args.args, *tree.args.kwonlyargs)]
        shared = names_in(
            *(n for n in nodes if isinstance(n, (*SCOPES, *COMPREHENSIONS, ast.pattern)))
        ).union(
            *(n.names for n in nodes if isinstance(n, (ast.Global, ast.Nonlocal))),
            given[: "super" in names_in(*body)],  # super() reads the first argument
        )
        self.body, self.parameters = body, given
        self.names = names_in(*body, stored=True).union(given)
        self.private = self.names - shared  # those that only its own statements read
        self.is_last: dict[ast.AST, bool] = {}
        # Whether a target may take a deferred value: no handler of an exception could then read it.
        self.may_defer: dict[ast.AST, bool] = {}
        self._after_error = self._after_jump = Names()
        self._block(body, Names())

    def _block(self, statements: list[ast.stmt], live: Names) -> Names:
        """What is live before the statements, given what is live after them."""
        for statement in reversed(statements):
            live = self._statement(statement, live) | self._after_error
        return live

    def _statement(self, node: ast.stmt, live: Names) -> Names:
        match node:
            case (
                ast.Assign([target], value)
                | ast.AugAssign(target, _, value)
                | ast.AnnAssign(target, _, value)
            ) if value and are_names(target):
                self.may_defer[target] = names_in(target) <= self.private - self._after_error
                live = self._expression(value, live - names_in(target))
                return self._expression(target, live) if isinstance(node, ast.AugAssign) else live
            case ast.Assign(targets, value):
                return self._expression(value, live | names_in(*targets))
            case ast.Return(value) | ast.Expr(value) if value:
                return self._expression(value, live if isinstance(node, ast.Expr) else Names())
            case ast.If(test, body, orelse):
                return self._block(body, live) | self._block(orelse, live) | names_in(test)
            case ast.For(head, _, body, orelse) | ast.While(head, body, orelse):
                live |= self._block(orelse, live) | names_in(head, stored=False)
                outer = self._after_jump
                for _ in range(2):  # the second pass knows what the next turn reads
                    self._after_jump = live
                    live |= self._block(body, live)
                self._after_jump = outer
                return live | names_in(getattr(node, "iter", head))
            case ast.With(others, body) | ast.Try(body, others):
                rest = [*others, *getattr(node, "orelse", ()), *getattr(node, "finalbody", ())]
                live, outer = live | names_in(*rest), self._after_error
                if not all(map(_lets_errors_through, rest)):
                    self._after_error = outer | live | self._after_jump
                live |= self._block(body, live)
                self._after_error = outer
                return live
        return live | self._after_jump | names_in(node)

    def _expression(self, node: ast.AST, live: Names) -> Names:
        if isinstance(node, ast.Name):
            self.is_last[node] = node.id in self.private - live - self._after_error
        elif isinstance(node, ast.IfExp):
            live = self._expression(node.body, live) | self._expression(node.orelse, live)
        elif isinstance(node, (*_IN_ORDER, ast.Subscript)):
            for child in reversed(list(ast.iter_child_nodes(node))):
                live = self._expression(child, live)
            return live
        return live | names_in(node)


def _lets_errors_through(node: ast.AST) -> bool:
    """Whether it is the head of a `with` block such as torch.no_grad() or autocast."""
    text = ast.unparse(node).partition("(")[0] if isinstance(node, ast.withitem) else ""
    return text.startswith("torch.") or text.endswith(("autocast", "no_grad"))


liveness_of = functools.lru_cache(4096)(Liveness)
