"""The tables of whole training steps, and their targets. A speed-up is over eager PyTorch."""

import statistics
from collections.abc import Callable, Iterator

from bench.rows import Row, ratio
from bench.tables import Line, as_ratio, as_time, markdown

# On a GPU: the least speed-up in GPU time, and the most peak memory as a share of eager's.
TARGETS = {
    "ResNet-50": (1.45, 1.0),
    "EfficientNet-B0": (1.45, 0.7),
    "Diffusion U-Net": (2.0, 0.6),
    "ConvNeXt-T": (1.45, 0.95),
    "VGG-16": (1.2, 1.0),
    "ViT-B/16": (1.22, 1.0),
    "DiT": (1.38, 0.85),
    "Llama": (1.40, 0.72),
    "Qwen3": (2.1, 0.55),
    "GPT-2": (1.7, 0.55),
    "BERT": (1.15, 0.9),
}
MEAN_TARGET, CPU_TARGET, COLD_SECONDS, WARM_SECONDS = 1.52, 1.1, 8, 1.5
Figure = Callable[[Row], float | None]


def speed_up(key: str, of: str = "torchops") -> Figure:
    return lambda row: ratio(row.get(key, {}), "eager", of)


def peak(of: str = "torchops") -> Figure:
    return lambda row: ratio(row.get("peak_bytes", {}), of, "eager")


def mean(figure: Figure, rows: list[Row]) -> float | None:
    """The geometric mean, if every row has the figure."""
    values = [value for row in rows if (value := figure(row))]
    return statistics.geometric_mean(values) if values and len(values) == len(rows) else None


def in_order(rows: list[Row]) -> list[Row]:
    order = {name: i for i, name in enumerate(TARGETS)}
    return sorted(rows, key=lambda row: order.get(row["workload"], len(order)))


def _wait(of: str) -> Callable[[Row], str]:
    def text(row: Row) -> str:
        us = row["first_step_us"].get(of)  # a difference, which noise can make negative
        return "" if us is None else f"{max(us, 0) / 1e6:.1f} s"

    return text


def _table(
    rows: list[Row],
    before: dict[str, Callable[[Row], str]],
    ratios: dict[str, Figure],
    after: dict[str, Callable[[Row], str]],
    aligned: bool = False,
) -> str:
    """Columns of ratios, with their means, between columns of text."""
    lines = [
        [
            row["workload"],
            *(text(row) for text in before.values()),
            *(as_ratio(figure(row)) for figure in ratios.values()),
            *(text(row) for text in after.values()),
        ]
        for row in in_order(rows)
    ]
    means = [as_ratio(mean(figure, rows)) for figure in ratios.values()]
    if any(means) and len(rows) > 1:
        lines.append(["Geometric mean", *[""] * len(before), *means, *[""] * len(after)])
    return markdown(["Model", *before, *ratios, *after], lines, aligned=aligned)


def summary(rows: list[Row]) -> str:
    """The README's table."""
    ratios = {
        "GPU time: `fuse`": speed_up("busy_us"),
        "compile": speed_up("busy_us", "compile"),
        "Wall time: `fuse`": speed_up("us"),
        "compile ": speed_up("us", "compile"),
        "Peak memory: `fuse`": peak(),
        "compile  ": peak("compile"),
    }
    waits = {"First step: `fuse`": _wait("torchops"), "compile   ": _wait("compile")}
    return _table(rows, {}, ratios, waits)


def in_full(rows: list[Row], aligned: bool = False) -> Iterator[str]:
    """One table of speed, and one of memory and waits."""
    keys = {"GPU time": "busy_us", "Wall": "us", "In a row": "in_a_row_us"}
    speeds = {"Batch 2": speed_up("batch_2_us"), "Wall: a stock copy": speed_up("us", "copy")}
    for title, key in reversed(keys.items()):
        speeds = {title: speed_up(key), f"{title}: compile": speed_up(key, "compile"), **speeds}
    sizes: dict[str, Callable[[Row], str]] = {
        "Sizes": lambda row: row["sizes"],
        "Eager": lambda row: as_time(row["us"]["eager"]),
        "Eager, GPU time": lambda row: as_time(row.get("busy_us", {}).get("eager")),
    }
    yield _table(rows, sizes, speeds, {}, aligned)
    others = {
        "Peak": peak(),
        "Peak: compile": peak("compile"),
        "`recompute`: peak": peak("recompute"),
        "`recompute`: GPU time": speed_up("busy_us", "recompute"),
        "Liger: peak": peak("Liger"),
        "Liger: GPU time": speed_up("busy_us", "Liger"),
        "Liger: wall": speed_up("us", "Liger"),
    }
    waits = {"First step": "torchops", "Cached": "warm", "First step: compile": "compile"}
    yield _table(rows, {}, others, {title: _wait(of) for title, of in waits.items()}, aligned)


def _verdict(rows: list[Row], figure: Figure, is_met: Callable[[Row, float], bool]) -> str:
    found = [(row, value) for row in in_order(rows) if (value := figure(row)) is not None]
    missed = [f"{row['workload']} {value:.3f}" for row, value in found if not is_met(row, value)]
    return f"**missed**: {', '.join(missed)}" if missed else "met" if found else "not measured"


def targets(rows: list[Row], aligned: bool = False) -> str:
    """For the rows of one run on a GPU, and of one on a CPU."""
    gpu, cpu = ([row for row in rows if row["device"] == each] for each in ("cuda", "cpu"))
    known = [row for row in gpu if row["workload"] in TARGETS]

    def at_least(rows: list[Row], key: str, least: float) -> str:
        return _verdict(rows, speed_up(key), lambda row, value: value >= least)

    def waits(of: str, most: float) -> str:
        return _verdict(gpu, lambda row: row["first_step_us"][of] / 1e6, lambda _, s: s <= most)

    average = mean(speed_up("busy_us"), known) if len(known) == len(TARGETS) else None
    gains = [row for row in cpu if row["workload"] in ("EfficientNet-B0", "Llama")]
    lines: list[Line] = [
        [
            "GPU time, each model's own target",
            _verdict(known, speed_up("busy_us"), lambda r, x: x >= TARGETS[r["workload"]][0]),
        ],
        [
            f"GPU time, geometric mean at least {MEAN_TARGET}",
            ("met" if average >= MEAN_TARGET else "**missed**") if average else "not measured",
        ],
        [
            "Peak memory, each model's own target",
            _verdict(known, peak(), lambda r, x: round(x, 3) <= TARGETS[r["workload"]][1]),
        ],
        ["Wall time no more than eager's", at_least(gpu, "us", 1)],
        ["The same, with steps in a row", at_least(gpu, "in_a_row_us", 1)],
        ["The same, at batch 2", at_least(gpu, "batch_2_us", 1)],
        [f"First step within {COLD_SECONDS} s", waits("torchops", COLD_SECONDS)],
        [f"Within {WARM_SECONDS} s, with kernels cached", waits("warm", WARM_SECONDS)],
        [
            f"CPU: EfficientNet and Llama gain {CPU_TARGET}×",
            at_least(gains, "us", CPU_TARGET),
        ],
        ["CPU: no model loses", at_least(cpu, "us", 1)],
    ]
    lines = [line for line in lines if line[1] != "not measured" or not aligned]
    return markdown(["Target", "Outcome"], lines, aligned=aligned)
