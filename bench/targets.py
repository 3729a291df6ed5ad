"""The speed that torchops aims for, and whether a run reached it."""

import statistics
from collections.abc import Callable
from typing import NamedTuple

from bench.rows import Row, ratio
from bench.suites import AWKWARD

HEADER = ["Target", "Against", "At least"]


class Target(NamedTuple):
    device: str
    suite: str
    text: str
    # The ratio to the fastest of `peers` is at least `least`. No peers means all that were timed.
    peers: tuple[str, ...]
    least: float
    applies: Callable[[str], bool] = lambda name: True
    on_average: bool = False

    @property
    def cells(self) -> tuple[str, str, str]:
        """The target in a table, under HEADER."""
        return self.text, " or ".join(self.peers) or "any peer", f"{self.least:.3f}"


def _is_awkward(name: str) -> bool:
    return any(name == row.name for row in AWKWARD)


def _is_plain(name: str) -> bool:
    return not _is_awkward(name)


def _is_module(name: str) -> bool:
    return "nn." in name


def _is_function(name: str) -> bool:
    return not _is_module(name)


def _is_lone(name: str) -> bool:
    return name.startswith("lone")


def _is_joined(name: str) -> bool:
    return not _is_lone(name)


def _is_cell(name: str) -> bool:
    return "swiglu" not in name


_STOCK = ("eager", "compile")
TARGETS = [
    Target("cuda", "main", "Each plain row", ("floor",), 1 / 1.15, _is_plain),
    Target("cuda", "main", "Small planes, odd width, snake", ("floor",), 1 / 1.3, _is_awkward),
    Target("cuda", "main", "Each row", (), 1 / 1.03),
    Target("cuda", "main", "Geometric mean", ("compile",), 1.2, on_average=True),
    Target("cuda", "main", "Geometric mean", ("eager",), 1.8, on_average=True),
    Target("cuda", "near", "Each nearby shape", ("eager",), 1 / 1.03),
    Target("cuda", "norms", "Each batch or group norm", ("floor",), 1 / 1.2),
    Target("cuda", "norms", "Each batch or group norm", (), 1 / 1.03),
    Target(
        "cuda",
        "norms",
        "Norms, geometric mean",
        ("compile",),
        1.25,
        lambda name: "bfloat16" in name,
        on_average=True,
    ),
    Target("cuda", "near_norms", "Each nearby shape of a norm", ("eager",), 1.0),
    Target("cuda", "transformer", "Each row norm, rotary or loss", ("floor",), 1 / 1.15),
    Target("cuda", "transformer", "Each row norm, rotary or loss", (), 1 / 1.03),
    Target("cuda", "transformer", "Those, geometric mean", ("compile",), 1.25, on_average=True),
    Target("cuda", "near_transformer", "Each nearby shape of those", ("eager",), 1.0),
    Target("cuda", "functions", "Each function, with a bias or a gate", ("floor",), 1 / 1.2),
    Target("cuda", "packed", "Each packed gate", ("floor",), 1 / 1.2),
    Target("cuda", "dtypes", "float64 and mixed dtypes", ("eager",), 1.0),
    Target("cuda", "layers", "LSTM cell, adaLN, focal loss", ("floor",), 1 / 1.25, _is_cell),
    Target("cuda", "layers", "LSTM cell, adaLN, focal loss", ("compile",), 1 / 1.03, _is_cell),
    Target("cuda", "optimizers", "AdamW on a GPU", ("fused",), 1 / 1.1),
    Target("cuda", "optimizers", "Lion", ("foreach",), 2.0, lambda name: "Lion" in name),
    Target("cpu", "optimizers", "AdamW on a CPU", ("fused",), 1 / 1.2),
    Target("cpu", "main", "bias + relu", _STOCK, 1.7, lambda name: "relu" in name),
    Target("cpu", "main", "bias + gelu, both forms", _STOCK, 2.0, lambda name: "gelu" in name),
    Target("cpu", "lone", "Each lone activation", ("eager",), 1 / 1.05),
    Target("cpu", "cpu_norms", "Each norm with its activation", ("eager",), 1.3, _is_joined),
    Target("cpu", "cpu_norms", "Each lone norm", ("eager",), 1 / 1.05, _is_lone),
    Target(
        "cpu", "cpu_transformer", "Each fused step of a transformer", ("eager",), 1.3, _is_joined
    ),
    Target("cpu", "cpu_transformer", "Each lone row norm or loss", ("eager",), 1 / 1.05, _is_lone),
]
for _device in ("cuda", "cpu"):
    TARGETS += [
        Target(_device, "small", "Small fused calls", ("eager",), 1 / 0.85, _is_function),
        Target(_device, "small", "A small `nn.ReLU`", ("eager",), 1 / 1.4, _is_module),
        Target(_device, "small_norms", "Small fused norms", ("eager",), 1 / 0.9, _is_joined),
        Target(_device, "small_norms", "Small lone norms", ("eager",), 1 / 1.2, _is_lone),
        Target(
            _device,
            "small_transformer",
            "Small fused steps of a transformer",
            ("eager",),
            1 / 0.9,
            _is_joined,
        ),
        Target(
            _device,
            "small_transformer",
            "Small lone row norms and losses",
            ("eager",),
            1 / 1.2,
            _is_lone,
        ),
    ]


def _ratio_to_fastest(us: dict[str, float], peers: tuple[str, ...]) -> float | None:
    ratios = (ratio(us, peer) for peer in peers or us.keys() - {"torchops", "floor"})
    return min(filter(None, ratios), default=None)


def verdict(target: Target, rows: list[Row]) -> str | None:
    """The lowest ratio, or the mean, and whether it meets the target. None if no row is covered."""
    times = [
        row["us"]
        for row in rows
        if (row["device"], row["suite"]) == target[:2] and target.applies(row["workload"])
    ]
    ratios = [value for us in times if (value := _ratio_to_fastest(us, target.peers))]
    if not ratios:
        return None
    if target.on_average:
        figure = statistics.geometric_mean(ratios)
        outcome = "**missed**" if figure < target.least else "met"
    else:
        figure = min(ratios)
        missed = sum(value < target.least for value in ratios)
        outcome = f"**missed** in {missed} of {len(ratios)}" if missed else "met"
    untimed = [peer for peer in target.peers or _STOCK if not any(peer in us for us in times)]
    return ", ".join([f"{figure:.3f}", outcome, *(f"{peer} not timed" for peer in untimed)])
