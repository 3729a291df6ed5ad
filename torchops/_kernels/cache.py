"""Compiled kernels on disk.

There are no locks. Each process compiles what it misses, and renames a whole file into place. An
entry starts with a digest of its name and contents, and one that fails this is a miss.
"""

import contextlib
import functools
import hashlib
import os
import re
import stat
import tempfile
from collections.abc import Callable
from pathlib import Path

from torchops import _native

INCLUDE = _native.folder / "include"
LIMIT = 256 * 2**20  # bytes in all entries

_ENTRY = re.compile(r"[0-9a-f]{32}-[0-9a-f]{8}")


class CompileError(Exception):
    """No kernel can be had. The message names the remedy."""


def folder() -> Path:
    if chosen := os.environ.get("TORCHOPS_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "torchops")  # noqa: PTH111


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


@functools.cache
def _headers() -> str:
    return _digest(*(path.read_bytes() for path in sorted(INCLUDE.rglob("*.*"))))


def _seal(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + payload).digest() + payload


def _read(path: Path) -> bytes | None:
    with contextlib.suppress(OSError):
        # Without O_NONBLOCK, a pipe of this name would never open.
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:  # noqa: PTH123
            status = os.fstat(file.fileno())
            # It is code that this process will run.
            ours = status.st_uid in (os.getuid(), 0) and not status.st_mode & 0o022
            entry = file.read() if ours and stat.S_ISREG(status.st_mode) else b""
        if entry == _seal(path, entry[32:]):
            with contextlib.suppress(OSError):
                os.utime(path)  # an entry's date is that of its last use
            return entry[32:]
    return None


def _write(path: Path, payload: bytes) -> None:
    """A folder that cannot be written only costs the next process a compilation."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".") as file:
            file.write(_seal(path, payload))
            file.flush()
            Path(file.name).replace(path)  # closing then fails to delete it, as is meant


def _evict() -> None:
    """Deletes the entries that were used longest ago, until the rest are within the limit."""
    entries = []
    with contextlib.suppress(OSError):
        for path in folder().iterdir():
            with contextlib.suppress(OSError):  # another process may have deleted it
                entries += [(path.lstat(), path)] if _ENTRY.fullmatch(path.name) else []
    total = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        total += status.st_size
        if total > LIMIT:
            with contextlib.suppress(OSError):
                path.unlink()


def fetch(key: tuple[object, ...], compiler: object, build: Callable[[], bytes]) -> bytes:
    """What `build` makes. `key` is all that affects it, but for the headers and the compiler."""
    stem = _digest(_headers(), *key)
    path = folder() / f"{stem}-{_digest(compiler)[:8]}"
    if payload := _read(path):
        return payload
    try:
        payload = build()
    except CompileError:
        # A cache that was filled elsewhere serves a machine that has no compiler.
        with contextlib.suppress(OSError):
            for other in folder().glob(f"{stem}-*"):
                if payload := _read(other):
                    return payload
        raise
    _write(path, payload)
    _evict()
    return payload
