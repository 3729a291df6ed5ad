"""The systems and the releases of torch that torchops is built for. Nothing here imports torch."""

import importlib.metadata
import platform
import re
import sys

OLDEST, NEWEST_TESTED = (2, 11), (2, 16)
TORCH = "torch>2.10.99"  # as in pyproject.toml


def installed_torch() -> str | None:
    try:
        return importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        return None


def _release(version: str) -> tuple[int, ...]:
    """The major and minor number alone, so that 2.11.0a0 counts as 2.11."""
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


def refuse_unsupported() -> None:
    """Ends the build before the installer can replace torch, or a compiler starts."""
    if sys.platform != "linux":
        system = "macOS" if sys.platform == "darwin" else platform.system()
        raise SystemExit(f"torchops: only Linux is supported, and this is {system}.")
    version = installed_torch()
    if version and _release(version) < OLDEST:
        raise SystemExit(
            "torchops: torch {}.{} or later is needed, and {} is installed.".format(
                *OLDEST, version
            )
        )


def notice_for(version: str) -> str | None:
    """What the user of a torch that is newer than any tested one should know."""
    if _release(version) <= NEWEST_TESTED:
        return None
    return "torch {} is newer than {}.{}, the last that torchops was tested with".format(
        version, *NEWEST_TESTED
    )
