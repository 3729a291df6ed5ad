"""The rows that are timed on each device, by suite."""

from dataclasses import replace

from torch import bfloat16, float32, float64

from bench import norms, transformer
from bench.formulas import Formula, clamped_swiglu, film, gelu_tanh, snake, xielu
from bench.functions import OTHERS, STOCK
from bench.layers import layers
from bench.workloads import Workload

MATRIX, IMAGES, AUDIO = (16384, 4096), (64, 256, 56, 56), (32, 512, 4096)
SQUARE, LARGE_SQUARE = (1024, 1024), (4096, 4096)
PLANES, LARGE_PLANES = (4, 64, 64, 64), (16, 256, 64, 64)

GPU_ROWS = [
    *(Workload(act, MATRIX) for act in ("relu", "gelu_tanh", "gelu")),
    *(Workload(act, MATRIX, float32) for act in ("relu", "gelu")),
    Workload("identity", MATRIX),
    *(Workload(act, MATRIX, bias=False) for act in ("relu", "gelu", "silu", "mish")),
    Workload("relu", IMAGES),
    Workload("relu", IMAGES, channels_last=True),
    Workload("prelu", IMAGES, bias=False),
    Workload("relu", IMAGES, bias=False, residual=True, channels_last=True),
    Workload("silu", (8192, 14336), bias=False, gated=True),
]
AWKWARD = [
    Workload("relu", (2048, 512, 7, 7)),
    Workload("gelu", (16384, 4099)),
    Formula(snake, AUDIO, ((512, 1),)),
]

# Most are of about 16 MiB, where the cache leaves a kernel's own instructions no place to hide.
_MATRICES = [(1, 2**23), (4, 2**21), (64, 2**17), (2048, 4096), (2048, 4099), (11000, 768)]
_MATRICES += [(65536, 128), (65536, 129), (65536, 4096), (2**17, 64), (3_000_000, 3)]
_IMAGES = [(64, 3, 224, 224), (32, 64, 64, 64), (11, 64, 111, 111), (1, 64, 384, 384)]
_IMAGES += [(168, 256, 14, 14), (2048, 512, 3, 3)]
_UNBIASED = [
    *(Workload(act, (), bias=False) for act in ("relu", "gelu", "silu", "mish")),
    Workload("relu", (), bias=False, residual=True),
    Workload("silu", (), bias=False, gated=True),
]
NEAR = [
    *(Workload(act, shape) for act in ("relu", "gelu", "identity") for shape in _MATRICES),
    *(Workload(act, (2048, 4096), offset=1) for act in ("relu", "gelu", "identity")),
    *(Workload("gelu", shape, float32) for shape in ((1, 2**22), (1024, 4099), (65536, 64))),
    *(
        Workload(act, shape, bias=act == "relu", channels_last=last)
        for act in ("relu", "prelu")
        for shape in _IMAGES
        for last in (False, True)
    ),
    *(
        replace(row, shape=shape, offset=offset)
        for row in _UNBIASED
        for shape, offset in (((2048, 4099), 0), ((2048, 4096), 1), ((4096, 4096), 0))
    ),
    *(Formula(snake, shape, ((shape[1], 1),)) for shape in ((32, 64, 4099), (64, 3, 44100))),
]

_CATALOGUE = [act for act in STOCK if act != "prelu"]
FUNCTIONS = [
    *(Workload(act, MATRIX) for act in _CATALOGUE),
    *(Workload(act, MATRIX, bias=False, gated=True) for act in _CATALOGUE),
]
# The second half starts 0, 8, 4 and 2 bytes past a multiple of 16.
PACKED = [
    Workload(act, (2**26 // width, width), dtype, bias=False, gated=True, packed=True)
    for act, dtype, widths in (
        ("silu", bfloat16, (4096, 4100, 2730, 1365, 341, 11009)),
        ("gelu", bfloat16, (2731,)),
        ("silu", float32, (2731,)),
    )
    for width in widths
]
DTYPES = [
    *(Workload(act, LARGE_SQUARE, float64) for act in ("relu", "gelu", "gelu_tanh", "tanh")),
    *(Workload(act, LARGE_SQUARE, float64, bias=False) for act in ("relu", "gelu", "silu")),
    Workload("relu", (16, 256, 56, 56), float64),
    Workload("silu", LARGE_SQUARE, float64, bias=False, gated=True),
    Workload("relu", MATRIX, bias=False, residual=True, other_dtype=float32),
    Workload("gelu", MATRIX, residual=True, other_dtype=float32),
    Workload("silu", MATRIX, bias=False, gated=True, other_dtype=float32),
]

SMALL = [
    Workload("gelu", (64, 256), float32, chain=20),
    Workload("relu", (64, 256), float32, chain=20),
    Workload("silu", (64, 256), float32, bias=False, gated=True, chain=20),
    Formula(snake, (4, 64, 64), ((64, 1),), float32, chain=20),
    Workload("relu", (64, 256), float32, bias=False, chain=20, module="ReLU"),
]


def _sweep(largest: int, *rows: Workload) -> list[Workload]:
    heights = [step * 10**power for power in range(10) for step in (1, 3)]
    return [replace(row, shape=(h, 1000)) for row in rows for h in heights if h * 1000 <= largest]


SUITES: dict[str, dict[str, list[Workload | Formula | norms.Norm | transformer.Step]]] = {
    "cuda": {
        "main": [*GPU_ROWS, *AWKWARD],
        "near": NEAR,
        "small": SMALL,
        "norms": [*norms.ON_GPU],
        "near_norms": [*norms.NEAR_ON_GPU],
        "transformer": [*transformer.ON_GPU],
        "near_transformer": [*transformer.NEAR_ON_GPU],
        "small_transformer": [*transformer.SMALL],
        "small_norms": [*norms.SMALL],
        "functions": FUNCTIONS,
        "packed": PACKED,
        "dtypes": DTYPES,
        "more": [
            Workload("relu", (64, 16, 56, 56, 16), blocked=True),
            *(Workload(act, MATRIX, bias=False) for act in OTHERS.split()),
        ],
        "formulas": [
            Formula(snake, AUDIO, ((512, 1),), float32),
            Formula(snake, AUDIO, ((512, 1),), float32_parameters=True),
            Formula(gelu_tanh, MATRIX, built_in="gelu_tanh"),
            Formula(xielu, MATRIX, ((1,), (1,))),
            Formula(clamped_swiglu, MATRIX, (MATRIX,)),
            Formula(film, (64, 1024, 1152), ((64, 1, 1152),) * 2),
            # A scale for each row, and a shift for each column.
            Formula(film, MATRIX, ((16384, 1), (4096,))),
        ],
        "layers": [*layers(8192, bfloat16), *layers(8192, float32)],
        "sweep": _sweep(
            10**9,
            Workload("gelu", ()),
            Workload("relu", (), bias=False),
            Workload("silu", (), bias=False, gated=True),
        ),
    },
    "cpu": {
        "main": [
            Workload(act, shape, dtype)
            for act in ("relu", "gelu", "gelu_tanh")
            for shape in (SQUARE, LARGE_SQUARE, PLANES, LARGE_PLANES)
            for dtype in (float32, bfloat16)
        ],
        "lone": [
            Workload(act, shape, dtype, bias=False)
            for act in f"relu prelu gelu gelu_tanh silu mish {OTHERS}".split()
            for shape in (SQUARE, LARGE_SQUARE)
            for dtype in (float32, bfloat16)
        ],
        "small": SMALL,
        "cpu_norms": [*norms.ON_CPU],
        "cpu_transformer": [*transformer.ON_CPU],
        "small_transformer": [*transformer.SMALL],
        "small_norms": [*norms.SMALL],
        "more": [
            Workload("silu", SQUARE, float32, bias=False, gated=True),
            Workload("relu", PLANES, float32, bias=False, residual=True),
            Workload("relu", (4, 4, 64, 64, 16), float32, blocked=True),
        ],
        "formulas": [
            *(Formula(snake, (4, 64, 4096), ((64, 1),), dtype) for dtype in (float32, bfloat16)),
            Formula(gelu_tanh, SQUARE, dtype=float32, built_in="gelu_tanh"),
            Formula(xielu, SQUARE, ((1,), (1,)), float32),
            Formula(clamped_swiglu, SQUARE, (SQUARE,), float32),
            Formula(film, (4, 256, 1152), ((4, 1, 1152),) * 2, float32),
            # A scale for each row, and a shift for each column.
            Formula(film, SQUARE, ((1024, 1), (1024,)), float32),
        ],
        "layers": [*layers(256, float32)],
        "sweep": _sweep(
            10**8, Workload("gelu", (), float32), Workload("relu", (), float32, bias=False)
        ),
    },
}
# No target of theirs is against torch.compile, and a compilation for each row would take long.
WITHOUT_COMPILE = ("near", "lone", "functions", "near_norms", "small_norms", "cpu_norms")
WITHOUT_COMPILE += ("near_transformer", "small_transformer", "cpu_transformer")
