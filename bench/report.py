"""Prints raw rows and the targets that they bear on, or writes the docs' tables."""

import argparse
from pathlib import Path

from bench import page, step_tables, tables, targets
from bench.rows import Row, by_setting, by_suite, describe_run, read


def _suite_tables(suite: str, rows: list[Row]) -> list[str]:
    if suite == "steps":
        tabled = [*step_tables.in_full(rows, aligned=True), step_tables.targets(rows, aligned=True)]
        return ["Here, a speed-up is over eager, and a peak is a share of eager's.", *tabled]
    lines = [tables.op_line(row["workload"], [row]) for row in rows]
    return [tables.markdown(tables.OPS_HEADER, lines, aligned=True)]


def report(rows: list[Row]) -> None:
    print("\nA ratio is the other's time, or bytes, over torchops'. Higher is better.")
    for run in by_setting(rows):
        print(f"\n{describe_run(run)}")
        for suite, part in by_suite(run).items():
            print(f"\n{suite}", *_suite_tables(suite, part), sep="\n\n")
        lines = [
            [*target.cells, verdict]
            for target in targets.TARGETS
            if (verdict := targets.verdict(target, run))
        ]
        if lines:
            print(f"\n{tables.markdown([*targets.HEADER, 'Lowest'], lines, aligned=True)}")


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.report", description=__doc__)
    task = parser.add_mutually_exclusive_group(required=True)
    task.add_argument("rows", nargs="?", type=Path, help="a file that a benchmark's --out wrote")
    task.add_argument("--page", action="store_true", help="rewrite the pages from bench/results")
    arguments = parser.parse_args()
    if arguments.page:
        page.rewrite()
    else:
        report(read(arguments.rows))


if __name__ == "__main__":
    main()
