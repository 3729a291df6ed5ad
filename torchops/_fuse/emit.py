"""Makes one Python function of a plan, since loops over it would slow a host-bound model.

The source has no text of the user's: each target, key and constant is a name in its globals.
"""

from collections.abc import Callable, Iterator
from typing import Any, cast

from torch import Tensor, nn

from torchops._fuse import reads
from torchops._fuse.program import Ref, Step, branch, call, finish

STALE = object()
# Of the module, and the call's args and kwargs. It gives STALE, having done nothing, if the plan
# does not hold for them, and NotImplemented if the plan is to run the stock forward.
Program = Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], Any]
TENSORS = (Tensor, nn.Parameter)


def emit(
    inputs: list[Ref], keywords: tuple[str, ...], log: list[reads.Read], steps: list[Step]
) -> Program:
    """The last of `inputs` are passed by `keywords`."""
    source = _Source()
    lines = [
        f"def fused_forward({source.text(reads.SELF)}, args, kwargs):",
        *source.arguments(inputs, keywords),
        *source.guards(log),
        *source.steps(steps),
        " return NotImplemented",
    ]
    exec(compile("\n".join(lines), "<torchops.fuse>", "exec"), source.names)
    return cast(Program, source.names["fused_forward"])


class _Source:
    def __init__(self) -> None:
        self.names: dict[str, Any] = {**reads.NAMES, "STALE": STALE, "TENSORS": TENSORS}

    def name(self, constant: object) -> str:
        name = f"c{len(self.names)}"
        self.names[name] = constant
        return name

    def text(self, value: Any) -> str:
        kind = type(value)
        if kind is Ref:
            return f"v{value:d}"
        if kind is tuple or kind is list:
            items = "".join(f"{self.text(each)}, " for each in value)
            return f"({items})" if kind is tuple else f"[{items}]"
        if kind is dict:
            return (
                "{" + ", ".join(f"{self.name(k)}: {self.text(v)}" for k, v in value.items()) + "}"
            )
        if kind is slice:
            return "slice" + self.text((value.start, value.stop, value.step))
        return self.name(value)

    def arguments(self, inputs: list[Ref], keywords: tuple[str, ...]) -> Iterator[str]:
        other_keywords = f"tuple(kwargs) != {self.name(keywords)}" if keywords else "kwargs"
        yield f" if len(args) != {len(inputs) - len(keywords)} or {other_keywords}: return STALE"
        yield f" {self.text(inputs)} = {'*args, *kwargs.values()' if keywords else 'args'}"
        for x in map(self.text, inputs):
            yield f" if type({x}) not in TENSORS or {x}.is_nested: return STALE"

    def guards(self, log: list[reads.Read]) -> Iterator[str]:
        for read in log:
            value, (test, mark) = self.text(read.result), read.test()
            get = read.getter.source.format(owner=self.text(read.owner), key=self.name(read.key))
            yield f" {value} = {get}"
            yield f" if {test.format(value=value, mark=self.name(mark))}: return STALE"

    def steps(self, steps: list[Step]) -> Iterator[str]:
        """Each result is let go after its last use.

        Every path ends in a return, and the steps of an `if` come before those of its `else`.
        """
        results = {step.result for step in steps}
        uses = [set(step.uses()) for step in steps]
        for i, step in enumerate(steps):
            indent = " " * (1 + sum(step.path))
            args = [
                *map(self.text, step.args),
                *[f"**{self.text(step.kwargs)}"] * bool(step.kwargs),
            ]
            if step.target is finish:
                yield f"{indent}return {args[0]}"
            elif step.target is branch:
                yield f"{indent}if {args[0]}:"
            else:
                callee = args.pop(0) if step.target is call else self.name(step.target)
                yield f"{indent}{self.text(step.result)} = {callee}({', '.join(args)})"
                dead = (uses[i] | {step.result}) & results
                for later, needed in zip(steps[i + 1 :], uses[i + 1 :], strict=True):
                    if later.path[: len(step.path)] == step.path:
                        dead -= needed
                yield from (f"{indent}del {self.text(ref)}" for ref in sorted(dead))
