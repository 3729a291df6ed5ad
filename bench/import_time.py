"""Times `import torch`, and then `import torchops`, in new processes."""

import statistics
import subprocess
import sys

PROGRAM = """
from time import perf_counter
start = perf_counter()
import torch
middle = perf_counter()
import torchops
print(middle - start, perf_counter() - middle)
"""


def main() -> None:
    runs = [subprocess.check_output([sys.executable, "-c", PROGRAM]).split() for _ in range(9)]
    theirs, ours = (statistics.median(map(float, column)) for column in zip(*runs, strict=True))
    print(f"torch {theirs:.3f} s, then torchops {ours:.3f} s: {ours / theirs:.1%} more")


if __name__ == "__main__":
    main()
