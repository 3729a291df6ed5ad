"""setuptools' build backend, made to build against the torch that the user already has.

The libraries work only with the torch that they were built for. pip hides installed packages from
a build, so listing torch as a build requirement would compile against some other version.
"""

import importlib.util
import json
import os
import subprocess
import sys

from setuptools.build_meta import (  # noqa: F401
    build_editable,
    build_sdist,
    build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

TORCH = "torch>=2.11,<2.15"  # as in pyproject.toml


def _reveal_installed_packages() -> None:
    """Append the path that this interpreter has without pip's isolation, which is two variables."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if name not in ("PYTHONPATH", "PYTHONNOUSERSITE")
    }
    path = subprocess.check_output(
        [sys.executable, "-c", "import json, sys; print(); print(json.dumps(sys.path[1:]))"],
        env=environment,
        text=True,
    ).splitlines()[-1]
    sys.path.extend(entry for entry in json.loads(path) if entry not in sys.path)


def get_requires_for_build_wheel(config_settings: object = None) -> list[str]:
    return [] if importlib.util.find_spec("torch") else [TORCH]


get_requires_for_build_editable = get_requires_for_build_wheel

if importlib.util.find_spec("torch") is None:
    _reveal_installed_packages()
