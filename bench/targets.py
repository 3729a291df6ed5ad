"""The speed that torchops aims for, and whether a run reached it."""

import statistics
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from bench.suites import AWKWARD

Row = dict[str, Any]


class Target(NamedTuple):
    device: str
    suite: str
    text: str
    # torchops' time is at most `limit` times that of the fastest of `peers`; of any, if empty.
    peers: tuple[str, ...]
    limit: float
    applies: Callable[[str], bool] = lambda name: True
    on_average: bool = False


def _is_awkward(name: str) -> bool:
    return any(name == row.name for row in AWKWARD)


_STOCK = ("eager", "compile")
TARGETS = [
    Target("cuda", "main", "Each plain row", ("floor",), 1.15, lambda name: not _is_awkward(name)),
    Target("cuda", "main", "Small planes, odd width, snake", ("floor",), 1.3, _is_awkward),
    Target("cuda", "main", "Each row", (), 1.03),
    Target("cuda", "main", "Geometric mean", ("compile",), 1 / 1.2, on_average=True),
    Target("cuda", "main", "Geometric mean", ("eager",), 1 / 1.8, on_average=True),
    Target("cuda", "near", "Each nearby shape", ("eager",), 1.03),
    Target("cuda", "functions", "Each function, with a bias or a gate", ("floor",), 1.2),
    Target("cuda", "packed", "Each packed gate", ("floor",), 1.2),
    Target("cuda", "dtypes", "float64 and mixed dtypes", ("eager",), 1.0),
    Target("cpu", "main", "bias + relu", _STOCK, 1 / 1.7, lambda name: "relu" in name),
    Target("cpu", "main", "bias + gelu, both forms", _STOCK, 1 / 2, lambda name: "gelu" in name),
    Target("cpu", "lone", "Each lone activation", ("eager",), 1.05),
]
for _device in ("cuda", "cpu"):
    TARGETS += [
        Target(_device, "small", "Small fused calls", ("eager",), 0.85, lambda n: "nn." not in n),
        Target(_device, "small", "A small `nn.ReLU`", ("eager",), 1.4, lambda n: "nn." in n),
    ]


def _ratio(us: dict[str, float], peers: tuple[str, ...]) -> float | None:
    times = [us[peer] for peer in peers or us.keys() - {"torchops", "floor"} if peer in us]
    return us["torchops"] / min(times) if times else None


def verdicts(rows: list[Row]) -> Iterator[list[str]]:
    """For each target that these rows bear on: it, its limit, the worst ratio, and the misses."""
    for target in TARGETS:
        ratios = {
            row["workload"]: ratio
            for row in rows
            if (row["device"], row["suite"]) == target[:2] and target.applies(row["workload"])
            if (ratio := _ratio(row["us"], target.peers)) is not None
        }
        if not ratios:
            continue
        worst = max(ratios.values())
        missed = sum(ratio > target.limit for ratio in ratios.values())
        verdict = f"missed in {missed} of {len(ratios)}" if missed else "met"
        if target.on_average:
            worst = statistics.geometric_mean(ratios.values())
            verdict = "missed" if worst > target.limit else "met"
        against = " or ".join(target.peers) or "any peer"
        yield [target.text, against, f"{target.limit:.3f}", f"{worst:.3f}", verdict]
