"""Fit the polynomials of csrc/math/coefficients.h, and print that file.

    python scripts/fit_coefficients.py | clang-format > csrc/math/coefficients.h

Each is a weighted minimax fit, solved as a linear program over a dense grid. Needs SciPy.
Those for float64 are beyond its solver, and are least-squares fits in mpmath at Chebyshev nodes.
"""

from collections.abc import Callable, Iterator

import mpmath
import numpy as np
from numpy.typing import NDArray
from scipy import optimize, special

Array = NDArray[np.float64]
Real = mpmath.mpf


def minimax(x: Array, y: Array, tolerance: Array, degree: int) -> tuple[list[np.float32], float]:
    """Fit y by c1·x + ... + cn·xⁿ. Returns c1..cn and the worst error over the tolerance.

    Coefficients are rounded to float32 one at a time, lowest first, and the rest fitted again,
    so that later ones make up for the rounding of earlier ones.
    """
    fixed: list[np.float32] = []
    rest = y / tolerance
    for lowest in range(1, degree + 1):
        basis = x[:, None] ** np.arange(lowest, degree + 1) / tolerance[:, None]
        # The solver needs an orthogonal basis and a right-hand side near 1.
        q, r = np.linalg.qr(basis)
        guess = q.T @ rest
        residue = rest - q @ guess
        bound = -np.ones((len(x), 1))
        solution = optimize.linprog(
            c=[0] * q.shape[1] + [1],
            A_ub=np.block([[q, bound], [-q, bound]]),
            b_ub=np.concatenate([residue, -residue]),
            bounds=(None, None),
        )
        fixed.append(np.float32(np.linalg.solve(r, guess + solution.x[:-1])[0]))
        rest = rest - basis[:, 0] * float(fixed[-1])
    return fixed, float(np.abs(rest).max())


def exp2_fraction(degree: int) -> tuple[list[np.float32], str]:
    x = np.linspace(-0.5, 0.5, 2000)
    unit = 1e-8
    coefficients, worst = minimax(x, np.exp2(x) - 1, unit * np.exp2(x), degree)
    return [np.float32(1), *coefficients], f"relative error {worst * unit:.1e}"


def exp2m1_over_x(degree: int) -> tuple[list[np.float32], str]:
    x = np.linspace(-0.5, 0.5, 2000)
    unit, y = 1e-8, np.expm1(np.log(2) * x)
    coefficients, worst = minimax(x, y, unit * np.abs(y), degree + 1)
    return coefficients, f"relative error {worst * unit:.1e}"


def log1p_over_x(degree: int) -> tuple[list[np.float32], str]:
    x = np.linspace(1e-3, 1, 2000)
    unit, y = 1e-8, np.log1p(x) / x
    coefficients, worst = minimax(x, y - 1, unit * y, degree)
    return [np.float32(1), *coefficients], f"relative error {worst * unit:.1e}"


def log2_normal_tail(degree: int, unit: float) -> tuple[list[np.float32], str]:
    """The error that counts is absolute, in the tail and in a times the tail."""
    a = np.linspace(1e-3, 7, 4000)
    tail = special.ndtr(-a)
    tolerance = np.minimum(unit / (np.log(2) * tail * np.maximum(1, a)), 1)
    coefficients, worst = minimax(a, np.log2(tail) + 1, tolerance, degree)
    coefficients = [np.float32(-1), *coefficients]

    # Callers do not clamp to the fitted range: beyond it the curve must keep falling.
    far = np.polynomial.polynomial.polyval(np.linspace(7, 1000, 100_000), np.array(coefficients))
    assert (np.diff(far) < 0).all(), f"degree {degree} turns upward"
    return coefficients, f"absolute error {worst * unit:.1e} in max(1, a) * tail"


def acos_over_root(degree: int) -> tuple[list[np.float32], str]:
    x = np.linspace(1e-3, 1 - 1e-6, 2000)
    unit, y, at_zero = 1e-8, np.arccos(x) / np.sqrt(1 - x), np.float32(np.pi / 2)
    coefficients, worst = minimax(x, y - float(at_zero), unit * y, degree)
    return [at_zero, *coefficients], f"relative error {worst * unit:.1e}"


def even(
    function: Callable[[Array], Array], end: float, degree: int, *, relative: bool = True
) -> tuple[list[np.float32], str]:
    """An even function on [-end, end], as a polynomial in the square of its argument."""
    x = np.linspace(1e-3, end, 2000)
    unit, y = 1e-8, function(x)
    at_zero = np.float32(function(np.array(1e-20)))
    tolerance = unit * (y if relative else np.ones_like(y))
    coefficients, worst = minimax(x * x, y - float(at_zero), tolerance, degree)
    kind = "relative" if relative else "absolute"
    return [at_zero, *coefficients], f"{kind} error {worst * unit:.1e}"


def least_squares(
    function: Callable[[Real], Real],
    weight: Callable[[Real], Real],
    ends: tuple[float, float],
    degree: int,
) -> tuple[list[float], float]:
    """Returns the coefficients, lowest first, and the worst weighted error with them in float64."""
    with mpmath.workdps(80):
        middle, half = mpmath.mpf(sum(ends)) / 2, mpmath.mpf(ends[1] - ends[0]) / 2
        nodes = [middle + half * mpmath.cospi((i + 0.5) / 200) for i in range(200)]
        basis = mpmath.matrix(
            [[weight(x) * x**power for power in range(degree + 1)] for x in nodes]
        )
        wanted = mpmath.matrix([weight(x) * function(x) for x in nodes])
        coefficients = [float(c) for c in mpmath.lu_solve(basis, wanted)]
        return coefficients, float(mpmath.norm(basis * mpmath.matrix(coefficients) - wanted, "inf"))


def exp2m1_over_x_double(degree: int) -> tuple[list[float], str]:
    coefficients, worst = least_squares(
        lambda x: mpmath.powm1(2, x) / x, lambda x: 1, (-0.5, 0.5), degree
    )
    return coefficients, f"absolute error {worst:.1e}"


def mills_ratio_double(degree: int) -> tuple[list[float], str]:
    """The error that counts is absolute, as in log2_normal_tail."""

    def a(x: Real) -> Real:
        return 4 / (x + 0.75) - 4

    def ratio(x: Real) -> Real:
        return mpmath.ncdf(-a(x)) / mpmath.npdf(a(x)) * (a(x) + 4)

    def weight(x: Real) -> Real:
        return max(mpmath.npdf(a(x)) * max(1, a(x)) / (a(x) + 4), 1e-8)

    coefficients, worst = least_squares(ratio, weight, (-0.75, 0.25), degree)
    return coefficients, f"absolute error {worst:.1e} in max(1, a) * tail"


def over_x(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda x: function(x) / x


def function(
    name: str, what: str, fit: tuple[list[np.float32] | list[float], str]
) -> Iterator[str]:
    coefficients, error = fit
    yield f"// {what}; {error}."
    yield f"template <class V> TORCHOPS_INLINE V {name}(V x) {{"
    digits = 9 if isinstance(coefficients[0], np.float32) else 17
    yield f"return polynomial(x, {', '.join(f'{float(c):.{digits}g}' for c in coefficients)});"
    yield "}\n"


def main() -> None:
    print("// Written by scripts/fit_coefficients.py. Errors are those of exact arithmetic.")
    print('#pragma once\n\n#include "math/polynomial.h"\n\nnamespace torchops {\n')
    exp2, tail = "2^x on [-1/2, 1/2]", "log2 P(N(0, 1) > a) for a >= 0"
    # Rounding can leave a reduced angle a little past a quarter turn.
    sine, angle = "sin(t) / t at x = t^2, for t up to 1.59", 1.59
    for lines in (
        function("exp2_fraction_coarse", exp2, exp2_fraction(4)),
        function("exp2_fraction_fine", exp2, exp2_fraction(6)),
        function("log2_normal_tail_coarse", tail, log2_normal_tail(5, 1e-6)),
        function("log2_normal_tail_fine", tail, log2_normal_tail(8, 1e-8)),
        function("sin_over_x_coarse", sine, even(over_x(np.sin), angle, 3)),
        function("sin_over_x_fine", sine, even(over_x(np.sin), angle, 4)),
        function(
            "cos_coarse",
            "cos(t) at x = t^2, for t up to 1.59",
            even(np.cos, angle, 4, relative=False),
        ),
        function("exp2m1_over_x_coarse", "(2^x - 1) / x on [-1/2, 1/2]", exp2m1_over_x(4)),
        function("exp2m1_over_x_fine", "(2^x - 1) / x on [-1/2, 1/2]", exp2m1_over_x(5)),
        function("log1p_over_x_coarse", "log(1 + x) / x on [0, 1]", log1p_over_x(5)),
        function("log1p_over_x_fine", "log(1 + x) / x on [0, 1]", log1p_over_x(8)),
        function(
            "erf_over_x", "erf(t) / t at x = t^2, for t up to 1", even(over_x(special.erf), 1, 6)
        ),
        function(
            "tan_over_x_coarse",
            "tan(t) / t at x = t^2, for t up to 0.8",
            even(over_x(np.tan), 0.8, 4),
        ),
        function(
            "atan_over_x_coarse",
            "atan(t) / t at x = t^2, for t up to 1",
            even(over_x(np.arctan), 1, 5),
        ),
        function("acos_over_root_coarse", "acos(x) / sqrt(1 - x) on [0, 1]", acos_over_root(5)),
        function("exp2m1_over_x_double", "(2^x - 1) / x on [-1/2, 1/2]", exp2m1_over_x_double(10)),
        function(
            "mills_ratio_double",
            "(a + 4) * tail / density of N(0, 1), at x = 4 / (a + 4) - 3/4",
            mills_ratio_double(16),
        ),
    ):
        print(*lines, sep="\n")
    print("}  // namespace torchops")


if __name__ == "__main__":
    main()
