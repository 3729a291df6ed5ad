"""Runs a schedule on real tensors, and tells the report what ran."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.nn import Parameter

from torchops._fuse import report
from torchops._fuse.deferred import Deferred
from torchops._fuse.recompute import Recipe
from torchops._fuse.schedule import Action
from torchops._torch_private import is_private

Choose = Callable[[bool], bool]


def run(
    actions: Sequence[Action], values: list[Any], choose: Choose, again: Deferred | None
) -> Recipe | None:
    """Gives each step that the model still holds its value. Returns the recipe for `again`."""
    recipe = counted = None
    for action in actions:
        first, last, also = values[action.first], values[action.last], action.also
        second: Any = also and values[also.slot]
        is_guarded = action.exposed or action.overwritten
        inputs = _guarded(action, values, choose) if is_guarded else action.inputs_of(values)
        result, reason = None, action.reason
        try:
            result = action.make(*inputs) if inputs else None
        except (IndexError, RuntimeError, TypeError, ValueError) as error:
            if not (action.kernel and is_refusal(error)):
                raise
        if result is None:
            reason = report.REFUSED if inputs else report.VISIBLE
            _run_stock(action, values)
        elif also:
            values[action.last], values[also.slot] = result
        else:
            values[action.last] = result
            if last is again and action.keeps_inputs and inputs:
                recipe = Recipe(action.pattern, action.make, inputs, result)
        if site := last.step.sites.get(first.owner) or first.step.site(first.owner):
            if action.kernel and not reason:
                (counted := site).count(action.pattern)
            elif site is not counted:
                site.reason = reason or site.reason or report.APART
        if action.is_live:
            last.value = values[action.last]
        if also and also.is_live:
            second.value = values[also.slot]
        inputs = result = None
        for i in action.frees:
            values[i] = None
    return recipe


def is_refusal(error: Exception) -> bool:
    """Whether a kernel raised it. The stock ops then give the result, or their own error."""
    return str(error).startswith("torchops")


def _guarded(action: Action, values: list[Any], choose: Choose) -> Sequence[Any] | None:
    """A site's inputs, with copies of those that it saves and the model may yet write to.

    None if the kernel would skip a write that some code could see.
    """
    for i in action.overwritten:
        if not choose(is_private(values, i)):
            return None
    copies = {}
    for i, is_shared in action.exposed:
        if is_shared or type(values[i]) is Parameter or not choose(is_private(values, i)):
            copies[i] = values[i].clone()
    return [*map(copies.get, action.inputs, action.inputs_of(values))]


def _run_stock(action: Action, values: list[Any]) -> None:
    for step in action.steps:
        values[step.slot] = step.run([values[x.slot] for x in step.args])
        for x in step.args:
            if x in action.steps and x.users[-1] is step and x is not action.also:
                values[x.slot] = None
