"""Makes a call of any op from a seed, and finds its answer, by the descriptions in ops/."""

import functools
import inspect

import torch

import torchops  # noqa: F401  (registers the ops)
from tests.support.description import Op
from tests.support.drawing import Draw, spoil
from tests.support.ops import FAMILIES


def find_op(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.torchops, packet), overload or "default")


def _answer_by(function, **call):
    """Calls an answer with those arguments that it names."""
    parameters = inspect.signature(function).parameters
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return function(**call)
    return function(**{name: value for name, value in call.items() if name in parameters})


def _answer_of_check(function, **call):
    """A `_check` twin returns nothing, and passes only a call that has an answer."""
    out, *_ = _answer_by(function, **call)
    if call.get("into") is not None:
        assert call["into"].shape == out.exact.shape
    return [None]


def _collect():
    """Each `Op` by its name, and the `_check` twins of those that have no `out`."""
    ops, without_out = {}, set()
    for family in FAMILIES.values():
        for key, op in family.OPS.items():
            names = key.split()
            assert not ops.keys() & names, f"{key} is described twice"
            ops |= dict.fromkeys(names, op)
            if not key.startswith("_"):
                twin = f"_check.{op.check or names[0]}"
                of_check = functools.partial(_answer_of_check, op.answer)
                ops[twin] = Op(op.draw, of_check, asserts_on=op.asserts_on)
                if not any(name.endswith((".out", "_out")) for name in names):
                    without_out.add(twin)
    return ops, without_out


OPS, _WITHOUT_OUT = _collect()
_WEIGHTS = [op.weight or (0.4 if name[0] == "_" else 1.5) for name, op in OPS.items()]


def draw_call(seed):
    """The op's name, its arguments, and the names of those that were spoiled."""
    draw = Draw(seed)
    torch.default_generator.manual_seed(seed)
    (name,) = draw.choices([*OPS], _WEIGHTS)
    if seed < len(OPS):  # the first seeds take each op in turn, however rare it is
        name = [*OPS][seed]
    arguments = find_op(name)._schema.arguments
    draw.names, draw.in_place = [each.name for each in arguments], name.endswith("_")
    drawn = OPS[name].draw(draw)
    if name in _WITHOUT_OUT:
        arguments = [each for each in arguments if each.name != "into"]
    call = {each.name: drawn.get(each.name, each.default_value) for each in arguments}
    # A tensor can be wrong in more ways.
    weights = [3 if "Tensor" in str(each.type) else 1 for each in arguments]
    spoiled = draw.choices(arguments, weights, k=draw.choice([0, 0, 0, 1, 1, 2]))
    for argument in spoiled:
        call[argument.name] = spoil(draw, argument, call, OPS[name].stock)
    return name, call, [argument.name for argument in spoiled]


def updates(name, call):
    return _answer_by(OPS[name].updates, **call) if OPS[name].updates else {}


def answer(name, call):
    """What the op must return. The answer of a public op is also offered `in_place`."""
    form = {} if name[0] == "_" else {"in_place": name.partition(".")[0].endswith("_")}
    return _answer_by(OPS[name].answer, **call, **form)
