"""Times `import torch`, and then `import torchops`, in new processes."""

import argparse
import compileall
import statistics
import subprocess
import sys

import torchops
from bench.report import report
from bench.rows import Recorder, add_out_argument

PROGRAM = """
from time import perf_counter
start = perf_counter()
import torch
middle = perf_counter()
import torchops
print(middle - start, perf_counter() - middle)
"""


def main() -> None:
    parser = argparse.ArgumentParser(f"python -m {__spec__.name}", description=__doc__)
    add_out_argument(parser)
    recorder = Recorder(parser.parse_args().out, "cpu")
    compileall.compile_dir(torchops.__path__[0], quiet=1)  # to bytecode, as pip does at an install
    runs = [subprocess.check_output([sys.executable, "-c", PROGRAM]).split() for _ in range(9)]
    theirs, ours = (statistics.median(map(float, column)) for column in zip(*runs, strict=True))
    recorder.add("import", "`import torchops`", {"torchops": ours, "`import torch`": theirs})
    report(recorder.rows)


if __name__ == "__main__":
    main()
