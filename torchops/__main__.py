"""`python -m torchops` prints what was built and what is in use."""

import importlib.metadata
import platform

import torch

from torchops._native import REBUILD, build, folder, instruction_set


def _cuda() -> str:
    cuda = build["cuda"]
    if "missing" in cuda:
        return f"not built, because {cuda['missing']}. Once that is mended: {REBUILD}"
    return f"toolkit {cuda['toolkit']}, architectures {cuda['architectures']}"


def main() -> None:
    gpus = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
    lines = {
        "torchops": f"{importlib.metadata.version('torchops')} in {folder}",
        "torch": build["torch"],
        "Python": platform.python_version(),
        "CPU": f"{instruction_set} in use; built: {', '.join(build['instruction_sets'])}",
        "CUDA": _cuda(),
        "GPUs": ", ".join(f"{gpu.name} ({gpu.major}.{gpu.minor})" for gpu in gpus) or "none",
    }
    for label, text in lines.items():
        print(f"{label:<9}{text}")


if __name__ == "__main__":
    main()
