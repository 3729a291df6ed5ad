"""A module's fused forward for one way of calling it, made again when the module has changed."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from torchops._fuse.bytecode import Refusal
from torchops._fuse.emit import Program, emit
from torchops._fuse.program import Ref
from torchops._fuse.reads import Reads
from torchops._fuse.sites import Finding, Rewrite
from torchops._fuse.trace import Tracer

_MAX_PLANS = 16
Signature = tuple[int, tuple[str, ...]]  # the number of positional tensors, and the others' names


class Plan:
    def __init__(self, module: nn.Module, signature: Signature, recompute: bool) -> None:
        self.signature = signature
        self.reads = Reads()
        self.findings: list[Finding] = []
        self.covered: list[Ref] = []
        self.is_activation = False
        self.refusal = ""
        self.program: Program | None = None
        try:
            tracer = Tracer(module, self.reads, *signature)
            rewrite = Rewrite(tracer, recompute)
        except Refusal as refusal:
            self.refusal = str(refusal)
        except Exception as error:  # of the forward's own code, which was given stand-ins
            self.refusal = f"it raises {type(error).__name__} when traced"
        else:
            self.inputs, self.findings = tracer.inputs, list(rewrite.findings.values())
            self.covered = rewrite.covered
            self.is_activation = len(rewrite.steps) == 2 and bool(
                rewrite.steps[0].act or self.findings
            )
            if any(not finding.reason for finding in self.findings):
                self.program = emit(rewrite.steps)


class Plans(list[Plan]):
    """Those of one module. A copy of the module starts with none."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Plans, ()

    def run(
        self, module: nn.Module, recompute: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """The forward's result, or NotImplemented if the call is one for the stock forward."""
        given = (*args, *kwargs.values())
        for x in given:
            if type(x) not in (Tensor, nn.Parameter) or x.is_nested:
                return NotImplemented
        if torch._C._are_functorch_transforms_active():
            return NotImplemented
        signature = (len(args), tuple(kwargs))
        for plan in self:
            if plan.signature == signature and (values := plan.reads.repeat(module)):
                break
        else:
            if len(self) == _MAX_PLANS:
                warnings.warn(
                    f"torchops.fuse: a {type(module).__name__} has changed {_MAX_PLANS} times, and "
                    "runs unfused from here. A number that keeps changing should be a buffer",
                    stacklevel=1,
                )
                return NotImplemented
            plan = Plan(module, signature, recompute)
            self.append(plan)
            values = plan.reads.repeat(module)
        if plan.program is None or values is None:
            return NotImplemented
        values.update(zip(plan.inputs, given, strict=True))
        return plan.program(values)
