import argparse
import json
import sys
from pathlib import Path
from typing import Any

import torch

import bench
from bench import timing
from bench.measure import measure
from bench.workloads import WORKLOADS


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench", description=bench.__doc__)
    parser.add_argument(
        "words", nargs="*", help="run only the rows whose names have all of these words"
    )
    parser.add_argument(
        "--device", choices=WORKLOADS, default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument(
        "--default-malloc", action="store_true", help="let glibc give freed memory back"
    )
    parser.add_argument(
        "--out", type=Path, default=Path("bench-results.jsonl"), help="raw rows are appended here"
    )
    arguments = parser.parse_args()

    known = WORKLOADS[arguments.device]
    words = set(" ".join(arguments.words).split())
    arguments.workloads = [row for row in known if words <= set(row.name.split())]
    if not arguments.workloads:
        parser.error("no row has those words. The rows are:\n" + "\n".join(w.name for w in known))
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and torch sees none")
    return arguments


def hardware(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    return f"CPU, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"


def table(rows: list[dict[str, Any]]) -> str:
    """In Markdown. A peer's time over torchops' is its speed-up."""
    lines = [["Workload", "µs", "× floor", "Speed-up: eager", "Speed-up: compile", "Held, × eager"]]
    with_built_in = any("built_in" in row["us"] for row in rows)
    lines[0] += ["× built-in"] * with_built_in
    for row in rows:
        us, held = row["us"], row["held_bytes"]
        lines.append(
            [
                row["workload"],
                f"{us['torchops']:.1f}",
                f"{us['torchops'] / us['floor']:.2f}" if "floor" in us else "",
                *(f"{us[p] / us['torchops']:.2f}" if p in us else "" for p in ("eager", "compile")),
                f"{held['torchops'] / held['eager']:.2f}" if held["eager"] else "",
            ]
        )
        if with_built_in:
            lines[-1].append(f"{us['torchops'] / us['built_in']:.2f}" if "built_in" in us else "")
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    cells = ([name.ljust(widths[0]), *map(str.rjust, rest, widths[1:])] for name, *rest in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def main() -> None:
    arguments = parse_arguments()
    if not arguments.default_malloc:
        timing.reuse_freed_memory()
    setting = {
        "hardware": hardware(arguments.device),
        "torch": torch.__version__,
        "default_malloc": arguments.default_malloc,
    }
    rows = []
    with arguments.out.open("a") as raw:
        for number, workload in enumerate(arguments.workloads, 1):
            print(f"[{number}/{len(arguments.workloads)}] {workload.name}", file=sys.stderr)
            us, held = measure(workload, arguments.device, with_compile=not arguments.no_compile)
            rows.append({"workload": workload.name, "us": us, "held_bytes": held, **setting})
            print(json.dumps(rows[-1]), file=raw, flush=True)
    print(f"\n{setting['hardware']}; torch {setting['torch']}; forward plus backward\n")
    print(table(rows))


if __name__ == "__main__":
    main()
