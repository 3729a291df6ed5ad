"""Markdown tables of raw rows, for the printed reports and for docs/performance.md."""

import statistics
from collections.abc import Sequence

from bench.rows import Row, ratio

Line = list[str]  # the cells of one line of a table

OPS_HEADER = ["Workload", "Time", "floor", "eager", "compile", "Other peers", "Saved"]


def markdown(header: Line, lines: Sequence[Line], *, aligned: bool = False) -> str:
    """A table without its empty columns. `aligned` pads the cells, for a terminal."""
    columns = [column for column in zip(header, *lines, strict=True) if any(column[1:])]
    padded = []
    for index, column in enumerate(columns):
        width = max(3, *map(len, column)) if aligned else 0
        title, *cells = (cell.rjust(width) if index else cell.ljust(width) for cell in column)
        padded.append([title, ("--:" if index else "---").rjust(width, "-"), *cells])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*padded, strict=True))


def as_time(us: float | None) -> str:
    if us is None:
        return ""
    if us >= 5e5:
        return f"{us / 1e6:.2f} s"
    return f"{us / 1e3:.1f} ms" if us >= 5e3 else f"{us:.1f} µs"


def as_ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}"


def _median_ratio(rows: Sequence[Row], key: str, peer: str) -> str:
    ratios = [value for row in rows if (value := ratio(row.get(key, {}), peer))]
    return as_ratio(statistics.median(ratios) if ratios else None)


def op_line(label: str, rows: Sequence[Row]) -> Line:
    """The line of one row, or the median ratios of several."""
    peers = ("floor", "eager", "compile")
    time, others = "", []
    if len(rows) == 1:
        us = rows[0]["us"]
        time = as_time(us["torchops"])
        others = [f"{p} {as_ratio(ratio(us, p))}" for p in us if p not in ("torchops", *peers)]
    speeds = [_median_ratio(rows, "us", peer) for peer in peers]
    return [label, time, *speeds, ", ".join(others), _median_ratio(rows, "saved_bytes", "eager")]
