"""Finds the sites among a forward's steps, and puts a kernel at each."""

import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from torchops._elementwise.trace import MAX_INPUTS
from torchops._fuse import activations, formulas, kernels, recompute
from torchops._fuse.program import Activation, Method, Ref, Step, call, unpack
from torchops._fuse.trace import Tracer
from torchops._torch_private import parameters_of, runs_only_forward

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_ADDS = (operator.add, operator.iadd, torch.add, Method("add"), Method("add_"))
_ADDS_IN_PLACE = (operator.iadd, Method("add_"))
_MULS = (operator.mul, torch.mul, Method("mul"))
_CHUNKS = (torch.chunk, Method("chunk"))
_PASS_ON = (F.dropout, Method("to"), Method("contiguous"))
_STOCK_HOLDS_OUTPUT = ("sigmoid", "tanh")
_HOLDS_MORE = "it could hold more for the backward"
_HOLDS_INPUT = (*activations.COMPOSITES, "hardswish")


class Finding(NamedTuple):
    pattern: str
    reason: str = ""  # why it is left alone, if it is


class Rewrite:
    """`steps` is the forward with its sites fused, and `findings` lists them."""

    def __init__(self, tracer: Tracer, recompute: bool) -> None:
        self._tracer = tracer
        self.steps = list(tracer.steps)
        self.findings: dict[tuple[Ref, bool], Finding] = {}
        self.covered: list[Ref] = []  # children that are part of a finding
        if self._formula():
            return
        made: list[tuple[Step, Activation]] = []
        for step in list(self.steps):
            if act := step.act:
                fused = self._gate(step, act) or self._conv(step, act) or self._residual(step, act)
                if not fused and act.composite and act.module is None:
                    self._note(step, act.name, act)
                made.append((fused or step, act))
        for step, act in made if recompute else ():
            # Only these hold, for their own backward, what it takes to make their output again.
            is_gate = isinstance(step.target, (kernels.Gate, kernels.PackedGate))
            if is_gate or (step.act and act.name in _HOLDS_INPUT and not act.inplace):
                self._recompute(step, act)

    def _note(self, site: Step, pattern: str, act: Activation, reason: str = "") -> None:
        self.findings[site.result, bool(reason)] = Finding(pattern, reason)
        if act.module is not None and not (reason and act.composite):
            self.covered.append(act.module)

    def _users(self, ref: Ref) -> list[Step]:
        return [step for step in self.steps for used in step.uses() if used == ref]

    def _source(self, value: object) -> Step | None:
        return next((s for s in self.steps if type(value) is Ref and s.result == value), None)

    def _feeder(self, value: object, user: Step) -> Step | None:
        """The step that makes `value`, if `user` alone takes it."""
        step = self._source(value)
        alone = step and step.path == user.path and len(self._users(step.result)) == 1
        return step if alone else None

    def _child(self, step: Step | None) -> Any:
        """The module, if the step calls one on a single value."""
        if step and step.target is call and len(step.args) == 2 and not step.kwargs:
            return self._tracer.values[step.args[0]]
        return None

    def _ask(self, step: Step, question: Callable[[Any], bool]) -> bool:
        """About the child that `step` calls."""
        return bool(self._tracer.ask(step.args[0], question))

    def _between(self, first: Step, last: Step) -> list[Step]:
        return self.steps[self.steps.index(first) + 1 : self.steps.index(last)]

    def _merge(self, steps: list[Step], target: Any, *args: Any) -> Step:
        """One step, in the place of the last of `steps`, for them all."""
        merged = replace(steps[-1], target=target, args=args, kwargs={}, act=None)
        self.steps[self.steps.index(steps[-1])] = merged
        self.steps = [step for step in self.steps if step not in steps]
        return merged

    def _formula(self) -> bool:
        """A forward that is elementwise from end to end."""
        steps = formulas.find(self.steps, self._tracer.inputs)
        if steps is None or len(steps) < 2:
            return False
        operands = formulas.operands(steps)
        builtin = activations.collapse(steps, operands[0], steps[-1].result)
        if builtin and builtin.act:
            self._note(self._merge(steps, builtin.target, *operands), builtin.act.name, builtin.act)
            return True
        reason = ""
        if len(operands) > MAX_INPUTS:
            reason = f"it takes more than {MAX_INPUTS} tensors"
        elif formulas.holds_output_alone(steps, self._tracer.inputs):
            reason = _HOLDS_MORE
        else:
            self._merge(steps, kernels.UserDefined(formulas.as_function(steps)), *operands)
        finding = Finding(f"formula of {len(steps)} ops", reason)
        self.findings[steps[-1].result, bool(reason)] = finding
        return True

    def _conv(self, step: Step, act: Activation) -> Step | None:
        source = self._feeder(step.args[0], step)
        conv = self._child(source)
        if not source or not isinstance(conv, _CONVOLUTIONS) or self._ask(source, _lacks_bias):
            return None
        pattern, reason = f"conv bias + {act.name}, on cuDNN", ""
        if type(conv) not in _CONVOLUTIONS or not self._ask(source, runs_only_forward):
            reason = "the convolution has hooks, or a class of its own"
        elif self._ask(source, _is_depthwise):
            reason = "a depthwise convolution adds its own bias"
        elif act.name in _STOCK_HOLDS_OUTPUT:
            reason = _HOLDS_MORE
        elif self._between(source, step):
            reason = "other work lies between the two"
        self._note(step, pattern, act, reason)
        return None if reason else self._merge([source, step], kernels.ConvBias(step), *source.args)

    def _residual(self, step: Step, act: Activation) -> Step | None:
        add = self._feeder(step.args[0], step)
        if not add or add.target not in _ADDS or add.kwargs or self._between(add, step):
            return None
        if act.name not in kernels.TWO_SLOPES:
            return None  # the op would hold both terms, where the stock model holds their sum
        sources = [self._source(arg) for arg in add.args]
        if not any(sources):
            return None
        if [type(arg) for arg in add.args] != [Ref, Ref] or any(
            source and source.target is getattr for source in sources
        ):
            return None
        writes = add.target in _ADDS_IN_PLACE
        watch: tuple[Ref, ...] = ()
        if writes and not act.inplace:
            source = self._feeder(add.args[0], add)
            if not source or self._child(source) is None:
                return None
            given = source.args[1]
            if given not in self._tracer.inputs and not self._feeder(given, source):
                return None
            watch = (source.args[0], *self._tracer.inputs)
        self._note(step, f"residual + {act.name}", act)
        kernel = kernels.Residual(step, add.target, writes and act.inplace)
        return self._merge([add, step], kernel, *add.args, *watch)

    def _gate(self, step: Step, act: Activation) -> Step | None:
        users = self._users(step.result)
        if len(users) != 1 or users[0].target not in _MULS or users[0].path != step.path:
            return None
        mul, gate = users[0], step.args[0]
        if mul.kwargs or len(mul.args) != 2:
            return None
        up = mul.args[mul.args[0] == step.result]
        halves = [self._half(value) for value in (gate, up)]
        makers = [self._child(self._source(value)) for value in (gate, up)]
        if not all(half or _is_projection(m) for half, m in zip(halves, makers, strict=True)):
            return None
        pattern = f"gate with {act.name}"
        # The activation moves to the product's place, past whatever makes `up`.
        passed = [each.result for each in self._between(step, mul)]
        if not self._feeder(gate, step) or (passed and (halves[0] or passed != [up])):
            self._note(mul, pattern, act, "other work lies between the activation and the product")
            return None
        source = self._source(gate)
        if act.inplace and not (
            source and type(makers[0]) is nn.Linear and self._ask(source, runs_only_forward)
        ):
            self._note(mul, pattern, act, "the activation writes to a tensor that others may see")
            return None

        self._note(mul, pattern, act)
        first, second = halves
        if (
            first
            and second
            and first[:2] == second[:2]
            and (first[2].args[1], second[2].args[1]) == (0, 1)
            and self._feeder(up, mul)
            and self._between(first[0], mul) == [first[1], first[2], second[2], step]
        ):
            merged = [*first, second[2], step, mul]
            return self._merge(merged, kernels.PackedGate(step), first[0].args[0])
        return self._merge([step, mul], kernels.Gate(step), gate, up)

    def _half(self, value: object) -> tuple[Step, Step, Step] | None:
        """The steps, if `value` is one name in `a, b = x.chunk(2, -1)`."""
        item = self._source(value)
        parts = item and item.target is operator.getitem and self._source(item.args[0])
        chunk = parts and parts.target is unpack and self._feeder(parts.args[0], parts)
        if not (item and parts and chunk and chunk.target in _CHUNKS and parts.args[1] == 2):
            return None
        given = {**dict(zip(("chunks", "dim"), chunk.args[1:], strict=False)), **chunk.kwargs}
        is_constant = all(type(number) is int for number in given.values())
        return (chunk, parts, item) if is_constant and given == {"chunks": 2, "dim": -1} else None

    def _drops(self, step: Step) -> bool:
        if step.target is F.dropout:
            return bool(step.kwargs.get("p", (*step.args, 0.5)[1]) != 0)
        return type(self._child(step)) is nn.Dropout and self._ask(step, _has_rate)

    def _recompute(self, made: Step, act: Activation) -> None:
        pattern = f"{'gate with ' * (made.act is None)}{act.name}, recomputed"
        consumers, reached = [], [made.result]
        for ref in reached:
            for user in self._users(ref):
                child = self._child(user)
                if self._drops(user):
                    self._note(made, pattern, act, "the Linear holds the output of a dropout")
                    return
                if type(child) is nn.Dropout or user.target in _PASS_ON:
                    reached.append(user.result)
                elif _is_linear(child):
                    consumers.append(user)
        if not consumers:
            return

        make = made.target if made.act is None else kernels.Activated(made).stock
        inputs = made.args if made.act is None else made.args[:1]
        recipe = self._tracer.ref_for(("recipe", made.result))
        remember = Step(recipe, made.path, recompute.remember, (make, made.result, *inputs))
        self.steps.insert(self.steps.index(made) + 1, remember)
        for step in consumers:
            self._merge([step], recompute.consume, recipe, *step.args)
        self._note(made, pattern, act)


def _lacks_bias(conv: nn.Conv2d) -> bool:
    return parameters_of(conv).get("bias", True) is None


def _is_depthwise(conv: nn.Conv2d) -> bool:
    return conv.groups == conv.in_channels > 1


def _has_rate(dropout: nn.Dropout) -> bool:
    return bool(dropout.p)


def _is_linear(module: nn.Module | None) -> bool:
    """A Linear, or what stands for one: transformers' Conv1D, an adapter around it."""
    if module is None:
        return False
    weight = parameters_of(module).get("weight", vars(module).get("weight"))
    return "in_features" in vars(module) or (isinstance(weight, torch.Tensor) and weight.ndim == 2)


def _is_projection(module: nn.Module | None) -> bool:
    return module is not None and any(map(_is_linear, module.modules()))
