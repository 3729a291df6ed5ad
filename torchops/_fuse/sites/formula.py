"""Any other run of elementwise steps, as a formula of `torchops.elementwise`."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from torchops._elementwise.graph import FLOATS
from torchops._elementwise.op import OptionalOp
from torchops._fuse import report
from torchops._fuse.graph import Match, Value, feeders, operands, whole
from torchops._fuse.ops import ACTIVATIONS, CASTS, HALF, NOT_ELEMENTWISE
from torchops._fuse.sites.activation import ending_in


def matches(last: Value, taken: set[Value]) -> Iterator[Match]:
    """The longest run, and each shorter one."""

    def may_join(x: Value) -> bool:
        """A step whose result broadcasts is no pass, and stays as it is unless it is a gate's."""
        return (x.shape == last.shape or x.name in ACTIVATIONS) and x.name not in NOT_ELEMENTWISE

    if last.dtype not in FLOATS or last.op is HALF or not may_join(last):
        return
    longest = feeders(last, may_join, taken)
    for count in range(len(longest), 0, -1):
        # Only with both its halves does a tensor get its gradient in one piece.
        places = [(whole(x), x.args[2].constant) for x in longest[:count] if x.op is HALF]
        split = {x for x, (axis, half, way) in places if (x, (axis, 1 - half, way)) in places}
        steps = [x for x in longest[:count][::-1] if x.op is not HALF or whole(x) in split]
        if match := _match(steps):
            yield match


def _match(steps: list[Value]) -> Match | None:
    last, inputs = steps[-1], operands(steps)
    passes = [s for s in steps if s.op is not HALF and not _is_same_cast(s)]
    given = (s.args[:1] if s.name in CASTS else s.args for s in steps if s.op is not HALF)
    read = [x for args in given for x in args if x.op is HALF or x not in steps]
    # `type_as` reads no value of its second tensor, so the stock ops give that no gradient at all.
    used = {x for s in steps for x in (s.args[:1] if s.name in CASTS else s.args)}
    if any(s.name == "type_as" and s.args[1].needs_grad and s.args[1] not in used for s in steps):
        return None
    full = [x for x in read if x.dtype and x.shape == last.shape]
    # The shapes that gradients are summed to.
    ones = (1,) * len(last.shape)
    summed = {ones[len(x.shape) :] + x.shape for x in read if x.needs_grad and x not in full}
    # A lone product gains too if it broadcasts, since its backward sums as it multiplies.
    if len(passes) < 2 and not (summed and [step.name for step in passes] == ["mul"]):
        return None
    # A formula's result has the layout of its first full-size argument.
    leaders = [x for x in full if x.layout == last.layout]
    inputs.sort(key=lambda x: x not in leaders)
    reason = report.SUMS if len(summed - {ones}) > 1 else ""
    if not leaders or (leaders != full and any(step.op is HALF for step in steps)):
        reason = report.LAYOUT
    kernel = _formula(*_source(steps, inputs))
    needed = {x for step in steps for saved in step.saved for x in _sources(saved, steps)}
    saves = [x for x in inputs if x in needed and x.dtype]
    pattern = f"formula of {len(passes)} ops" if passes[1:] else "scale that broadcasts"
    # An activation of one tensor, times another tensor.
    gates = (ending_in(x, set()) for x in last.args if last.name == "mul" and x in steps)
    act = next((a for a in gates if a and len(a.steps) + 1 == len(passes)), None)
    pattern = f"gate with {act.name}" if act else pattern
    return Match(pattern, steps, inputs, kernel, saves, any_size=bool(act), reason=reason)


def _is_same_cast(step: Value) -> bool:
    return step.name in CASTS and step.dtype == step.args[0].dtype


def _sources(x: Value, steps: list[Value]) -> set[Value]:
    """The inputs from which the backward makes `x` again."""
    found = [x]
    for each in found:
        if each in steps or each.slot < 0:
            found += [arg for arg in each.args if arg not in found]
    return set(found)


def _source(steps: list[Value], inputs: list[Value]) -> tuple[str, tuple[Any, ...]]:
    """A function's text, and the values of the globals g0, g1... in it. No user's text is in it."""
    names, given = {x: f"x{i}" for i, x in enumerate((*inputs, *steps))}, []

    def outside(value: Any) -> str:
        given.append(value)
        return f"g{len(given) - 1}"

    lines = [f"def formula({', '.join(names[x] for x in inputs)}):"]
    for step in steps:
        assert step.op
        if step.op is HALF:
            axis, half, interleaved = step.args[2].constant
            index = f"[..., {half}::2{', :' * (-1 - axis)}]"
            value = names[whole(step)] + (index if interleaved else f".chunk(2, {axis})[{half}]")
        else:
            args = [names.get(x) or outside(x.constant) for x in step.args]
            args[0] += ".clone()" * (step.writes and step.args[0] not in steps)
            for i, keyword in enumerate(step.names, -len(step.names)):
                args[i] = f"{keyword}={args[i]}"
            op = step.op
            callee = f"{args.pop(0)}.{op.method}" if op.method else outside(op.function)
            value = f"{callee}({', '.join(args)})"
        lines.append(f"    {names[step]} = {value}")
    narrow = steps[-1].narrow
    lines.append(f"    return {names[steps[-1]]}" + (f".to({outside(narrow)})" if narrow else ""))
    return "\n".join(lines), tuple((type(value), value) for value in given)


@functools.cache
def _formula(text: str, given: tuple[Any, ...]) -> Callable[..., Tensor | None]:
    namespace = {"__name__": __name__, **{f"g{i}": value for i, (_, value) in enumerate(given)}}
    exec(text, namespace)
    return OptionalOp(namespace["formula"])
