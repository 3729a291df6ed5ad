"""What the build accepts, and how it finds CUDA, against a stand-in nvcc."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

toolkit, requirements = (
    SimpleNamespace(**runpy.run_path(Path(__file__).parents[2] / f"build_support/{name}.py"))
    for name in ("toolkit", "requirements")
)

NVCC = """#!/bin/sh
case $1 in
  --version) echo "Cuda compilation tools, release 13.0, V13.0.88" ;;
  --dryrun) echo '#$ _HERE_=/real/toolkit/bin' >&2 ;;
  --list-gpu-arch) printf 'compute_%s\\n' 61 75 80 86 120 90 ;;
esac
"""


def see(monkeypatch, gpus):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(gpus))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
    monkeypatch.setattr(torch.cuda, "get_device_capability", gpus.__getitem__)


@pytest.fixture(autouse=True)
def _wrapper_on_path(tmp_path, monkeypatch):
    (tmp_path / "nvcc").write_text(NVCC)
    (tmp_path / "nvcc").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    for name in ("CUDA_HOME", "TORCH_CUDA_ARCH_LIST"):
        monkeypatch.delenv(name, raising=False)
    see(monkeypatch, [])
    monkeypatch.setattr(torch.version, "cuda", "13.2")


@pytest.mark.parametrize(
    ("gpus", "architectures"),
    [
        ([], "7.5;8.0;9.0"),
        ([(9, 0), (8, 6), (9, 0)], "8.6;9.0"),
        ([(7, 0), (8, 0), (15, 0)], "8.0"),
    ],
)
def test_home_and_architectures(monkeypatch, gpus, architectures):
    see(monkeypatch, gpus)
    assert toolkit.find_toolkit() == toolkit.Toolkit(Path("/real/toolkit"), "13.0", architectures)


def test_the_users_architectures_win(monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "6.1 8.6;Ampere 9.0a 12.0+PTX")
    assert toolkit.find_toolkit().architectures == "8.6;Ampere;9.0a;12.0"


def test_a_gpu_that_nvcc_does_not_list(monkeypatch):
    see(monkeypatch, [(7, 0)])
    with pytest.raises(toolkit.NoToolkitError, match=r"cannot build for compute capability 7\.0"):
        toolkit.find_toolkit()


def test_an_nvcc_that_fails(tmp_path):
    (tmp_path / "nvcc").write_text("#!/bin/sh\necho; echo 'nvcc fatal: no compiler'; exit 1")
    with pytest.raises(toolkit.NoToolkitError, match="nvcc fails: nvcc fatal: no compiler"):
        toolkit.find_toolkit()


def test_gpus_whose_driver_is_too_old_for_torch(monkeypatch):
    see(monkeypatch, [None])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert toolkit.find_toolkit().architectures == toolkit.DEFAULT_ARCHITECTURES


@pytest.mark.parametrize(
    ("cuda", "reason"),
    [
        (None, "is not built for CUDA"),
        ("12.8", "from CUDA 13.0, but torch was built with CUDA 12.8"),
    ],
)
def test_a_torch_that_does_not_suit(monkeypatch, cuda, reason):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    with pytest.raises(toolkit.NoToolkitError, match=reason):
        toolkit.find_toolkit()


def test_no_nvcc(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(toolkit.NoToolkitError, match="there is no nvcc in CUDA_HOME"):
        toolkit.find_toolkit()


@pytest.mark.parametrize(
    "version", ["2.11.0a0+git1234", "2.16.0.dev20261001+cu132", "2.17.0", "3.0"]
)
def test_a_torch_that_is_built_for(monkeypatch, version):
    monkeypatch.setattr("importlib.metadata.version", lambda _: version)
    requirements.refuse_unsupported()
    assert bool(requirements.notice_for(version)) == (version in ("2.17.0", "3.0"))


@pytest.mark.parametrize(
    ("system", "version", "sentence"),
    [
        ("linux", "2.9.1+cpu", "torch 2.11 or later is needed, and 2.9.1+cpu is installed"),
        ("darwin", "2.16.0", "only Linux is supported, and this is macOS"),
    ],
)
def test_what_is_refused(monkeypatch, system, version, sentence):
    monkeypatch.setattr("importlib.metadata.version", lambda _: version)
    with monkeypatch.context() as patch, pytest.raises(SystemExit) as refusal:  # noqa: PT012
        patch.setattr("sys.platform", system)
        requirements.refuse_unsupported()
    assert sentence in str(refusal.value)
