"""setuptools' build backend, made to build against the torch that the user already has.

The libraries work only with the torch that they were built for. pip and uv hide installed packages
from a build, so listing torch as a build requirement would compile against some other version.
"""

import json
import os
import subprocess
import sys

import installer
import requirements
from setuptools.build_meta import (  # noqa: F401
    build_editable,
    build_sdist,
    build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)


def _reveal_installed_packages() -> None:
    """Appends the target's path, as it is without the two variables of pip's isolation."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if name not in ("PYTHONPATH", "PYTHONNOUSERSITE")
    }
    path = subprocess.check_output(
        [
            installer.target_python(),
            "-c",
            "import json, sys; print(); print(json.dumps(sys.path[1:]))",
        ],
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
