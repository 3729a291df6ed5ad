"""Kernels on disk, and the compilers that make them."""

import concurrent.futures
import os
import shutil
import stat

import pytest
import torch

import torchops
from tests.support.processes import compiler, python
from torchops._kernels import cache, host

SCRIPT = """
import sys, warnings, torch, torchops
warnings.simplefilter("always")
if "--no-nvrtc" in sys.argv:
    torchops._kernels.nvrtc.compile = None
op = torchops.elementwise(lambda x: x * x)
for _ in range(2):
    x = torch.tensor([1.0, 3], device=sys.argv[1], requires_grad=True)
    y = op(x)
    y.sum().backward()
print(y.tolist(), x.grad.tolist(), "Elementwise" in y.grad_fn.name(), "sympy" in sys.modules)
"""
FUSED, PLAIN = (f"[1.0, 9.0] [2.0, 6.0] {fused} False\n" for fused in (True, False))


def run(folder, *arguments, **environment):
    return python("-c", SCRIPT, *arguments, TORCHOPS_CACHE_DIR=str(folder), **environment)


@pytest.mark.slow
def test_eight_processes_at_once_and_then_no_compiler_starts(device, tmp_path):
    folder, log = tmp_path / "new/cache", tmp_path / "log"
    logged = compiler(tmp_path / "c++", f'echo >> {log}; exec {shutil.which("c++")} "$@"')
    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        for result in threads.map(lambda _: run(folder, device, CXX=logged), range(8)):
            assert result.stdout == FUSED, result.stderr
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert [stat.S_IMODE(entry.stat().st_mode) for entry in folder.iterdir()] == [0o600] * 2

    log.write_text("")
    assert run(folder, device, "--no-nvrtc", CXX=logged).stdout == FUSED
    assert log.read_text() == ""
    assert run(folder, device, "--no-nvrtc", CXX="", PATH="").stdout == FUSED


@pytest.mark.parametrize("body", [None, "kill -9 $$"], ids=["missing", "killed"])
def test_without_a_working_compiler_the_plain_function_runs_after_one_warning(tmp_path, body):
    chosen = compiler(tmp_path / "c++", body) if body else ""
    result = run(tmp_path / "cache", "cpu", CXX=chosen, PATH="")
    assert result.stdout == PLAIN
    assert result.stderr.count("Install g++ or clang++, or set CXX") == 1
    assert not (tmp_path / "cache").exists()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHOPS_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def replace_with_pipe(path):
    path.unlink()
    os.mkfifo(path)


DAMAGE = {
    "empty": lambda path, other: path.write_bytes(b""),
    "cut short": lambda path, other: path.write_bytes(path.read_bytes()[:-1]),
    "changed": lambda path, other: path.write_bytes(path.read_bytes().replace(b"old", b"bad")),
    "another's": lambda path, other: shutil.copy(other, path),
    "open to others": lambda path, other: path.chmod(0o666),
    "a pipe": lambda path, other: replace_with_pipe(path),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_made_again(folder, damage):
    cache.fetch(("one",), "c++", lambda: b"old")
    (entry,) = folder.iterdir()
    cache.fetch(("two",), "c++", lambda: b"other")
    (other,) = set(folder.iterdir()) - {entry}
    assert cache.fetch(("one",), "c++", None) == b"old"
    DAMAGE[damage](entry, other)
    assert cache.fetch(("one",), "c++", lambda: b"new") == b"new"
    assert cache.fetch(("one",), "c++", None) == b"new"


def test_another_compiler_or_other_headers_make_another_entry(folder, monkeypatch):
    assert cache.fetch(("one",), "g++", lambda: b"first") == b"first"
    assert cache.fetch(("one",), "clang++", lambda: b"second") == b"second"
    monkeypatch.setattr(cache, "_headers", lambda: "changed")
    assert cache.fetch(("one",), "g++", lambda: b"third") == b"third"


def test_the_entries_used_longest_ago_go_at_the_limit(folder, monkeypatch):
    monkeypatch.setattr(cache, "LIMIT", 3500)
    folder.mkdir()
    (folder / "notes.txt").write_bytes(bytes(5000))
    for age, key in enumerate("abc"):
        before = set(folder.iterdir())
        cache.fetch((key,), "c++", lambda: bytes(1000))
        (entry,) = set(folder.iterdir()) - before
        os.utime(entry, (age, age))
    cache.fetch(("a",), "c++", None)
    cache.fetch(("d",), "c++", lambda: bytes(1000))
    assert [cache.fetch((key,), "c++", lambda: b"new") == b"new" for key in "acdb"] == [0, 0, 0, 1]
    assert (folder / "notes.txt").exists()


def test_a_folder_that_cannot_be_written(folder):
    folder.write_text("a file, which stops root too")
    y = torchops.elementwise(lambda x: x * 1.25 - 7)(torch.ones(2, requires_grad=True))
    assert y.tolist() == [-5.75] * 2
    assert "Elementwise" in y.grad_fn.name()


def test_no_text_of_the_users_reaches_the_compiler(monkeypatch):
    def marked_function(marked_x, marked_mode="marked */ #error"):
        """marked"""
        marked_local = marked_x * 1.375
        return marked_local if marked_mode else marked_x

    seen, load = [], host.load
    monkeypatch.setattr(host, "load", lambda text: seen.append(text) or load(text))
    op = torchops.elementwise(marked_function, name="marked::marked")
    assert op(torch.ones(1), "marked; rm").item() == 1.375
    assert len(seen) == 1
    assert "marked" not in seen[0]
