"""The CUDA that formulas turn into compiles at run time, with no toolkit and no GPU."""

import pytest
import torch
from formulas import PUBLISHED, X, check_formula, samples, snake
from test_elementwise_operations import GROUPS, OPERATIONS, selector

from torchops._elementwise import nvrtc
from torchops._elementwise.emit import Program, Request
from torchops._elementwise.trace import Input, trace

pytest.importorskip("cuda.bindings.nvrtc", reason="comes with CUDA builds of torch")


def compile_both_passes(fn, dtypes, sides, loop, architecture="sm_90"):
    inputs = [Input(dtype, 1, requires_grad=True) for dtype in dtypes]
    traced = trace("test", fn, lambda tensors, _: fn(*tensors), inputs, [], torch.device("cpu"))
    outputs = 2 ** len(traced.outputs) - 1
    for wanted in (0, 2 ** len(inputs) - 1):
        program = Program(traced, Request(outputs, wanted), sides, on_gpu=True)
        symbol, _, code = nvrtc.compile(*nvrtc.source(program, loop), architecture).partition(b"\0")
        assert f"{loop}_kernel".encode() in symbol
        assert symbol in code
        assert code.startswith(b"\x7fELF") == architecture.startswith("sm_")


@pytest.mark.parametrize(("number", "fn"), list(enumerate(PUBLISHED)))
def test_published_formulas(number, fn):
    sides = sum((shape != X) << i for i, shape in enumerate(PUBLISHED[fn]))
    dtype = (torch.bfloat16, torch.float32)[number % 2]
    compile_both_passes(fn, [dtype] * len(PUBLISHED[fn]), sides, nvrtc.LOOPS[1 + number % 3])


@pytest.mark.parametrize("dtypes", [[torch.bfloat16] * 2, [torch.float16, torch.float32]], ids=str)
def test_the_flat_kernel(dtypes):
    compile_both_passes(snake, dtypes, 0, "flat")


@pytest.mark.parametrize("names", GROUPS, ids=lambda names: names[0])
def test_every_operation(names):
    fn = selector([OPERATIONS[name] for name in names])
    compile_both_passes(fn, [torch.bfloat16] * 3, 0b001, "strided")


@pytest.mark.parametrize("architecture", ["sm_75", "compute_90"])
@pytest.mark.parametrize(
    ("dtypes", "loop"),
    [
        ((torch.float16, torch.float32), "rows"),
        ((torch.bfloat16, torch.bfloat16), "planes"),
        ((torch.float64, torch.float32), "strided"),
    ],
    ids=str,
)
def test_other_dtypes_and_architectures(dtypes, loop, architecture):
    compile_both_passes(snake, dtypes, 0b10, loop, architecture)


def test_a_gpu_newer_than_nvrtc_gets_ptx():
    assert nvrtc.target((9, 0)) == "sm_90"
    assert nvrtc.target((99, 0)).startswith("compute_1")


@pytest.mark.gpu
def test_ptx_runs(monkeypatch):
    monkeypatch.setattr(nvrtc, "target", lambda _: "compute_75")
    check_formula(snake, *samples(PUBLISHED[snake], "cuda", torch.bfloat16))
