"""setuptools' build backend, made to build against the torch that the user already has.

The libraries work only with the torch that they were built for. pip and uv hide installed packages
from a build, so listing torch as a build requirement would compile against some other version.
"""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import requirements
from setuptools.build_meta import (  # noqa: F401
    build_editable,
    build_sdist,
    build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)


def _target_interpreter() -> Path:
    """The Python that torchops is being installed for.

    pip builds with that very one. uv builds in a virtual environment of its own, and does not name
    the target. So this looks where uv does: an active environment, a .venv, and then the system.
    """
    if "UV" not in os.environ:
        return Path(sys.executable)
    started_in = Path(os.environ.get("PWD", "."))  # uv has changed the working folder
    on_path = [Path(folder).parent for folder in os.get_exec_path()]
    prefixes = [
        *(prefix for prefix in on_path if (prefix / "pyvenv.cfg").exists()),
        *(Path(prefix) for prefix in _active_conda_environment()),
        *(folder / ".venv" for folder in (started_in, *started_in.parents)),
        Path(sys.base_prefix),
    ]
    name = f"bin/python{sysconfig.get_python_version()}"
    found = (prefix / name for prefix in prefixes if prefix != Path(sys.prefix))
    return next((path for path in found if path.exists()), Path(sys.executable))


def _active_conda_environment() -> list[str]:
    """Its prefix. uv takes conda's base environment for a system one."""
    prefix = os.environ.get("CONDA_PREFIX")
    return [prefix] if prefix and os.environ.get("CONDA_DEFAULT_ENV") != "base" else []


def _reveal_installed_packages() -> None:
    """Appends the target's path, as it is without the two variables of pip's isolation."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if name not in ("PYTHONPATH", "PYTHONNOUSERSITE")
    }
    path = subprocess.check_output(
        [_target_interpreter(), "-c", "import json, sys; print(); print(json.dumps(sys.path[1:]))"],
        env=environment,
        text=True,
    ).splitlines()[-1]
    sys.path.extend(entry for entry in json.loads(path) if entry not in sys.path)


def get_requires_for_build_wheel(config_settings: object = None) -> list[str]:
    requirements.refuse_unsupported()
    return [] if requirements.installed_torch() else [requirements.TORCH]


get_requires_for_build_editable = get_requires_for_build_wheel

if requirements.installed_torch() is None:
    _reveal_installed_packages()
