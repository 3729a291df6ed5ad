import argparse
import importlib.metadata
import json
import sys
from pathlib import Path

import torch

import bench
from bench import timing
from bench.measure import measure
from bench.peers import HAS_LIGER
from bench.report import report
from bench.suites import SUITES, WITHOUT_COMPILE


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench", description=bench.__doc__)
    parser.add_argument(
        "words", nargs="*", help="run only the rows whose names have all of these words"
    )
    parser.add_argument(
        "--device", choices=SUITES, default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument(
        "--suites",
        nargs="+",
        choices=dict.fromkeys(suite for suites in SUITES.values() for suite in suites),
        help="by default all but the sweep",
    )
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument(
        "--default-malloc", action="store_true", help="let glibc give freed memory back"
    )
    parser.add_argument("--small-pages", action="store_true", help="forbid huge pages")
    parser.add_argument(
        "--out", type=Path, default=Path("bench-results.jsonl"), help="raw rows are appended here"
    )
    arguments = parser.parse_args()

    suites = SUITES[arguments.device]
    chosen = arguments.suites or suites.keys() - {"sweep"}
    known = [(suite, row) for suite in suites if suite in chosen for row in suites[suite]]
    words = set(" ".join(arguments.words).split())
    arguments.rows = [(suite, row) for suite, row in known if words <= set(row.name.split())]
    if not arguments.rows:
        parser.error(
            "no row has those words. The rows are:\n" + "\n".join(w.name for _, w in known)
        )
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and torch sees none")
    return arguments


def setting(arguments: argparse.Namespace) -> str:
    parts = [f"torch {torch.__version__}"]
    if arguments.device == "cuda":
        liger = f"Liger {importlib.metadata.version('liger-kernel')}" if HAS_LIGER else "no Liger"
        parts = [torch.cuda.get_device_name(), *parts, f"cuDNN {torch.backends.cudnn.version()}"]
        return ", ".join([*parts, liger])
    parts = [torch.backends.cpu.get_cpu_capability(), f"{torch.get_num_threads()} threads", *parts]
    parts += ["default malloc"] * arguments.default_malloc + ["small pages"] * arguments.small_pages
    return ", ".join(parts)


def main() -> None:
    arguments = parse_arguments()
    if not arguments.default_malloc:
        timing.reuse_freed_memory()
    if arguments.small_pages:
        timing.forbid_huge_pages()
    run, rows = {"device": arguments.device, "setting": setting(arguments)}, []
    with arguments.out.open("a") as raw:
        for number, (suite, workload) in enumerate(arguments.rows, 1):
            print(f"[{number}/{len(arguments.rows)}] {workload.name}", file=sys.stderr)
            with_compile = not arguments.no_compile and suite not in WITHOUT_COMPILE
            us, held = measure(workload, arguments.device, with_compile=with_compile)
            row = {"suite": suite, "workload": workload.name, "bytes": workload.fewest_bytes}
            rows.append({**row, "us": us, "held_bytes": held, **run})
            print(json.dumps(rows[-1]), file=raw, flush=True)
    report(rows)


if __name__ == "__main__":
    main()
