"""A twin in the making, and the paths of calls that lead a survey to a step."""

import ast
import functools
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn

from torchops._fuse import sizes
from torchops._fuse.ops import Op
from torchops._fuse.rewrite import Marks, rewritten
from torchops._fuse.source import Definition, literals_in
from torchops._fuse.twins import Step, Twin


@dataclass(eq=False)
class Draft:
    """For one place where a function is called. The fields that `Marks` has mean the same here."""

    function: FunctionType
    definition: Definition
    is_inlined: bool
    is_forward: bool  # whether it is a module's method, and not a helper
    steps: dict[ast.AST, Step] = field(default_factory=dict)
    marked: dict[ast.AST, Step] = field(default_factory=dict)
    quiet: dict[ast.AST, bool] = field(default_factory=dict)
    holds: set[ast.AST] = field(default_factory=set)
    callees: dict[tuple[ast.AST, int], "Draft"] = field(default_factory=dict)  # by id of code
    # Its calls of Linears on real tensors, each with its path and its tensor.
    products: dict[Any, tuple["Path", object]] = field(default_factory=dict)
    relays: list[ast.AST] = field(default_factory=list)  # calls that may come back to this function

    def step(self, node: ast.AST, op: Op | None = None) -> Step:
        if node not in self.steps:
            self.steps[node] = Step(op, literals_in(self.function.__code__))
        return self.steps[node]

    def _has_only_steps(self) -> bool:
        is_quiet = all(quiet or node in self.marked for node, quiet in self.quiet.items())
        if not all(step.is_elementwise for step in self.marked.values()):
            return False
        return is_quiet and all(callee._has_only_steps() for callee in self.callees.values())

    def twin(self, any_size: bool = False) -> Twin:
        code, marked = self.function.__code__, self.marked
        marked.update((node, self.step(node)) for node in self.relays)
        if self.is_forward:  # One that is elementwise from end to end gains at any size.
            any_size = len(marked) > 1 and self._has_only_steps()
        for step in marked.values() if any_size else ():
            step.any_size = True
            step.allow(sizes.BUILT_IN if len(marked) < sizes.LONG else sizes.ANY_SIZE)
        for (node, key), callee in self.callees.items():
            if node in marked:
                marked[node].twins[key] = callee.twin(any_size)
        calls = frozenset(node for node, step in marked.items() if step.op is None)
        quiet = frozenset(node for node, is_quiet in self.quiet.items() if is_quiet)
        joins = frozenset(node for node, step in marked.items() if step.is_join)
        holds = frozenset(self.holds)
        marks = Marks((*marked,), calls, joins, quiet, holds, self.is_inlined, self.is_forward)
        new = functools.partial(rewritten, code, code.co_filename, self.definition, marks)
        new(True)  # If it cannot be compiled, that shows now, and not in a call.
        twin = Twin(self.function, code, new, (*marked.values(),), self.is_inlined, self.is_forward)
        for node in self.relays:
            marked[node].twins[id(code)] = twin
        return twin


class Call(NamedTuple):
    draft: Draft
    node: Any
    module: nn.Module | None = None  # that it calls


Path = tuple[Call, ...]  # from the forward down to a step


def mark(path: Path) -> None:
    for draft, node, _ in path:
        draft.marked[node] = draft.step(node)


def common(paths: list[Path]) -> Path:
    """The last path, down to the innermost function that all of them are in."""
    last = paths[-1]
    for depth, call in enumerate(last[:-1]):
        if any(len(path) == depth + 1 or path[depth] != call for path in paths):
            return last[: depth + 1]
    return last
