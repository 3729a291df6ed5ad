"""Metadata is in pyproject.toml, and the libraries are described in build_support/."""

import sys
from pathlib import Path

from setuptools import setup

if "sdist" in sys.argv:  # which needs no torch
    setup()
else:
    sys.path.insert(0, str(Path(__file__).parent / "build_support"))
    from requirements import refuse_unsupported

    refuse_unsupported()  # before torch is imported
    from extensions import Build, libraries

    setup(ext_modules=libraries(), cmdclass={"build_ext": Build})
