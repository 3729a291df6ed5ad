"""How the build finds CUDA, against a stand-in nvcc."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

toolkit = SimpleNamespace(**runpy.run_path(Path(__file__).parents[1] / "build_support/toolkit.py"))

NVCC = """#!/bin/sh
case $1 in
  --version) echo "Cuda compilation tools, release 13.0, V13.0.88" ;;
  --dryrun) echo '#$ _HERE_=/real/toolkit/bin' >&2 ;;
  --list-gpu-arch) printf 'compute_75\\ncompute_120\\ncompute_90\\n' ;;
esac
"""


@pytest.fixture(autouse=True)
def _wrapper_on_path(tmp_path, monkeypatch):
    (tmp_path / "nvcc").write_text(NVCC)
    (tmp_path / "nvcc").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_HOME", raising=False)
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    monkeypatch.setattr(torch.version, "cuda", "13.2")


@pytest.mark.parametrize(
    ("gpus", "architectures"),
    [([], "7.5;8.0;9.0+PTX"), ([(9, 0), (8, 6), (9, 0)], "8.6;9.0+PTX"), ([(15, 0)], "12.0+PTX")],
)
def test_home_and_architectures(monkeypatch, gpus, architectures):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
    monkeypatch.setattr(torch.cuda, "get_device_capability", gpus.__getitem__)
    assert toolkit.find_toolkit() == toolkit.Toolkit(Path("/real/toolkit"), "13.0", architectures)


def test_the_users_architectures_win(monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.9")
    assert toolkit.find_toolkit().architectures == "8.9"


@pytest.mark.parametrize(
    ("cuda", "reason"),
    [(None, "has no CUDA support"), ("12.8", "from CUDA 13.0, but torch was built with CUDA 12.8")],
)
def test_a_torch_that_does_not_suit(monkeypatch, cuda, reason):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    with pytest.raises(toolkit.NoToolkitError, match=reason):
        toolkit.find_toolkit()


def test_no_nvcc(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(toolkit.NoToolkitError, match="there is no nvcc in CUDA_HOME"):
        toolkit.find_toolkit()
