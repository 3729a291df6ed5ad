"""Which installer started this build, and for which Python."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

_PARENT = Path(f"/proc/{os.getppid()}")


def is_uv() -> bool:
    """uv sets the variable for all that it starts, so it may also have started pip."""
    return "UV" in os.environ and (_PARENT / "exe").resolve() == Path(os.environ["UV"]).resolve()


def _of_parent(name: str) -> list[str]:
    return os.fsdecode((_PARENT / name).read_bytes()).rstrip("\0").split("\0")


def target_python() -> str:
    """pip builds with the Python that it installs for. uv builds in an environment of its own.

    uv does not name its target, so it is asked again, from the folder, the variables and the
    options with which it was started.
    """
    if not is_uv():
        return sys.executable
    environment = dict(entry.partition("=")[::2] for entry in _of_parent("environ"))
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-p", "--python", default=environment.get("UV_PYTHON"))
    parser.add_argument("--system", action="store_true")
    chosen, _ = parser.parse_known_args(_of_parent("cmdline")[1:])
    command = [os.environ["UV"], "python", "find", "--no-project", "--no-config"]
    command += ["--system"] * chosen.system + [chosen.python] * bool(chosen.python)
    found = subprocess.run(
        command, cwd=(_PARENT / "cwd").resolve(), env=environment, stdout=subprocess.PIPE, text=True
    )
    # `uv build` may have no target.
    return found.stdout.strip() or sys.executable
