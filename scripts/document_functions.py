"""Write docs/functions.md and its picture, from the installed torchops and the tests' oracles.

    python scripts/document_functions.py

Errors are measured on each instruction set that this CPU has, and on the GPU if there is one. Needs
what the tests need, and matplotlib.
"""

import math
import os
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import matplotlib.figure
import torch

import torchops
from torchops import _native
from torchops._ops.catalogue import PARAMETERS

ROOT = Path(__file__).parent.parent
sys.path.append(str(ROOT))
from tests.support import accuracy, catalogue  # noqa: E402

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INSTRUCTION_SETS = ["DEFAULT", "AVX2", "AVX512"]

PAGE = """\
<!-- Written by scripts/document_functions.py. Change that, and run it again. -->
# Functions

These are the names that `act` takes in [`activation`, `bias_act` and `gated`](reference.md).
Each parameter may be a number or a tensor. One that has no default is required.

![Each function and its derivative, from -4 to 4](functions.png)

## Formulas

{formulas}

## Measured error

Each cell has the worst error of the value, then that of the derivative, in units of the dtype's eps
times the exact result. The [numerical rules](reference.md#numerical-rules) allow 1 for 16-bit
types, where rounding alone gives 0.5, and 8 for the others. Where their bound is wider, near zero
and for snake's derivative, the unit widens with it. The derivatives of sigmoid and tanh are
measured at the stored output.

The inputs are every finite float16 and bfloat16, and {counts} float64 numbers
from the whole range, extremes included. The parameters are those of `tests/support/catalogue.py`,
whose textbook formulas give the exact results: in float64, or for that type in 120 bits, rounded
to it.

The command is `python scripts/document_functions.py`.
Each figure is the worst of: {targets}; with torch {torch}.

{errors}
"""


def formulas() -> dict[str, str]:
    """The first line of the comment above each function's struct."""
    sources = "".join(path.read_text() for path in (ROOT / "csrc/functions").glob("*.h"))
    pattern = r'\n\n// (.*)\n(?://.*\n)*struct .*\n +static constexpr auto name = "(\w+)"'
    return {name: formula for formula, name in re.findall(pattern, sources)}


def worst(actual: torch.Tensor, exact: torch.Tensor, bound: torch.Tensor) -> float:
    """In eps. A result that rightly overflows, or is rightly NaN, has no error."""
    rounded, result = exact.to(actual.dtype).double(), actual.cpu().double()
    right = (rounded.isinf() & (result == rounded)) | (exact.isnan() & result.isnan())
    shares = ((result - exact).abs() / bound).nan_to_num(math.inf, math.inf)
    return float(shares[~right].max()) * (1 if actual.itemsize == 2 else 8)


def measure(device: str) -> torch.Tensor:
    """By row of the tests' table, by dtype, and for value and derivative."""
    return torch.tensor(
        [
            [[worst(*of) for of in accuracy.results_and_bounds(row, t, device)] for t in DTYPES]
            for row in catalogue.ROWS
        ]
    )


def measure_everywhere() -> dict[str, torch.Tensor]:
    errors = {}
    for name in INSTRUCTION_SETS[: INSTRUCTION_SETS.index(_native.instruction_set) + 1]:
        os.environ["ATEN_CPU_CAPABILITY"] = name.lower()  # which only a new process reads
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            errors[name.replace("DEFAULT", "portable code")] = process.submit(
                measure, "cpu"
            ).result()
    if torch.cuda.is_available():
        errors[torch.cuda.get_device_name()] = measure("cuda")
    return errors


def markdown(header: list[str], rule: str, rows: list[list[str]]) -> str:
    lines = [header, ["---", *[rule] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def formula_table() -> str:
    def parameters(act: str) -> str:
        named = (
            (p.name, "" if p.default is None else f"={p.default:.6g}") for p in PARAMETERS[act]
        )
        return ", ".join(f"`{name}{default}`" for name, default in named)

    found = formulas()
    rows = [[f"`{act}`", found[act], parameters(act)] for act in torchops.functions()]
    return markdown(["`act`", "Formula", "Parameters"], "---", rows)


def error_table(errors: torch.Tensor) -> str:
    def cells(act: str) -> list[str]:
        own = errors[[row.act == act for row in catalogue.ROWS]].amax(0)
        return [f"{value:.2f} / {derivative:.2f}" for value, derivative in own.tolist()]

    header = ["`act`", *(str(dtype).removeprefix("torch.") for dtype in DTYPES)]
    return markdown(header, "--:", [[f"`{act}`", *cells(act)] for act in torchops.functions()])


def draw(path: Path) -> None:
    columns = 8
    rows = math.ceil(len(catalogue.FUNCTIONS) / columns)
    figure = matplotlib.figure.Figure((1.5 * columns, 1.5 * rows + 0.3), layout="constrained")
    x = torch.linspace(-4, 4, 1601)
    for place, row in enumerate(catalogue.FUNCTIONS, 1):
        axes = figure.add_subplot(rows, columns, place, xlim=(-4, 4), ylim=(-4, 4))
        value, derivative = accuracy.value_and_derivative(row, x)
        for label, y, width in (("value", value, 1.8), ("derivative", derivative, 1)):
            gaps = (y.diff(prepend=y[:1]).abs() > 0.2) | value.isnan()  # jumps, and no value
            axes.plot(x, y.masked_fill(gaps, math.nan), label=label, linewidth=width)
        required = any(p.default is None for p in PARAMETERS[row.act])
        given = f"({', '.join(f'{p:g}' for p in row.params)})" * required
        axes.set_title(row.act + given, fontsize=10)
        axes.set(xticks=range(-4, 5, 2), yticks=range(-4, 5, 2))
        axes.tick_params(length=0, labelsize=7)
        axes.grid(linewidth=0.4)
        axes.label_outer()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.savefig(path, dpi=90, metadata={"Software": None})


def main() -> None:
    errors = measure_everywhere()
    sizes = (len(accuracy.finite_inputs(dtype)) for dtype in DTYPES[2:])
    page = PAGE.format(
        formulas=formula_table(),
        counts="{:,} float32 and {:,}".format(*sizes),
        targets=", ".join(errors),
        torch=torch.__version__,
        errors=error_table(torch.stack([*errors.values()]).amax(0)),
    )
    draw(ROOT / "docs/functions.png")
    (ROOT / "docs/functions.md").write_text(page)


if __name__ == "__main__":
    main()
