"""What `fuse` returns."""

import collections
import re
from dataclasses import dataclass
from pathlib import Path

from torchops._inspection import as_table

# Why a site is skipped.
ALONE = "alone, it is one pass already"
APART = "other code runs between its steps, or its tensors do not fit together"
DROPOUT = "the Linear saves the output of a dropout"
FAILED = "fuse could not follow it ({})"
HOOKED = "one of its layers has a hook"
INTROSPECTS = "it uses locals(), vars(), eval or exec"
LAYOUT = "its tensors are laid out in different ways"
MEMORY = "it would hold more memory for the backward"
MODE = "a TorchFunctionMode is active"
NO_PRODUCT = "the Linear has a hook, or code of its own"
NO_SOURCE = "its source cannot be found, or is not the code that is running"
NOT_SAVED = "the Linear saves no input, or checkpointing or offloading is active"
OWN_BIAS = "the convolution adds its own bias, as all do but cuDNN's"
REACHABLE = "the layer between its steps could write to its input"
REFUSED = "its kernel does not take these arguments, or could not be compiled"
SUMS = "its backward sums along different axes, which is slow in one kernel"
TOO_SMALL = "its tensors are small"
UNUSUAL = "it is given something other than plain tensors and numbers"
VISIBLE = "it writes in place to a tensor that other code can see"


@dataclass(eq=False)
class Site:
    """A place that is fused, or that was missed. Each call that reaches it brings it up to date."""

    module: str  # its name in `named_modules()`
    pattern: str
    file: str
    line: int
    reason: str = ""  # why it has not run
    runs: int = 0

    def count(self, pattern: str) -> None:
        """A call may divide the steps in another way than the survey foresaw."""
        if pattern not in self.pattern or not self.runs:
            self.pattern = f"{self.pattern}; {pattern}" if self.runs else pattern
        self.reason, self.runs = "", self.runs + 1

    def decline(self, reason: str) -> None:
        self.reason = "" if self.runs else reason


@dataclass(frozen=True, repr=False)
class Report:
    """Prints as a table, with one row for sites that are alike."""

    sites: list[Site]

    @property
    def fused(self) -> list[Site]:
        return [site for site in self.sites if not site.reason]

    @property
    def skipped(self) -> list[Site]:
        return [site for site in self.sites if site.reason]

    def __repr__(self) -> str:
        ran = sum(site.runs > 0 for site in self.sites)
        rows = collections.defaultdict(list)
        for site in (*self.fused, *self.skipped):
            outcome = "ran" if site.runs else "not reached" if ran else "fused"
            outcome = f"skipped: {site.reason}" if site.reason else outcome
            where = f"{Path(site.file).name}:{site.line}"
            alike = re.sub(r"(?<![^.])\d+(?![^.])", "*", site.module)
            rows[alike, site.pattern, where, outcome].append(site.module)
        lines = [
            ((names[0] if len(set(names)) == 1 else alike) or "(the model)", str(len(names)), *row)
            for (alike, *row), names in rows.items()
        ]
        table = as_table([("module", "sites", "pattern", "line", "outcome"), *lines])
        summary = f"{len(self.fused)} fused, {len(self.skipped)} skipped"
        return f"{table}\n{summary}" + f"; {ran} ran" * bool(ran)
