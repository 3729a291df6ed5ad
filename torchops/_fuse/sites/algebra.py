"""Expands a function of one tensor into a normal form, so that its spellings compare equal.

The form is a sum of products of x and of named functions. Only exact identities are used, and
coefficients are compared to 9 digits, which is more than float32 has.
"""

import functools
import operator
from typing import Any

from torchops._fuse.graph import Value


class Sum:
    def __init__(self, terms: dict[tuple[str, ...], float]) -> None:
        self.terms = {factors: k for factors, k in terms.items() if k}

    def __repr__(self) -> str:
        return repr(sorted((factors, f"{k:.9g}") for factors, k in self.terms.items()))

    def __eq__(self, other: object) -> bool:
        return repr(self) == repr(other)

    def __add__(self, other: "Sum | float") -> "Sum":
        a, b = self.terms, _sum(other).terms
        return Sum({factors: a.get(factors, 0) + b.get(factors, 0) for factors in {*a, *b}})

    def __mul__(self, other: "Sum | float") -> "Sum":
        pairs = [(a, b) for a in self.terms.items() for b in _sum(other).terms.items()]
        if len(pairs) > 16:
            raise ValueError("it is longer than any built-in")
        return sum((Sum({tuple(sorted(a + b)): j * k}) for (a, j), (b, k) in pairs), Sum({}))


def _sum(x: "Sum | float") -> Sum:
    return x if isinstance(x, Sum) else Sum({(): x})


X = Sum({("x",): 1})


def function(name: str, x: Sum) -> Sum:
    if name == "tanh":
        return function("sigmoid", x * 2) * 2 + -1
    return Sum({(f"{name}({x})",): 1})


def expand(steps: list[Value], x: Value) -> Sum | None:
    """The form of the last step, if the steps are of the few kinds that built-ins are made of."""
    forms = {x: X}
    exponents: list[Sum] = []

    def apply(name: str, a: Sum, b: Any = None) -> Any:
        # 1 + exp(p) turns a division into a sigmoid, and a logarithm into a softplus.
        for p in exponents:
            if name == "div" and b == function("exp", p) + 1:
                return a * function("sigmoid", p * -1)
            if name in ("log", "log1p") and a + (name == "log1p") == function("exp", p) + 1:
                return function("softplus", p)
        match name, b and [*b.terms.items()]:
            case (("add" | "mul"), _):
                return getattr(operator, name)(a, b)
            case (("sub" | "neg"), _):
                return a + b * -1 if b else a * -1
            case "div", [((), k)]:
                return a * (1 / k)
            case ("pow", [((), 2 | 3)]) | ("square", None):
                return functools.reduce(operator.mul, [a] * int(b.terms[()] if b else 2))
            case (("exp" | "erf" | "tanh" | "sigmoid" | "softplus" | "relu"), None):
                exponents.extend([a] * (name == "exp"))
                return function(name, a)
        raise ValueError(f"no built-in has {name}")

    try:
        for step in steps:
            args = step.args[:1] if step.name == "relu" else step.args  # less `inplace`
            forms[step] = apply(step.name, *(forms.get(a) or _sum(float(a.constant)) for a in args))
    except (TypeError, ValueError):
        return None
    return forms[steps[-1]]
