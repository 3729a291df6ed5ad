"""`fuse` and `unfuse`: the walk over a model, and the report."""

import inspect
from dataclasses import dataclass
from types import FunctionType
from typing import NamedTuple, cast

from torch import nn

from torchops._fuse import classes
from torchops._fuse.plans import Plan
from torchops._fuse.reads import is_plain, stock_class
from torchops._inspection import as_table

# A forward that is skipped is worth a line in the report if it names one of these.
_ACTIVATIONS = {"relu", "relu_", "relu6", "leaky_relu", "gelu", "silu", "mish", "hardswish"}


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


def fuse(model: nn.Module, recompute: bool = False) -> Report:
    """Makes `model` run fused kernels where they gain, in place, and reports the sites.

    Parameters, buffers, children and hooks stay as they are.

    Args:
        recompute: Also free the output of an activation or a gate that feeds a Linear, and make it
            again in the Linear's backward.
    """
    _check("fuse", model)
    if not isinstance(recompute, bool):
        raise TypeError(f"torchops.fuse: recompute must be True or False, but is {recompute!r}")
    sites: list[tuple[nn.Module, Site]] = []
    covered: set[int] = set()  # activations that a site of their parent's accounts for
    changes = []
    plans = {m: Plan(m, _required_inputs(type(m)), (), recompute) for m in model.modules()}
    for name, module in model.named_modules():
        kind = stock_class(type(module))
        plan = plans[module]
        derived = classes.is_built_on_fused(module)
        obstacle = "" if derived else classes.obstacle(module)
        covered |= {id(child) for child in plan.covered if not obstacle}
        for pattern, reason in plan.findings:
            sites.append((module, Site(name, pattern, reason or obstacle)))
        if plan.refusal and (
            any(plans[m].is_activation for m in module.children())
            or not _ACTIVATIONS.isdisjoint(_forward(kind).__code__.co_names)
        ):
            sites.append((module, Site(name, "forward", plan.refusal)))
        elif not plan.findings and plan.is_activation:
            reason = "alone, it is one pass already" if is_plain(module) else "it has hooks"
            sites.append((module, Site(name, "activation", reason)))
        if not derived:
            wanted = plan.steps and not obstacle
            changes.append((module, classes.fused_class(kind, recompute) if wanted else kind))

    _change(changes)
    for module in plans:
        classes.switch(module, on=True)
    listed = [site for module, site in sites if id(module) not in covered]
    return Report([s for s in listed if not s.reason], [s for s in listed if s.reason])


def unfuse(model: nn.Module) -> None:
    """Gives each module that `fuse` changed its stock class again."""
    _check("unfuse", model)
    _change([(module, stock_class(type(module))) for module in model.modules()])
    for module in filter(classes.is_built_on_fused, model.modules()):
        classes.switch(module, on=False)


def _check(op: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"torchops.{op}: model must be a torch.nn.Module, but is a {type(model).__name__}"
        )


def _change(changes: list[tuple[nn.Module, type[nn.Module]]]) -> None:
    before = [(module, type(module)) for module, _ in changes]
    try:
        for module, kind in changes:
            classes.become(module, kind)
    except BaseException:
        for module, kind in before:
            classes.become(module, kind)
        raise


def _forward(kind: type[nn.Module]) -> FunctionType:
    forward = inspect.unwrap(inspect.getattr_static(kind, "forward"))
    return cast(FunctionType, forward if inspect.isfunction(forward) else nn.Identity.forward)


def _required_inputs(kind: type[nn.Module]) -> int:
    forward = _forward(kind)
    return max(forward.__code__.co_argcount - len(forward.__defaults__ or ()) - 1, 1)
