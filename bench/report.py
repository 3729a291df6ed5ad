"""Prints the rows that `python -m bench` recorded, and the targets, as Markdown tables."""

import argparse
import itertools
import json
from pathlib import Path

from bench.targets import Row, verdicts


def read(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def _markdown(lines: list[list[str]]) -> str:
    widths = [max(2, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    cells = ([name.ljust(widths[0]), *map(str.rjust, rest, widths[1:])] for name, *rest in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def _table(rows: list[Row]) -> str:
    """A peer's column is its time over that of torchops."""
    timed = dict.fromkeys(peer for row in rows for peer in row["us"])
    peers = [peer for peer in timed if peer not in ("torchops", "floor")]
    lines = [["Workload", "µs", "× floor", *peers, "Held"]]
    for row in rows:
        us, held = row["us"], row["held_bytes"]
        lines.append(
            [
                row["workload"],
                f"{us['torchops']:.1f}",
                f"{us['torchops'] / us['floor']:.2f}" if "floor" in us else "",
                *(f"{us[peer] / us['torchops']:.2f}" if peer in us else "" for peer in peers),
                f"{held['torchops'] / held['eager']:.2f}" if held["eager"] else "",
            ]
        )
    return _markdown(lines)


def report(rows: list[Row]) -> None:
    for setting, group in itertools.groupby(rows, lambda row: row["setting"]):
        run = list(group)
        print(f"\n{setting}")
        for suite, part in itertools.groupby(run, lambda row: row["suite"]):
            print(f"\n{suite}\n\n{_table(list(part))}")
        if lines := list(verdicts(run)):
            print(f"\n{_markdown([['Target', 'Time over', 'Limit', 'Worst', ''], *lines])}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m bench.report", description=__doc__)
    parser.add_argument("rows", type=Path)
    report(read(parser.parse_args().rows))
