"""The walk over a model: every module is planned before any is changed."""

import inspect
from types import FunctionType
from typing import cast

from torch import nn

from torchops._fuse import classes
from torchops._fuse.plans import Plan
from torchops._fuse.reads import stock_class
from torchops._fuse.report import Report, Site
from torchops._torch_private import runs_only_forward

# A forward that is skipped is worth a line in the report if it names one of these.
_ACTIVATIONS = {"relu", "relu_", "relu6", "leaky_relu", "gelu", "silu", "mish", "hardswish"}


def fuse_modules(model: nn.Module, recompute: bool) -> Report:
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
            reason = (
                "alone, it is one pass already" if runs_only_forward(module) else "it has hooks"
            )
            sites.append((module, Site(name, "activation", reason)))
        if not derived:
            wanted = plan.steps and not obstacle
            changes.append((module, classes.fused_class(kind, recompute) if wanted else kind))

    _change(changes)
    for module in plans:
        classes.switch(module, on=True)
    listed = [site for module, site in sites if id(module) not in covered]
    return Report([s for s in listed if not s.reason], [s for s in listed if s.reason])


def unfuse_modules(model: nn.Module) -> None:
    _change([(module, stock_class(type(module))) for module in model.modules()])
    for module in filter(classes.is_built_on_fused, model.modules()):
        classes.switch(module, on=False)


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
