"""What `fuse` returns."""

from dataclasses import dataclass
from typing import NamedTuple

from torchops._inspection import as_table


class Site(NamedTuple):
    module: str  # its name in `named_modules()`
    pattern: str
    reason: str = ""  # why it was skipped


@dataclass(frozen=True, repr=False)
class Report:
    """Prints as a table."""

    fused: list[Site]
    skipped: list[Site]

    def __repr__(self) -> str:
        lines = [
            (
                site.module or "(the model)",
                site.pattern,
                f"skipped: {site.reason}" if site.reason else "fused",
            )
            for site in (*self.fused, *self.skipped)
        ]
        table = as_table([("module", "pattern", "outcome"), *lines])
        return f"{table}\n{len(self.fused)} fused, {len(self.skipped)} skipped"
