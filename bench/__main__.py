import argparse
import sys

import torch

import bench
from bench import timing
from bench.measure import measure
from bench.report import report
from bench.rows import Recorder, add_out_argument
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
    add_out_argument(parser)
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


def main() -> None:
    arguments = parse_arguments()
    options = {}
    if arguments.default_malloc:
        options["malloc"] = "default malloc"
    else:
        timing.reuse_freed_memory()
    if arguments.small_pages:
        options["pages"] = "small pages"
        timing.forbid_huge_pages()
    packages = ["liger_kernel"] if arguments.device == "cuda" else []
    recorder = Recorder(arguments.out, arguments.device, packages, **options)
    for number, (suite, workload) in enumerate(arguments.rows, 1):
        print(f"[{number}/{len(arguments.rows)}] {workload.name}", file=sys.stderr)
        with_compile = not arguments.no_compile and suite not in WITHOUT_COMPILE
        seconds, saved = measure(workload, arguments.device, with_compile=with_compile)
        recorder.add(suite, workload.name, seconds, bytes=workload.fewest_bytes, saved_bytes=saved)
    report(recorder.rows)


if __name__ == "__main__":
    main()
