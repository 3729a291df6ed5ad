"""Fit the tables of csrc/math/pieces.h, and print that file.

    python scripts/fit_pieces.py | clang-format > csrc/math/pieces.h

Piece i is a polynomial in t = a * scale - i, for t in [-1/2, 1/2]. Needs SciPy.
"""

from collections.abc import Callable

import numpy as np
from fit_coefficients import Array, minimax
from scipy import special

# The last piece is centred here. Its constant term is zero, which is also the result beyond it.
END = 6


def drop(a: Array) -> Array:
    return a * special.ndtr(-a)


def slope(a: Array) -> Array:
    return special.ndtr(-a) - a * np.exp(-a * a / 2) / np.sqrt(2 * np.pi)


def table(function: Callable[[Array], Array], pieces: int, degree: int) -> tuple[str, float]:
    """A row for each power, and the worst error: over min(1, a) if the function starts at 0."""
    scale, unit = float(np.float32((pieces - 1) / END)), 1e-8
    columns, worst = [], 0.0
    for piece in range(pieces):
        last = piece == pieces - 1
        t = np.linspace(1e-4 if piece == 0 else -0.5, 0 if last else 0.5, 500)
        a = (piece + t) / scale
        constant = np.float32(0 if last else function(np.array(piece / scale)))
        tolerance = unit * np.minimum(1, a if function is drop else np.ones_like(a))
        higher, error = minimax(t, function(a) - float(constant), tolerance, degree)
        columns.append([constant, *higher])
        worst = max(worst, error * unit)
    rows = (", ".join(f"{float(c):.9g}" for c in row) for row in zip(*columns, strict=True))
    return "{" + "".join(f"{{{row}}}," for row in rows) + "}", worst


def main() -> None:
    print(
        "// Written by scripts/fit_pieces.py. Errors are absolute, and those of exact arithmetic."
    )
    print("#pragma once\n\nnamespace torchops {\n")
    print("// -gelu(-a) and its derivative, in as many pieces as a register has lanes.")
    print("template <int kPieces> struct GeluPieces;\n\n#ifndef __CUDACC__\n")
    for pieces, degree in ((8, 7), (16, 5)):
        print(f"template <> struct GeluPieces<{pieces}> {{")
        print(f"static constexpr float scale = {pieces - 1}.0 / {END};")
        for function in (drop, slope):
            text, error = table(function, pieces, degree)
            print(f"// Error {error:.1e}.")
            print(f"alignas(64) static constexpr float {function.__name__}[][{pieces}] = {text};")
        print("};\n")
    print("#endif\n\n}  // namespace torchops")


if __name__ == "__main__":
    main()
