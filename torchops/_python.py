"""Reads a user's function in the same way on every supported version of Python."""

import dis
import inspect
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any

if sys.version_info >= (3, 14):
    from annotationlib import Format

    def signature_of(fn: Callable[..., Any], *, follow_wrapped: bool = True) -> inspect.Signature:
        """As `inspect.signature`, but an annotation that names something undefined is its text.

        Python evaluates annotations when they are first asked for, and by default raises for one
        whose type is imported only under `TYPE_CHECKING`.
        """
        values, texts = (
            inspect.signature(fn, follow_wrapped=follow_wrapped, annotation_format=form)
            for form in (Format.FORWARDREF, Format.STRING)
        )

        def choose(value: object, text: object) -> object:
            # What is undefined may lie deep within, as in `tuple[Tensor | None, ...]`.
            return text if "ForwardRef(" in repr(value) else value

        return values.replace(
            parameters=[
                p.replace(annotation=choose(p.annotation, texts.parameters[name].annotation))
                for name, p in values.parameters.items()
            ],
            return_annotation=choose(values.return_annotation, texts.return_annotation),
        )

else:
    signature_of = inspect.signature


def inner_codes(code: CodeType) -> list[CodeType]:
    """The code of the functions, classes and comprehensions that `code` itself defines.

    Python 3.14 also stores a function that evaluates annotations, which a call does not run.
    """
    return [c for c in code.co_consts if isinstance(c, CodeType) and c.co_name != "__annotate__"]


def instructions(code: CodeType) -> list[dis.Instruction]:
    """The instructions of `code`, less prefixes and any `is` that the user did not write.

    Python 3.14 compiles `tuple(x for x in xs)`, and likewise `all` and `any`, with a test of
    whether the name `is` still the built-in.
    """
    found: list[dis.Instruction] = []
    for op in dis.get_instructions(code):
        before = [each.opname for each in found[-2:]]
        is_implicit = op.opname == "IS_OP" and before == ["COPY", "LOAD_COMMON_CONSTANT"]
        if op.opname != "EXTENDED_ARG" and not is_implicit:
            found.append(op)
    return found
