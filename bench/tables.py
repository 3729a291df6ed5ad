"""Markdown tables of raw rows, for the printed reports and for docs/performance.md."""

import statistics
from collections.abc import Sequence

from bench.rows import Row, ratio

Line = list[str]  # the cells of one line of a table

OPS_HEADER = ["Workload", "Time", "floor", "eager", "compile", "Other peers", "Saved"]
STEPS_HEADER = ["Model", "Time", "GPU busy", "eager", "compile", "Liger"]
STEPS_HEADER += ["Busy: eager", "Peak: eager", "Peak: compile", "Saved"]


def markdown(header: Line, lines: Sequence[Line], *, aligned: bool = False) -> str:
    """A table without its empty columns. `aligned` pads the cells, for a terminal."""
    columns = [column for column in zip(header, *lines, strict=True) if any(column[1:])]
    padded = []
    for index, column in enumerate(columns):
        width = max(3, *map(len, column)) if aligned else 0
        title, *cells = (cell.rjust(width) if index else cell.ljust(width) for cell in column)
        padded.append([title, ("--:" if index else "---").rjust(width, "-"), *cells])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*padded, strict=True))


def _time(us: float | None) -> str:
    if us is None:
        return ""
    if us >= 5e5:
        return f"{us / 1e6:.2f} s"
    return f"{us / 1e3:.1f} ms" if us >= 5e3 else f"{us:.1f} µs"


def _ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}"


def _median_ratio(rows: Sequence[Row], key: str, peer: str) -> str:
    ratios = [value for row in rows if (value := ratio(row.get(key, {}), peer))]
    return _ratio(statistics.median(ratios) if ratios else None)


def op_line(label: str, rows: Sequence[Row]) -> Line:
    """The line of one row, or the median ratios of several."""
    peers = ("floor", "eager", "compile")
    time, others = "", []
    if len(rows) == 1:
        us = rows[0]["us"]
        time = _time(us["torchops"])
        others = [f"{p} {_ratio(ratio(us, p))}" for p in us if p not in ("torchops", *peers)]
    speeds = [_median_ratio(rows, "us", peer) for peer in peers]
    return [label, time, *speeds, ", ".join(others), _median_ratio(rows, "saved_bytes", "eager")]


def step_lines(label: str, row: Row) -> list[Line]:
    """A model after `fuse`, and with `recompute=True` too if that saves fewer bytes."""
    us, busy, peak, saved = (row.get(k, {}) for k in ("us", "busy_us", "peak_bytes", "saved_bytes"))
    labels = {"torchops": label}
    if (ratio(saved, "torchops", "recompute") or 1) > 1.01:
        labels["recompute"] = "↳ `recompute=True`"
    return [
        [
            text,
            _time(us[ours]),
            _time(busy.get(ours)),
            *(_ratio(ratio(us, peer, ours)) for peer in ("eager", "compile", "Liger")),
            _ratio(ratio(busy, "eager", ours)),
            *(_ratio(ratio(peak, peer, ours)) for peer in ("eager", "compile")),
            _ratio(ratio(saved, "eager", ours)),
        ]
        for ours, text in labels.items()
    ]


def variants_table(row: Row) -> str:
    """All that was measured of one model, with no ratios: a line for each variant."""
    columns = {
        "sites": ("Sites", str),
        "us": ("Time", _time),
        "busy_us": ("GPU busy", _time),
        "first_step_us": ("First step", _time),
        "peak_bytes": ("Peak, MiB", lambda size: f"{size / 2**20:,.0f}"),
        "saved_bytes": ("Saved, MiB", lambda size: f"{size / 2**20:,.0f}"),
        "gradient_error": ("Gradient error", "{:.1e}".format),
    }
    lines = [[variant] for variant in row["us"]]
    for key, (_, show) in columns.items():
        figures = row.get(key, {})
        for line in lines:
            line.append(show(figures[line[0]]) if line[0] in figures else "")
    return markdown(
        [row["workload"], *(title for title, _ in columns.values())], lines, aligned=True
    )
