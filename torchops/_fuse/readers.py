"""Whether a module does nothing with its input but give it to Linears, as an MLP does.

Under autocast those cast it anyway. So a site before such a module may write 16 bits.
"""

import ast
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from torchops._fuse.liveness import liveness_of
from torchops._fuse.ops import PLAIN_LOOPS, TENSORS
from torchops._fuse.recompute import is_product
from torchops._fuse.source import definition_of
from torchops._fuse.twins import resolve
from torchops._torch_private import children_of, parameters_of, runs_only_forward

# What code may ask of a tensor and learn nothing of its dtype.
_LOOKS = {"shape", "size", "ndim", "dim", "device"}
_PLAIN = TENSORS | {type(None)}
# With these, code could read a variable unseen, or switch autocast off.
_SUSPECT = ("locals", "vars", "eval", "exec", "frame", "autocast")
# The name of a child that is called on the input, and whether it is that one's first child instead.
Reader = tuple[str, bool]
_known: dict[CodeType, tuple[Reader, ...]] = {}


def only_multiplies(module: Any) -> bool:
    if not (isinstance(module, nn.Module) and runs_only_forward(module)):
        return False
    if is_product(module, with_adapters=False):
        # A tensor subclass might not cast its input.
        weights = module.parameters() if children_of(module) else parameters_of(module).values()
        return _PLAIN.issuperset(map(type, weights))
    function, *_ = resolve(module, (), {})
    if function is nn.Sequential.forward:
        return only_multiplies(_first(module))
    if type(function) is not FunctionType:
        return False
    if (readers := _known.get(function.__code__)) is None:
        readers = _known[function.__code__] = _readers_in(function)
    children = children_of(module)
    # A child that is None is not called.
    called = [
        _first(children.get(name)) if is_loop else children.get(name)
        for name, is_loop in readers
        if vars(module).get(name, children.get(name, ...)) is not None
    ]
    return bool(called) and all(map(only_multiplies, called))


def _first(container: Any) -> Any:
    is_plain = getattr(type(container), "__iter__", None) in PLAIN_LOOPS
    return next(iter(container), None) if is_plain else None


def _readers_in(function: FunctionType) -> tuple[Reader, ...]:
    """Empty if the function's second argument has any other use."""
    if any(word in name for name in function.__code__.co_names for word in _SUSPECT):
        return ()
    if not (definition := definition_of(function)):
        return ()
    live = liveness_of(definition.tree)
    if len(live.parameters) < 2 or live.parameters[1] not in live.private:
        return ()
    scan = _Scan(*live.parameters[:2])
    scan.block(live.body)
    return () if scan.escapes else (*scan.readers,)


class _Scan:
    """Looks at each read of the variable `x`, for as long as it may still hold the argument."""

    def __init__(self, owner: str, x: str) -> None:
        self._owner, self._x = owner, x
        self.readers: list[Reader] = []
        self.escapes = False

    def block(self, statements: list[ast.stmt]) -> bool:
        """Whether the variable has another value at its end."""
        return any(map(self._statement, statements))

    def _statement(self, node: ast.stmt) -> bool:
        match node:
            case ast.If(test, body, orelse):
                self._look(test)
                return all([self.block(body), self.block(orelse)])
            case ast.For(
                ast.Name(layer),
                ast.Attribute(ast.Name(self._owner), name),
                [
                    ast.Assign(
                        [ast.Name(self._x)], ast.Call(ast.Name(callee), [ast.Name(self._x)], [])
                    )
                ],
            ) if callee == layer:
                self.readers.append((name, True))
                return True
        self._look(node)
        targets = node.targets if isinstance(node, ast.Assign) else []
        return any(getattr(target, "id", "") == self._x for target in targets)

    def _look(self, node: ast.AST) -> None:
        match node:
            case ast.Call(ast.Attribute(ast.Name(self._owner), name), [ast.Name(self._x)], []):
                self.readers.append((name, False))
            case ast.Attribute(ast.Name(self._x), name) if name in _LOOKS:
                pass
            case ast.Name(self._x, ast.Load()) | ast.AugAssign(ast.Name(self._x)) | ast.With():
                self.escapes = True
            case ast.Name(self._owner, ast.Store()):
                self.escapes = True
            case _:
                for child in ast.iter_child_nodes(node):
                    self._look(child)
