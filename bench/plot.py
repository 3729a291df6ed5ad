"""Draws bandwidth against size from a sweep, and the gains of whole steps. Needs matplotlib."""

import argparse
import itertools
import math
from pathlib import Path

from matplotlib.figure import Figure

from bench import step_tables
from bench.rows import Row, describe_run, describe_setting, read

STYLES = {
    "torchops": {"color": "#d62728", "linewidth": 2.4, "zorder": 3},
    "eager": {"color": "#7f7f7f", "label": "eager PyTorch"},
    "compile": {"color": "#1f77b4", "label": "torch.compile"},
    "Liger": {"color": "#2ca02c"},
    "cuDNN": {"color": "#9467bd"},
    "oneDNN": {"color": "#9467bd"},
}


def _title(row: Row) -> str:
    function, _, dtype = row["workload"].split()
    return f"{function}, {dtype}"


def _elements(row: Row) -> int:
    return math.prod(map(int, row["workload"].split()[1].split("x")))


def draw(rows: list[Row]) -> Figure:
    panels = {title: list(group) for title, group in itertools.groupby(rows, _title)}
    figure = Figure((3.7 * len(panels), 3.7), layout="constrained")
    figure.suptitle(describe_run(rows), fontsize="medium")
    (all_axes,) = figure.subplots(1, len(panels), sharey=True, squeeze=False)
    for axes, (title, panel) in zip(all_axes, panels.items(), strict=True):
        for peer, style in STYLES.items():
            if timed := [row for row in panel if peer in row["us"]]:
                rates = [row["bytes"] / row["us"][peer] / 1e3 for row in timed]
                axes.semilogx([*map(_elements, timed)], rates, ".-", **{"label": peer, **style})
        if panel[-1]["device"] == "cuda":
            rate = panel[-1]["bytes"] / panel[-1]["us"]["floor"] / 1e3
            axes.axhline(rate, color="black", linestyle=":", label="torch.neg, 512 MiB")
        axes.set(title=title, xlabel="elements")
        axes.grid(alpha=0.3)
    all_axes[0].set_ylabel("fewest bytes over time, GB/s")
    lines = {line.get_label(): line for axes in all_axes for line in axes.lines}
    figure.legend(handles=lines.values(), loc="outside lower center", ncols=6, frameon=False)
    return figure


def save(rows: list[Row], picture: Path) -> None:
    draw(rows).savefig(picture, dpi=110)


def save_steps(rows: list[Row], picture: Path) -> None:
    """Bars of GPU time, of wall time and of the first step's wait, for each model."""
    rows = step_tables.in_order(rows)
    figure = Figure((11, 4.6), layout="constrained")
    figure.suptitle(f"A training step on {describe_setting(rows[0])}", fontsize="medium")
    *speeds, waits = figure.subplots(1, 3, sharey=True)
    for shift, peer, label in (
        (-0.2, "torchops", "torchops.fuse"),
        (0.2, "compile", "torch.compile"),
    ):
        places = [i + shift for i in range(len(rows))]
        style = {"height": 0.4, "color": STYLES[peer]["color"], "label": label}
        for axes, key in zip(speeds, ("busy_us", "us"), strict=True):
            gains = [step_tables.speed_up(key, peer)(row) or 0 for row in rows]
            axes.bar_label(axes.barh(places, gains, **style), fmt="%.2f", padding=2, fontsize=8)
        seconds = [row["first_step_us"].get(peer, 0) / 1e6 for row in rows]
        waits.bar_label(waits.barh(places, seconds, **style), fmt="%.0f", padding=2, fontsize=8)
    for axes, title in zip(speeds, ("GPU time", "Wall time"), strict=True):
        axes.axvline(1, color="black", linestyle=":")
        axes.set(xlabel=f"{title}: speed-up over eager", xmargin=0.12)
    waits.set(xlabel="Wait at the first step, seconds", xmargin=0.12)
    waits.set_yticks(range(len(rows)), [row["workload"] for row in rows])
    waits.invert_yaxis()
    figure.legend(handles=waits.containers, loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(picture, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m bench.plot", description=__doc__)
    parser.add_argument("rows", type=Path, help="of one run")
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    sweep = [row for row in read(arguments.rows) if row["suite"] == "sweep"]
    if not sweep:
        parser.error(f"{arguments.rows} has no rows from `python -m bench --suites sweep`")
    save(sweep, arguments.picture)
