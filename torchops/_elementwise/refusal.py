"""The error for a formula that cannot be fused, which points at the user's own line."""

import linecache
import traceback
from pathlib import Path
from typing import NamedTuple

import torch

_LIBRARIES = tuple(
    f"{folder}/" for folder in (Path(torch.__file__).parent, Path(__file__).parents[1])
)


class Place(NamedTuple):
    file: str
    line: int


def current_place() -> Place | None:
    """The innermost line outside torch and torchops, within the call of the formula."""
    for frame, line in traceback.walk_stack(None):
        file = frame.f_code.co_filename
        if frame.f_globals.get("__name__") == "threading":
            break
        if not file.startswith(_LIBRARIES):
            return Place(file, line)
    return None


def located(message: str, place: Place | None) -> str:
    if place:
        message += (
            f'\n  File "{place.file}", line {place.line}\n    {linecache.getline(*place).strip()}'
        )
    return message.rstrip()


def refusal(name: str, reason: str, place: Place | None) -> RuntimeError:
    """`name` is the formula's."""
    return RuntimeError(located(f"{name}: {reason}", place))
