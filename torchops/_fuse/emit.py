"""Makes a Python function of steps, since a loop over them would slow a host-bound model.

The source has no text of the user's: each target, keyword and constant is a name in its globals.
"""

from collections.abc import Callable
from typing import Any, cast

from torchops._fuse.program import Ref, Step, Values, branch, call, finish

Program = Callable[[Values], Any]


def emit(steps: list[Step]) -> Program:
    """The function takes the inputs and the reads. It lets go of a result after its last use."""
    names: dict[str, Any] = {}
    results = {step.result: f"v{i}" for i, step in enumerate(steps)}

    def text(value: Any) -> str:
        kind = type(value)
        if kind is Ref:
            return results.get(value) or f"given[{value:d}]"
        if kind is tuple or kind is list:
            items = "".join(f"{text(each)}, " for each in value)
            return f"({items})" if kind is tuple else f"[{items}]"
        if kind is dict:
            return "{" + ", ".join(f"{text(k)}: {text(v)}" for k, v in value.items()) + "}"
        if kind is slice:
            return "slice" + text((value.start, value.stop, value.step))
        name = f"c{len(names)}"
        names[name] = value
        return name

    # Every path ends in a return, and the steps of an `if` come before those of its `else`.
    lines = ["def fused_forward(given):"]
    uses = [set(step.uses()) for step in steps]
    for i, step in enumerate(steps):
        indent = " " * (1 + sum(step.path))
        args = [*map(text, step.args), *[f"**{text(step.kwargs)}"] * bool(step.kwargs)]
        if step.target is finish or step.target is branch:
            lines.append(
                indent + (f"return {args[0]}" if step.target is finish else f"if {args[0]}:")
            )
            continue
        callee = args.pop(0) if step.target is call else text(step.target)
        lines.append(f"{indent}{results[step.result]} = {callee}({', '.join(args)})")
        dead = (uses[i] | {step.result}) & results.keys()
        for later, needed in zip(steps[i + 1 :], uses[i + 1 :], strict=True):
            if later.path[: len(step.path)] == step.path:
                dead -= needed
        lines += [f"{indent}del {results[ref]}" for ref in sorted(dead)]
    exec(compile("\n".join(lines), "<torchops.fuse>", "exec"), names)
    return cast(Program, names["fused_forward"])
