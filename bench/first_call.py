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
from bench.report import report
from bench.rows import Recorder, add_out_argument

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
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    add_out_argument(parser)
    parser.add_argument("--peer", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.peer:
        print(first_call(arguments.workload, arguments.peer, arguments.device))
        return

    workload, device = arguments.workload, arguments.device
    recorder = Recorder(arguments.out, device)
    peers = ["torchops"] if arguments.no_compile else PEERS[workload]
    with tempfile.TemporaryDirectory() as root:
        folders = {peer: tempfile.mkdtemp(dir=root) for peer in peers}
        for caches in ("empty", "warm"):
            seconds = {p: in_new_process(workload, p, device, folders[p]) for p in peers}
            recorder.add("first_call", f"{workload}, {caches} caches", seconds)
    report(recorder.rows)


if __name__ == "__main__":
    main()
