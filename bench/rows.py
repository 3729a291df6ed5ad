"""Raw results: the row that every benchmark records, and files with one row a line, as JSON.

A row has these keys. Times and sizes are dictionaries by peer: "torchops", "eager", and so on.

    suite, workload   What was measured.
    us                Times in microseconds.
    device            "cuda" or "cpu".
    setting           The processor, torch, and whatever else makes two runs differ.
    libraries         The versions of the peers' libraries.

Some rows also have `bytes` (the fewest that the step must move) and `saved_bytes`. A training step
adds `sizes`, `sites`, `gradient_error` and `first_step_us`, in which "warm" is torchops with its
cache filled. On a GPU it also has `busy_us`, `in_a_row_us`, `batch_2_us` and `peak_bytes`.
"""

import argparse
import importlib.metadata
import importlib.util
import json
import os
import platform
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

Row = dict[str, Any]


def add_out_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=Path, default=Path("bench-results.jsonl"), help="raw rows are appended here"
    )


def _setting(device: str) -> dict[str, str]:
    if device == "cuda":
        return {"processor": torch.cuda.get_device_name(), "torch": f"torch {torch.__version__}"}
    model = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    instructions = torch.backends.cpu.get_cpu_capability()
    setting = {
        "processor": model[1] if model else platform.machine(),
        "threads": f"{torch.get_num_threads()} threads",
        "instruction_set": "portable code" if instructions == "DEFAULT" else instructions,
        "torch": f"torch {torch.__version__}",
    }
    if os.environ.get("THP_MEM_ALLOC_ENABLE") == "1":
        setting["torch_pages"] = "huge pages for torch too"
    return setting


def _libraries(device: str, packages: Sequence[str]) -> dict[str, str]:
    installed = filter(importlib.util.find_spec, packages)
    versions = {package: importlib.metadata.version(package) for package in installed}
    return (
        {"cuDNN": str(torch.backends.cudnn.version())} | versions if device == "cuda" else versions
    )


class Recorder:
    """Appends the rows of one run to a file, each at once, so that a run cut short keeps them.

    `packages` are those whose versions matter, and `options` are added to the setting.
    """

    def __init__(
        self, path: Path, device: str, packages: Sequence[str] = (), **options: str
    ) -> None:
        path.open("a").close()  # a bad path fails here, before anything is measured
        self.path = path
        self.rows: list[Row] = []
        self.run = {
            "device": device,
            "setting": _setting(device) | options,
            "libraries": _libraries(device, packages),
        }

    def add(self, suite: str, workload: str, seconds: dict[str, float], **more: object) -> None:
        us = {peer: round(1e6 * time, 3) for peer, time in seconds.items()}
        self.rows.append({"suite": suite, "workload": workload, "us": us, **more, **self.run})
        with self.path.open("a") as file:
            print(json.dumps(self.rows[-1]), file=file)


def describe_setting(row: Row) -> str:
    return ", ".join(row["setting"].values())


def describe_run(rows: Sequence[Row]) -> str:
    """The setting of the first row, and the libraries of all."""
    libraries = dict.fromkeys(" ".join(pair) for row in rows for pair in row["libraries"].items())
    return ", ".join([describe_setting(rows[0]), *libraries])


def by_setting(rows: Iterable[Row]) -> list[list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(describe_setting(row), []).append(row)
    return list(groups.values())


def by_suite(rows: Iterable[Row]) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(row["suite"], []).append(row)
    return groups


def read(path: Path) -> list[Row]:
    """A file's rows. A workload measured again in the same setting replaces its earlier row."""
    rows = map(json.loads, path.read_text().splitlines())
    return list({(r["suite"], r["workload"], describe_setting(r)): r for r in rows}.values())


def ratio(figures: dict[str, float], peer: str, ours: str = "torchops") -> float | None:
    """A peer's time or size over that of torchops, so higher is better. None if either is absent.

    Every ratio that the benchmarks print comes from here.
    """
    return figures[peer] / figures[ours] if figures.get(peer) and figures.get(ours) else None
