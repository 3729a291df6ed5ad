"""The installed package. scripts/check_install.sh tries the ways of installing it."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import torchops
from tests.support.processes import python
from torchops import _native

ORDER = ["DEFAULT", "AVX2", "AVX512"]


def copy_with(folder, **changes):
    """A copy of the package in `folder`, which says that it was built differently."""
    for source in (_native.folder, Path(torchops.__file__).parent):
        shutil.copytree(source, folder / "torchops", dirs_exist_ok=True)
    (folder / "torchops/build.json").write_text(json.dumps({**_native.build, **changes}))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("name", ORDER[: ORDER.index(_native.instruction_set)])
def test_kernels_on_each_older_instruction_set(name):
    environment = {"ATEN_CPU_CAPABILITY": name.lower()}
    assert f"{name} in use" in python("-m", "torchops", **environment).stdout
    tests = ["-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", "-m", "kernels and not gpu"]
    result = python(*tests, Path(__file__).parents[1], **environment)
    assert result.returncode == 0, result.stdout[-4000:]


def test_the_version_is_the_projects(pytestconfig):
    project = (pytestconfig.rootpath / "pyproject.toml").read_text()
    assert f'\nversion = "{torchops.__version__}"' in project


def test_report_names_the_build():
    report = python("-m", "torchops").stdout
    for fact in (
        torch.__version__,
        f"{_native.instruction_set} in use",
        torchops.__version__,
        *(_native.build["nvcc"].values() if torch.version.cuda else ()),
    ):
        assert fact in report


def test_another_torch_is_refused_with_the_remedy(tmp_path):
    error = python("-c", "import torchops", cwd=copy_with(tmp_path, torch="2.10.7")).stderr
    assert f"built for torch 2.10.7, but torch {torch.__version__} is installed" in error
    assert "pip install --no-cache-dir" in error


def test_ops_need_no_compiler_and_import_no_dynamo():
    code = """
import sys, torch, torchops
device = "cuda" if torch.cuda.is_available() else "cpu"
x = torch.tensor([-1.0, 2], device=device, requires_grad=True)
torchops.relu(x).sum().backward()
print(x.grad.tolist(), "torch._dynamo" in sys.modules)
"""
    assert python("-c", code, PATH="").stdout == "[0.0, 1.0] False\n"


@pytest.mark.gpu
def test_an_unsupported_gpu_warns_once_and_gives_right_results():
    code = """
import torch, torchops, warnings
warnings.simplefilter("always")
torchops._kernels.gpu.driver_version = lambda: (12, 0)
for _ in range(2):
    print(torchops.relu(torch.tensor([-1.0, 2], device="cuda")).tolist())
"""
    result = python("-c", code)
    assert result.stdout == "[0.0, 2.0]\n" * 2
    assert result.stderr.count("this one is for 12.0. torchops runs stock PyTorch ops") == 1


COMMON_CALLS = """
import torch, torchops
def step(op, shape, dtype, *rest):
    out = op(*(torch.ones(s, device="cuda", dtype=dtype).requires_grad_() for s in (shape, *rest)))
    out.backward(torch.ones_like(out))
for dtype in (torch.float32, torch.bfloat16, torch.float16):
    for act in ("identity", "relu", "gelu", "gelu_tanh", "silu"):
        step(lambda x, b: torchops.bias_act(x, b, act), (4096, 1024), dtype, 1024)
        row = torch.ones(1, 1024, device="cuda", dtype=dtype)
        torchops.bias_act(row, row[0], act)
    step(lambda x, b: torchops.bias_act(x, b, dim=1), (8, 16, 56, 56), dtype, 16)
    step(lambda x, r: torchops.bias_act(x, None, residual=r), 4096, dtype, 4096)
    for act in ("relu", "gelu", "gelu_tanh", "silu", "leaky_relu", "sigmoid", "tanh"):
        step(lambda x: torchops.activation(x, act), 4096, dtype)
    for act in ("gelu", "gelu_tanh", "silu"):
        step(lambda x, up: torchops.gated(x, up, act), 4096, dtype, 4096)
    step(torchops.gated, (64, 8192), dtype)
"""


@pytest.mark.gpu
def test_common_calls_are_compiled_once_and_with_a_toolkit_never(tmp_path):
    def run(before=""):
        return python("-c", before + COMMON_CALLS, TORCHOPS_CACHE_DIR=str(tmp_path))

    if "{}.{}".format(*torch.cuda.get_device_capability()) not in str(
        _native.build["nvcc"].get("architectures")
    ):
        assert run().returncode == 0
    result = run("import torchops; torchops._kernels.nvrtc.compile = None")
    assert result.returncode == 0, result.stderr


def test_import_and_a_call_leave_dynamo_and_dtensor_alone():
    program = (
        "import sys, torch, torchops; torchops.relu(torch.nn.Parameter(torch.ones(1)));"
        "print([m for m in ('torch._dynamo', 'torch.distributed.tensor') if m in sys.modules])"
    )
    assert python("-c", program).stdout.strip() == "[]"
