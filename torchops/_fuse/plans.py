"""A module's fused forward for one way of calling it, made again when the module has changed."""

import warnings
from typing import Any

from torch import nn

from torchops._fuse.bytecode import Refusal
from torchops._fuse.emit import STALE, TENSORS, Program, emit
from torchops._fuse.program import Step
from torchops._fuse.reads import Read
from torchops._fuse.sites import Finding, Rewrite
from torchops._fuse.trace import Tracer, input_refs

_MAX_PLANS = 16


class Plan:
    """For a call with `count` tensors, and one more for each of `keywords`."""

    def __init__(
        self, module: nn.Module, count: int, keywords: tuple[str, ...], recompute: bool
    ) -> None:
        self._inputs, self._keywords = input_refs(count + len(keywords)), keywords
        self._reads: list[Read] = []
        self.steps: list[Step] = []  # none if the stock forward is to run
        self.findings: list[Finding] = []
        self.covered: list[nn.Module] = []  # the activations that are part of a finding
        self.is_activation = False
        self.refusal = ""
        try:
            tracer = Tracer(module, self._reads, count, keywords)
            rewrite = Rewrite(tracer, recompute)
        except Refusal as refusal:
            self.refusal = str(refusal)
        except Exception as error:  # of the forward's own code, which was given stand-ins
            self.refusal = f"it raises {type(error).__name__} when traced"
        else:
            self.findings = list(rewrite.findings.values())
            self.covered = [tracer.values[ref] for ref in rewrite.covered]
            self.is_activation = len(rewrite.steps) == 2 and bool(
                rewrite.steps[0].act or self.findings
            )
            if any(not finding.reason for finding in self.findings):
                self.steps = rewrite.steps

    def program(self) -> Program:
        return emit(self._inputs, self._keywords, self._reads, self.steps)


class Programs(list[Program]):
    """Those of one module. A copy of the module starts with none."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Programs, ()

    def run_new(
        self, module: nn.Module, recompute: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """For a call that none fits. NotImplemented stands for the stock forward's result."""
        if any(type(x) not in TENSORS or x.is_nested for x in (*args, *kwargs.values())):
            return NotImplemented
        if len(self) >= _MAX_PLANS:
            warnings.warn(
                f"torchops.fuse: a {type(module).__name__} has changed {_MAX_PLANS} times, and "
                "runs unfused from here. A number that keeps changing should be a buffer",
                stacklevel=1,
            )
            return NotImplemented
        program = Plan(module, len(args), tuple(kwargs), recompute).program()
        self.append(program)
        result = program(module, args, kwargs)
        return NotImplemented if result is STALE else result
