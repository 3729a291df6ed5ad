"""What `fuse` returns."""

import collections
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchops._inspection import as_table

# Why a site is skipped.
ALONE = "no op beside it can share its pass"
APART = "its tensors do not fit together, or a layer has been replaced since fuse"
DECORATED = "it has a decorator of PyTorch's that is not a context manager"
DEPTHWISE = "a depthwise convolution adds its own bias, unless it is channels_last"
DROPOUT = "in training, the Linear saves the output of a dropout"
FAILED = "fuse could not follow it ({})"
HOOKED = "one of its layers has a hook"
INTROSPECTS = "it is a generator, or uses locals(), vars(), eval or exec"
LAYOUT = "its tensors are laid out in different ways"
MEMORY = "it would hold more memory for the backward"
MODE = "a TorchFunctionMode or a TorchDispatchMode is active"
NO_CAST = "autocast does not cast its input"
NO_COPY = "its tensor needs no gradient, or would get one with no second copy anyway"
NO_PRODUCT = "the Linear has a hook, or code of its own"
NO_SOURCE = "its source cannot be found, or is not the code that is running"
NO_RECIPE = "it needs no gradient, or checkpointing or offloading is active"
NOT_HALF = "only a product in 16 bits is slow at an odd width"
NOT_ON_GPU = "only a GPU is slow at an odd width"
NOT_SAVED = "the Linear saves another tensor, such as a dropout's output, or none"
OTHER_POOL = "it returns its indices, or is not given a plain batch of floats and plain sizes"
OWN_BIAS = "the convolution adds its own bias, as all do but cuDNN's"
OWN_LOSS = "the loss function is not transformers' own, or its logits are not plain and contiguous"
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
    reason: str = ""  # why it did not run when it was last reached, or will not
    runs: int = 0

    def count(self, pattern: str) -> None:
        """A call may divide the steps in another way than the survey foresaw."""
        if pattern not in self.pattern or not self.runs:
            self.pattern = f"{self.pattern}; {pattern}" if self.runs else pattern
        self.reason, self.runs = "", self.runs + 1

    def outcome(self, is_after_call: bool) -> str:
        if self.reason:
            return f"{'ran, but was last ' if self.runs else ''}skipped: {self.reason}"
        return "ran" if self.runs else "not reached" if is_after_call else "fused"


@dataclass(frozen=True, repr=False)
class Report:
    """Prints as a table, with one row for sites that are alike."""

    sites: list[Site]
    _twins: Sequence[Any]  # of each module. They know whether it has been called.

    @property
    def fused(self) -> list[Site]:
        return [site for site in self.sites if site.runs or not site.reason]

    @property
    def skipped(self) -> list[Site]:
        return [site for site in self.sites if site.reason and not site.runs]

    def __repr__(self) -> str:
        is_after_call = any(twins.is_called for twins in self._twins)
        rows = collections.defaultdict(list)
        for site in (*self.fused, *self.skipped):
            alike, where = re.sub(r"\d+", "*", site.module), f"{Path(site.file).name}:{site.line}"
            rows[alike, site.pattern, where, site.outcome(is_after_call)].append(site.module)
        lines = [
            ((names[0] if len(set(names)) == 1 else alike) or "(the model)", str(len(names)), *row)
            for (alike, *row), names in rows.items()
        ]
        table = as_table([("module", "sites", "pattern", "line", "outcome"), *lines])
        ran, fused = sum(site.runs > 0 for site in self.sites), len(self.fused)
        summary = f"{ran} ran, {fused - ran} not reached" if is_after_call else f"{fused} fused"
        return f"{table}\n{summary}, {len(self.skipped)} skipped"
