"""Generates the tables and plots of docs/performance.md and the README from bench/results.

A generated block lies between the lines `<!-- generated: NAME -->` and `<!-- end -->`.
"""

import math
import re
from collections.abc import Iterator
from pathlib import Path

from bench import step_tables, tables, targets
from bench.rows import Row, by_setting, by_suite, describe_run, describe_setting, ratio, read
from bench.tables import Line

ROOT = Path(__file__).resolve().parents[1]
PAGE, README = ROOT / "docs/performance.md", ROOT / "README.md"
PLOT, STEPS_PLOT = ROOT / "docs/bandwidth-gpu.png", ROOT / "docs/steps-gpu.png"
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
        suites = by_suite(run)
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


def _step_rows(rows: list[Row], device: str) -> list[Row]:
    """Those of one setting, which is the one with most models."""
    return next(iter(_runs([row for row in rows if row["suite"] == "steps"], device)), [])


def _steps(rows: list[Row]) -> str:
    runs = [run for device in RESULTS if (run := _step_rows(rows, device))]
    parts = [part for run in runs for part in (f"{describe_run(run)}:", *step_tables.in_full(run))]
    verdicts = step_tables.targets([row for run in runs for row in run])
    return "\n\n".join([*parts, verdicts]) if runs else _NO_ROWS


def _headline(rows: list[Row]) -> str:
    if not (run := _step_rows(rows, "cuda")):
        return _NO_ROWS
    plot = f"![Each model's speed-up by fuse and by torch.compile](docs/{STEPS_PLOT.name})"
    return f"{plot}\n\n{describe_setting(run[0])}:\n\n{step_tables.summary(run)}"


def _targets(rows: list[Row]) -> str:
    """Every target, judged in the usual setting. One that both devices share has one line."""
    verdicts: dict[tuple[str, ...], dict[str, str]] = {}
    for target in targets.TARGETS:
        usual, *_ = _runs(rows, target.device) or [[]]
        verdict = targets.verdict(target, usual) or "not measured"
        verdicts.setdefault(target.cells, {})[target.device] = verdict
    lines = [[*cells, *(found.get(d, "") for d in RESULTS)] for cells, found in verdicts.items()]
    return tables.markdown([*targets.HEADER, "GPU, lowest", "CPU, lowest"], lines)


def _filled(text: str, name: str, blocks: dict[str, str]) -> str:
    if sorted(found[1] for found in _BLOCK.findall(text)) != sorted(blocks):
        raise ValueError(f"{name} must mark each of these blocks once: {', '.join(blocks)}")
    return _BLOCK.sub(lambda found: f"{found[1]}{blocks[found[2]]}\n{found[3]}", text)


def fill(text: str, rows: list[Row]) -> str:
    """The page's text, with each generated block made from these rows."""
    of_ops = [row for row in rows if row["suite"] != "steps"]
    blocks = {"gpu": _ops(of_ops, "cuda"), "cpu": _ops(of_ops, "cpu"), "targets": _targets(of_ops)}
    return _filled(text, PAGE.name, blocks | {"steps": _steps(rows)})


def fill_readme(text: str, rows: list[Row]) -> str:
    return _filled(text, README.name, {"headline": _headline(rows)})


def rewrite() -> None:
    from bench import plot  # needs matplotlib, which nothing else here does

    rows = committed_rows()
    for path, filled in (PAGE, fill), (README, fill_readme):
        path.write_text(filled(path.read_text(encoding="utf-8"), rows), encoding="utf-8")
    if sweep := _sweep(rows):
        plot.save(sweep, PLOT)
    if steps := _step_rows(rows, "cuda"):
        plot.save_steps(steps, STEPS_PLOT)
