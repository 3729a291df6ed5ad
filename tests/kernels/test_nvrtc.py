"""Built-in programs and formulas compile for a GPU at run time, with no toolkit and no GPU."""

import ctypes
import re
import runpy

import pytest
import torch

import torchops
from tests.support.formula_operations import GROUPS, OPERATIONS, selector
from tests.support.published_formulas import PUBLISHED, X, check_formula, samples, snake
from torchops._elementwise.emit import ProgramSource, Request
from torchops._elementwise.graph import FLOATS
from torchops._elementwise.trace import Input, trace
from torchops._kernels import cache, gpu, nvrtc

pytestmark = pytest.mark.skipif(not torch.version.cuda, reason="NVRTC comes with torch for CUDA")

BUILT_IN = '#include "ops/activation/programs.h"\n#include "ops/binary/programs.h"\n'
BUILT_IN += '#include "ops/norm/programs.h"\n#include "ops/norm/finishers.h"\n'
# The kinds that take any program.
KINDS = [k for k in gpu.KINDS if k not in ("short_planes", "finish", "on_chip", "owned_rows")]


def check_compiles(kind, definitions, program, dtype, architecture="sm_90"):
    source = gpu.source(kind, definitions, program, FLOATS.index(dtype))
    symbol, _, code = nvrtc.compile(*source, architecture).partition(b"\0")
    assert f"{kind}_kernel".encode() in symbol
    assert symbol in code
    assert code.startswith(b"\x7fELF") == architecture.startswith("sm_")


def check_built_in(kind, program, dtype, architecture="sm_90"):
    check_compiles(kind, BUILT_IN + "using namespace torchops;", program, dtype, architecture)


def compile_both_passes(fn, dtypes, broadcast, loop, architecture="sm_90"):
    inputs = [Input(dtype, 1, requires_grad=dtype.is_floating_point) for dtype in dtypes]
    traced = trace("test", fn, lambda tensors, _: fn(*tensors), inputs, [], torch.device("cpu"))
    backward = (max(traced.gradients), 2 ** len(traced.inputs) - 1)
    for outputs, wanted in ((2 ** len(traced.outputs) - 1, 0), backward):
        program = ProgramSource(traced, Request(outputs, wanted), broadcast, on_gpu=True)
        check_compiles(loop, program.text, "Program", program.dtype, architecture)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_kernel(kind):
    check_built_in(kind, "Forward<Fixed<Silu>, Join::kGate>", torch.bfloat16)


@pytest.mark.parametrize(
    ("kind", "program", "dtype"),
    [
        ("finish", "FinishStatistics", torch.float64),
        ("finish", "FinishGradients", torch.float32),
        ("strided", "Moments", torch.float16),
        ("rows", "Moments", torch.float64),
        ("short_planes", "Normalize<Fixed<Relu>, true>", torch.bfloat16),
        ("short_planes", "GradientSums<ByMask<Relu::Slopes>>", torch.float32),
        ("on_chip", "Moments, FinishStatistics, Normalize<Fixed<Mish>, false>", torch.float64),
    ],
    ids=str,
)
def test_the_norms(kind, program, dtype):
    check_built_in(kind, program, dtype, "sm_75")


FUNCTIONS = re.findall(
    r"^TORCHOPS_REGISTER\((\w+)\)",
    "".join(header.read_text() for header in sorted(cache.INCLUDE.glob("functions/*.h"))),
    re.MULTILINE,
)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
def test_every_function(dtype):
    """A gate's backward with tensor parameters has the value and every derivative."""
    assert len(FUNCTIONS) > len(torchops.functions())
    steps = (f"Backward<Fixed<{name}>, Join::kGate, true>::apply(f);" for name in FUNCTIONS)
    definitions = f"""{BUILT_IN} using namespace torchops;
    struct All : Backward<Fixed<Selu>, Join::kGate, true> {{
      template <class F> static TORCHOPS_INLINE void apply(F& f) {{ {"".join(steps)} }}
    }};"""
    check_compiles("strided", definitions, "All", dtype)


@pytest.mark.parametrize(
    ("passes", "dtype"),
    [
        ("Moments, FinishStatistics, Normalize<Fixed<Mish>, false>", torch.float64),
        (
            "GradientSums<ByArgument<Fixed<Gelu>, false>>, FinishGradients,"
            "InputGradient<Fixed<Gelu>>",
            torch.float16,
        ),
    ],
    ids=["forward", "backward"],
)
def test_the_norms_on_chip(passes, dtype):
    check_built_in("on_chip", passes, dtype)


def mixed(program, *dtypes):
    return f"Mixed<{program}, {', '.join(f'DType::k{dtype}' for dtype in dtypes)}>"


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("program", "dtype"),
    [
        ("Forward<Fixed<Relu>, Join::kResidual>", torch.float64),
        ("SlopedBackward<Floor::Slopes>", torch.float16),
        ("OutputBackward<Tanh>", torch.float32),
        ("BinaryBackward<Power, true>", torch.bfloat16),
        (mixed("Forward<Fixed<Relu>, Join::kAny, true>", *["Int8"] * 9), torch.float32),
        (
            mixed("BinaryForward<Arithmetic, false>", "Float16", "Float32", *["Float64"] * 2),
            torch.float64,
        ),
    ],
    ids=lambda value: str(value)[:24],
)
def test_other_built_in_programs(kind, program, dtype):
    check_built_in(kind, program, dtype, "sm_75")


@pytest.mark.slow
@pytest.mark.parametrize(("number", "fn"), list(enumerate(PUBLISHED)))
def test_published_formulas(number, fn):
    broadcast = sum((shape != X) << i for i, shape in enumerate(PUBLISHED[fn]))
    dtype = (torch.bfloat16, torch.float32)[number % 2]
    compile_both_passes(fn, [dtype] * len(PUBLISHED[fn]), broadcast, gpu.KINDS[1 + number % 3])


@pytest.mark.parametrize("dtypes", [[torch.bfloat16] * 2, [torch.float16, torch.float32]], ids=str)
def test_the_flat_kernel(dtypes):
    compile_both_passes(snake, dtypes, 0, "flat")


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_pairs(dtype):
    inputs = [Input(dtype, 1, requires_grad=True)] * 2
    traced = trace("test", snake, lambda x, _: snake(*x), inputs, [], torch.device("cpu"))
    program = ProgramSource(traced, Request(1, 0b11), 0, 0b01001, on_gpu=True)
    assert program.text.count("_pairs") == 2
    check_compiles("flat", program.text, "Program", dtype)


def with_integers(x, mask, small, large):
    return torch.where(mask, x.lgamma(), large // 3) * small, (large << small) + 1, small > x


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("dtype", "broadcast"), [(torch.bfloat16, 0b0100), (torch.float64, 0b1000)]
)
def test_integers(kind, dtype, broadcast):
    dtypes = [dtype, torch.bool, torch.int16, torch.int64]
    compile_both_passes(with_integers, dtypes, broadcast, kind)


@pytest.mark.slow
@pytest.mark.parametrize("names", GROUPS, ids=lambda names: names[0])
def test_every_operation(names):
    fn = selector([OPERATIONS[name] for name in names])
    compile_both_passes(fn, [torch.bfloat16] * 3, 0b001, "strided")


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["sm_75", "compute_90"])
@pytest.mark.parametrize(
    ("dtypes", "loop"),
    [
        ((torch.float16, torch.float32), "rows"),
        ((torch.bfloat16, torch.bfloat16), "planes"),
        ((torch.float64, torch.float32), "strided"),
        ((torch.float64, torch.float32), "rows"),
    ],
    ids=str,
)
def test_other_dtypes_and_architectures(dtypes, loop, architecture):
    compile_both_passes(snake, dtypes, 0b10, loop, architecture)


def test_a_gpu_newer_than_nvrtc_gets_ptx():
    assert nvrtc.target((9, 0)) == "sm_90"
    assert nvrtc.target((99, 0)).startswith("compute_1")


@pytest.mark.parametrize(
    ("capability", "driver", "hip", "sentence"),
    [
        ((9, 0), (12, 1), None, ""),
        (
            (6, 1),
            (13, 0),
            None,
            "Card has compute capability 6.1, and torchops needs 7.0 or later.",
        ),
        ((7, 0), (13, 0), None, "Card has compute capability 7.0, which this torch's CUDA"),
        ((8, 0), (12, 0), None, "driver for CUDA 12.1 or later, and this one is for 12.0."),
        ((9, 4), None, "7.0", "torchops has no kernels for AMD GPUs."),
    ],
)
def test_what_an_unsupported_gpu_is_told(monkeypatch, capability, driver, hip, sentence):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Card")
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(gpu, "driver_version", lambda: driver)
    monkeypatch.setattr(nvrtc, "architectures", lambda: [75, 80, 90])
    said = gpu.why_unsupported(0)
    assert sentence in said
    assert bool(said) == bool(sentence)


def test_the_report_when_nvrtc_is_missing_and_the_driver_too_old(monkeypatch, capsys):
    def start():
        raise RuntimeError("The NVIDIA driver is too old (found 12040). Please update it.")

    monkeypatch.setattr(nvrtc, "_library", lambda: ctypes.CDLL("libnvrtc.so.0"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "init", start)
    runpy.run_module("torchops", run_name="__main__")
    *_, cuda, gpus = capsys.readouterr().out.splitlines()
    assert gpu.why_unsupported(0) in cuda
    assert "NVRTC, which should have come with torch, cannot be loaded (libnvrtc.so.0" in cuda
    assert gpus.endswith("torch cannot use them: The NVIDIA driver is too old (found 12040)")


@pytest.mark.gpu
def test_ptx_runs(monkeypatch):
    monkeypatch.setattr(nvrtc, "target", lambda gpu: "compute_{}{}".format(*gpu))
    check_formula(snake, *samples(PUBLISHED[snake], "cuda", torch.bfloat16))


@pytest.mark.parametrize(
    ("family", "program", "shape"),
    [
        ("row_norm", "NormalizeRow<true, true>", "64, 3, 2, 1, 1, 1, 0, 0"),
        ("row_norm", "RowNormGradients<true, true>", "4, 2, 1, 2, 1, 0, 0, 1"),
        ("rotary", "RotaryTableGradients<ByHalves>", "8, 1, 1, 9, 1, 1, 0, 0"),
        ("cross_entropy", "RowLoss<true>", "128, 4, 0, 1, 0, 1, 1, 0"),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=str)
def test_row_programs_compile_for_the_oldest_gpu(family, program, shape, dtype):
    """`shape` has the first fields of a RowShape. Every operand is present and contiguous."""
    header = f'#include "ops/{family}/programs.h"\nusing namespace torchops;'
    program += f", cuda::FixedShape<{shape}, 1023, 0, 0>"
    check_compiles("owned_rows", header, program, dtype, f"sm_{min(nvrtc.architectures())}")


def test_an_outer_product_compiles_for_owned_rows():
    inputs = [Input(dtype, 1, requires_grad=True) for dtype in (torch.float16, torch.float64)]
    traced = trace("test", torch.mul, lambda x, _: x[0] * x[1], inputs, [], torch.device("cpu"))
    program = ProgramSource(traced, Request(1, 0), 0b11, on_gpu=True)
    shape = "Program, torchops::cuda::FixedShape<96, 2, 1, 1, 1, 0, 0, 1, 7, 0, 1>"
    check_compiles("owned_rows", program.text, shape, program.dtype)
