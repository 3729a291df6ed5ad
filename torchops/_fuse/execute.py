"""Runs a schedule on real tensors, and tells the report what ran."""

from collections.abc import Callable
from typing import Any

from torchops._fuse import report
from torchops._fuse.deferred import Deferred
from torchops._fuse.recompute import Recipe
from torchops._fuse.schedule import Action, schedule
from torchops._torch_private import is_private

Choose = Callable[[bool], bool]


def run(values: list[Any], entries: Any, choose: Choose, again: Deferred | None) -> Recipe | None:
    """Gives each step that the model still holds its value. Returns the recipe for `again`."""
    recipe = counted = None
    for action in schedule(entries):
        slot = action.steps[-1].slot
        first, last = values[action.steps[0].slot], values[slot]
        inputs = _inputs(action, values, choose)
        result = _make(action, inputs) if inputs else None
        reason, also = action.reason, action.also
        second: Any = also and values[also.slot]
        if result is None:
            reason = report.REFUSED if inputs else report.VISIBLE
            for step in action.steps:
                values[step.slot] = step.run([values[x.slot] for x in step.args])
                for x in step.args:
                    if x in action.steps and x.users[-1] is step and x is not also:
                        values[x.slot] = None
        elif also:
            values[slot], values[also.slot] = result
        else:
            values[slot] = result
            if last is again and action.keeps_inputs and inputs:
                recipe = Recipe(action.pattern, action.make, inputs, result)
        if site := last.step.sites.get(first.owner) or first.step.site(first.owner):
            if action.kernel and not reason:
                (counted := site).count(action.pattern)
            elif site is not counted:
                site.reason = reason or site.reason or report.APART
        if action.steps[-1].is_live:
            last.value = values[slot]
        if also and also.is_live:
            second.value = values[also.slot]
        inputs = result = None
        for i in action.frees:
            values[i] = None
    return recipe


def _inputs(action: Action, values: list[Any], choose: Choose) -> list[Any] | None:
    """None if the kernel would skip a write that some code could see."""
    for i in action.overwritten:
        if not choose(is_private(values, i)):
            return None
    copies = [
        i for i, is_shared in action.exposed if is_shared or not choose(is_private(values, i))
    ]
    return [values[i].clone() if i in copies else values[i] for i in action.inputs]


def _make(action: Action, inputs: list[Any]) -> Any:
    """None if a kernel refuses. The stock ops then give the result, or their own error."""
    try:
        return action.make(inputs)
    except (IndexError, RuntimeError, TypeError, ValueError) as error:
        if action.kernel and str(error).startswith("torchops"):
            return None
        raise
