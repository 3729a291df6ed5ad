"""Finds what a function does that stand-ins for its values would not see."""

import dis
import functools
import itertools
from types import CodeType, FrameType
from typing import NamedTuple

from torchops._python import inner_codes, instructions
from torchops._torch_private import BASE_ATTRIBUTE


class Refusal(Exception):
    """The forward cannot be followed with certainty, so it stays as it is."""


_UNSEEN = {
    **dict.fromkeys(
        ("PUSH_EXC_INFO", "SETUP_FINALLY", "SETUP_WITH"), "it has a `try` or `with` block"
    ),
    **dict.fromkeys(("STORE_GLOBAL", "DELETE_GLOBAL"), "it writes a global"),
    **dict.fromkeys(("MATCH_CLASS", "MATCH_MAPPING", "MATCH_SEQUENCE"), "it has a `match`"),
    **dict.fromkeys(("BUILD_SET", "SET_ADD"), "it makes a set"),
    "IMPORT_NAME": "it imports",
}
_OF_TENSORS = ("grad", "grad_fn", BASE_ATTRIBUTE)  # may be None, and are known only at run time


class Survey(NamedTuple):
    globals: tuple[str, ...]
    # `is` cannot be intercepted, so what it tests must be known when tracing. These arguments are
    # compared with None, and these have an attribute that is.
    compared: frozenset[str]
    owners: frozenset[str]


@functools.lru_cache(maxsize=1024)
def survey(code: CodeType) -> Survey:
    ops = instructions(code)
    names = [op.argval for op in ops if op.opname == "LOAD_GLOBAL"]
    assigned = {
        name
        for op in ops
        if "STORE_FAST" in op.opname or op.opname == "STORE_DEREF"
        for name in (op.argval if isinstance(op.argval, tuple) else [op.argval])
    }
    if assigned & set(code.co_freevars):
        raise Refusal("it writes a nonlocal")

    compared: set[str] = set()
    owners: set[str] = set()
    for i, op in enumerate(ops):
        if op.opname in _UNSEEN:
            raise Refusal(_UNSEEN[op.opname])
        if op.opname == "LOAD_ATTR" and op.argval == "__class__":
            raise Refusal("it asks for a class")
        if op.opname == "IS_OP" or op.opname.endswith(("IF_NONE", "IF_NOT_NONE")):
            name, bare = _compared_with_none(ops, i)
            if name in assigned:
                raise Refusal("it asks `is` of a computed value")
            (compared if bare else owners).add(name)

    for found in map(survey, inner_codes(code)):
        if found.compared or found.owners:
            raise Refusal("it asks `is` in an inner function")
        names += found.globals
    return Survey(tuple(dict.fromkeys(names)), frozenset(compared), frozenset(owners))


def _compared_with_none(ops: list[dis.Instruction], at: int) -> tuple[str, bool]:
    """The variable in `name.a.b is None`, and whether it stands without attributes."""
    end = at - 1
    if ops[at].opname == "IS_OP":
        if (ops[end].opname, ops[end].argval) != ("LOAD_CONST", None):
            raise Refusal("it compares objects with `is`")
        end -= 1
    start = end
    while ops[start].opname == "LOAD_ATTR" and ops[start].argval not in _OF_TENSORS:
        start -= 1
    root = ops[start]
    is_variable = "LOAD_FAST" in root.opname or root.opname in ("LOAD_GLOBAL", "LOAD_DEREF")
    if not is_variable or any(op.is_jump_target for op in ops[start + 1 : at + 1]):
        raise Refusal("it asks `is` of a computed value")
    return root.argval[-1] if isinstance(root.argval, tuple) else root.argval, start == end


def unpacked_into(frame: FrameType) -> int:
    """The number of names on the left of the `a, b = ...` that `frame` is running."""
    ops = dis.get_instructions(frame.f_code)
    *_, op = itertools.takewhile(lambda op: op.offset <= frame.f_lasti, ops)
    if op.opname != "UNPACK_SEQUENCE":
        raise Refusal("it loops over a computed value")
    return int(op.argval)
