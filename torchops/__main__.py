"""`python -m torchops` prints what was built and what is in use."""

import platform

import torch

import torchops
from torchops._kernels import gpu, nvrtc
from torchops._native import build, folder, instruction_set


def _cuda() -> str:
    if torch.version.cuda is None:
        return "none, as this torch is not built for it"
    if reason := nvrtc.why_missing():
        return reason
    nvcc = build["nvcc"]
    compiler = "NVRTC {}.{} compiles".format(*nvrtc.version())
    if "missing" in nvcc:
        return f"{compiler} each kernel at its first use, because {nvcc['missing']}"
    return (
        f"toolkit {nvcc['toolkit']} built the common kernels for {nvcc['architectures']}, and "
        f"{compiler} any other at its first use"
    )


def _gpu(device: int) -> str:
    facts = torch.cuda.get_device_properties(device)
    return gpu.why_unsupported(device) or f"{facts.name} ({facts.major}.{facts.minor})"


def _gpus() -> str:
    if not (count := torch.cuda.device_count()):
        return "none"
    try:
        torch.cuda.init()
    except RuntimeError as error:  # as for a driver that is too old for torch
        return f"torch cannot use them: {str(error).partition('. ')[0]}"
    return "; ".join(map(_gpu, range(count)))


def main() -> None:
    lines = {
        "torchops": f"{torchops.__version__} in {folder}",
        "torch": build["torch"] + (f" ({build['notice']})" if build["notice"] else ""),
        "Python": platform.python_version(),
        "CPU": f"{instruction_set} in use; built: {', '.join(build['instruction_sets'])}",
        "CUDA": _cuda(),
        "GPUs": _gpus(),
    }
    for label, text in lines.items():
        print(f"{label:<9}{text}")


if __name__ == "__main__":
    main()
