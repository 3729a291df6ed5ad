"""Times a first forward and backward, each peer in a new process with caches of its own."""

import argparse
import functools
import os
import subprocess
import sys
import tempfile
import time

import torch
import torch.nn.functional as F

import torchops
from bench.formulas import snake

# By workload, then by peer: what makes the function of x and of one value per channel.
PEERS = {
    "snake": {
        "torchops": lambda: torchops.elementwise(snake),
        "compile": lambda: torch.compile(snake),
    },
    "bias+gelu": {
        "torchops": lambda: functools.partial(torchops.bias_act, act="gelu"),
        "compile": lambda: torch.compile(lambda x, bias: F.gelu(x + bias)),
    },
}
CACHES = ("TORCHOPS_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")


def first_call(workload: str, peer: str, device: str) -> float:
    """Seconds, not counting `import torch` or the start of the device."""
    x = torch.randn(8, 512, 4096, device=device, dtype=torch.bfloat16, requires_grad=True)
    shape = (512, 1) if workload == "snake" else (4096,)
    alpha = torch.ones(shape, device=device, dtype=torch.bfloat16, requires_grad=True)
    (x * alpha).sum().backward()
    start = time.perf_counter()
    PEERS[workload][peer]()(x, alpha).sum().backward()
    alpha.grad.cpu()
    return time.perf_counter() - start


def in_new_process(workload: str, peer: str, device: str, folder: str) -> float:
    # Inductor keeps its precompiled headers under TMPDIR.
    environment = {**os.environ, "TMPDIR": folder, **{name: f"{folder}/{name}" for name in CACHES}}
    command = [sys.executable, "-m", __spec__.name, workload, "--device", device, "--peer", peer]
    return float(subprocess.check_output(command, env=environment))


def main() -> None:
    parser = argparse.ArgumentParser(f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument("workload", nargs="?", choices=PEERS, default="snake")
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=("cpu", "cuda"), default=default)
    parser.add_argument("--peer", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.peer:
        print(first_call(arguments.workload, arguments.peer, arguments.device))
        return

    seconds = {}
    for peer in PEERS[arguments.workload]:
        with tempfile.TemporaryDirectory() as folder:
            seconds[peer] = [
                in_new_process(arguments.workload, peer, arguments.device, folder) for _ in range(2)
            ]
    print("| Caches | torchops, s | torch.compile, s | Speed-up |\n|---|--:|--:|--:|")
    for caches, ours, theirs in zip(("empty", "warm"), *seconds.values(), strict=True):
        print(f"| {arguments.device}, {caches} | {ours:.2f} | {theirs:.2f} | {theirs / ours:.1f} |")


if __name__ == "__main__":
    main()
