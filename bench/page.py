"""Generates the tables and the plot of docs/performance.md from the rows in bench/results.

A generated block lies between the lines `<!-- generated: NAME -->` and `<!-- end -->`.
"""

import math
import re
from collections.abc import Iterator
from pathlib import Path

from bench import tables, targets
from bench.rows import Row, by_setting, by_suite, describe_run, ratio, read
from bench.tables import Line

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs/performance.md"
PLOT = ROOT / "docs/bandwidth-gpu.png"
RESULTS = {"cuda": ROOT / "bench/results/gpu.jsonl", "cpu": ROOT / "bench/results/cpu.jsonl"}

_BLOCK = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
_NO_ROWS = "No results are recorded."
# Suites that are shown row by row, with a prefix for their rows. Any other is summarised.
_IN_FULL = {
    "main": "",
    "norms": "",
    "transformer": "",
    "layers": "",
    "optimizers": "",
    "compiled": "compiled: ",
    "first_call": "first call: ",
    "import": "",
}


def committed_rows() -> list[Row]:
    return [row for path in RESULTS.values() if path.exists() for row in read(path)]


def _runs(rows: list[Row], device: str) -> list[list[Row]]:
    """A device's rows by setting. The first setting, which has most rows, is the usual one."""
    return sorted(by_setting(r for r in rows if r["device"] == device), key=len, reverse=True)


def _labelled_runs(rows: list[Row], device: str) -> Iterator[tuple[str, list[Row]]]:
    """Each setting's rows, with a prefix that says how it differs from the usual one."""
    runs = _runs(rows, device)
    for run in runs:
        usual = runs[0][0]["setting"].values()
        changes = ", ".join(word for word in run[0]["setting"].values() if word not in usual)
        yield f"*{changes}:* " if changes else "", run


def _lowest(rows: list[Row], peer: str, below: float = math.inf, key: str = "us") -> list[Row]:
    """The row with the lowest ratio to a peer, if any has one that is under `below`."""
    under = [row for row in rows if (value := ratio(row.get(key, {}), peer)) and value < below]
    return sorted(under, key=lambda row: ratio(row[key], peer))[:1]


def _summary(label: str, rows: list[Row]) -> Iterator[Line]:
    """The medians, the worst row against eager, and the worst in each column that has a loss."""
    yield tables.op_line(f"{label}, median of {len(rows)}", rows)
    worst = _lowest(rows, "eager")
    if rows[0]["device"] == "cuda":
        worst += _lowest(rows, "floor", below=0.85)
    peers = dict.fromkeys(peer for row in rows for peer in row["us"] if peer != "floor")
    worst += [row for peer in peers for row in _lowest(rows, peer, below=0.97)]
    worst += _lowest(rows, "eager", below=0.97, key="saved_bytes")
    for name, row in {row["workload"]: row for row in worst}.items():
        yield tables.op_line(f"↳ {name}", [row])


def _ops(rows: list[Row], device: str) -> str:
    lines: list[Line] = []
    for prefix, run in _labelled_runs(rows, device):
        suites = by_suite(row for row in run if row["suite"] != "steps")
        for suite in sorted(suites, key=lambda name: (name != "main", name in _IN_FULL)):
            part = suites[suite]
            if len(part) <= 2 or (suite in _IN_FULL and not prefix):
                label = prefix + _IN_FULL.get(suite, f"`{suite}`: ")
                lines += [tables.op_line(label + row["workload"], [row]) for row in part]
            else:
                lines += _summary(f"{prefix}`{suite}`", part)
    if not lines:
        return _NO_ROWS
    block = (
        f"{describe_run(_runs(rows, device)[0])}.\n\n{tables.markdown(tables.OPS_HEADER, lines)}"
    )
    if device == "cuda" and _sweep(rows):
        block += f"\n\n![Bandwidth against size, for torchops and each peer]({PLOT.name})"
    return block


def _sweep(rows: list[Row]) -> list[Row]:
    """The rows that the plot is drawn from."""
    return [row for run in _runs(rows, "cuda")[:1] for row in run if row["suite"] == "sweep"]


def _steps(rows: list[Row]) -> str:
    lines = [
        line
        for device in RESULTS
        for prefix, run in _labelled_runs(rows, device)
        for row in by_suite(run).get("steps", [])
        for line in tables.step_lines(prefix + "CPU: " * (device == "cpu") + row["workload"], row)
    ]
    return tables.markdown(tables.STEPS_HEADER, lines) if lines else _NO_ROWS


def _targets(rows: list[Row]) -> str:
    """Every target, judged in the usual setting. One that both devices share has one line."""
    verdicts: dict[tuple[str, ...], dict[str, str]] = {}
    for target in targets.TARGETS:
        usual, *_ = _runs(rows, target.device) or [[]]
        verdict = targets.verdict(target, usual) or "not measured"
        verdicts.setdefault(target.cells, {})[target.device] = verdict
    lines = [[*cells, *(found.get(d, "") for d in RESULTS)] for cells, found in verdicts.items()]
    return tables.markdown([*targets.HEADER, "GPU, lowest", "CPU, lowest"], lines)


def fill(text: str, rows: list[Row]) -> str:
    """The page's text, with each generated block made from these rows."""
    blocks = {
        "gpu": _ops(rows, "cuda"),
        "cpu": _ops(rows, "cpu"),
        "steps": _steps(rows),
        "targets": _targets(rows),
    }
    if sorted(found[1] for found in _BLOCK.findall(text)) != sorted(blocks):
        raise ValueError(f"{PAGE.name} must mark each of these blocks once: {', '.join(blocks)}")
    return _BLOCK.sub(lambda found: f"{found[1]}{blocks[found[2]]}\n{found[3]}", text)


def rewrite() -> None:
    rows = committed_rows()
    PAGE.write_text(fill(PAGE.read_text(encoding="utf-8"), rows), encoding="utf-8")
    if sweep := _sweep(rows):
        from bench import plot  # needs matplotlib, which nothing else here does

        plot.save(sweep, PLOT)
