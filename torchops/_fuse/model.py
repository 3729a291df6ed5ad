"""The walk over a model: every module is surveyed before any is changed."""

from typing import Any

from torch import nn

from torchops._fuse import classes, exact_class
from torchops._fuse.findings import Findings, is_surveyed
from torchops._fuse.report import Report
from torchops._fuse.survey import twin_of
from torchops._fuse.twins import Twins, stock_class


def fuse_modules(model: nn.Module, recompute: bool) -> Report:
    surveys = []
    for name, module in model.named_modules():
        findings = Findings(name, module, Twins(recompute))
        for method, function in classes.methods_of(type(module)).items():
            if is_surveyed(module, function):
                findings.twins[method] = twin_of(function, (module,), findings)
        surveys.append((module, findings))
    covered = {id(m) for _, findings in surveys for row in findings.rows() for m in row.children}
    # Code that looks at a class may compare a module that it looks up, or any of a class it names.
    asked = set().union(*(findings.asked for _, findings in surveys))
    kinds = {stock_class(type(module)) for module, _ in surveys}
    looks = {kind: exact_class.looks_of(kind) for kind in kinds}
    named: set[str] = set()
    for module, _ in surveys:
        named.update(exact_class.compared_by(module, looks[stock_class(type(module))]))

    changes, sites = [], []
    for module, findings in surveys:
        kind, obstacle = stock_class(type(module)), ""
        has_sites = any(twin.has_sites for twin in findings.twins.values())
        if has_sites and (id(module) in asked or kind.__name__ in named):
            obstacle = "the model asks for its exact class"
        elif has_sites and not classes.is_built_on_fused(module):
            obstacle = classes.obstacle(module) or exact_class.obstacle(kind, looks[kind])
        is_fused = has_sites and not obstacle
        if is_fused and not classes.is_built_on_fused(module):
            kind = classes.fused_class(kind)
        changes.append((module, kind, findings.twins if is_fused else None))
        for site, *_ in findings.rows() if id(module) not in covered else ():
            site.reason = site.reason or obstacle
            sites.append(site)
    _change(changes)
    return Report(sites, [findings.twins for _, findings in surveys])


def unfuse_modules(model: nn.Module) -> None:
    _change([(module, stock_class(type(module)), None) for module in model.modules()])


def _change(changes: list[Any]) -> None:
    done = []
    try:
        for module, kind, twins in changes:
            done.append((module, *classes.change(module, kind, twins)))
    except BaseException:
        for before in done:
            classes.change(*before)
        raise
