"""Follows one module's forward with stand-ins, so that nothing runs but its own bytecode.

Children are called and not entered, unless they are activations. Both ways of an `if` on a
run-time value are followed.
"""

import functools
import inspect
import math
from collections.abc import Callable, Hashable
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, cast

from torch import Tensor, nn

from torchops._fuse import activations, effects, formulas, reads
from torchops._fuse.bytecode import Refusal, survey
from torchops._fuse.program import (
    Method,
    Ref,
    Step,
    Values,
    branch,
    call,
    finish,
    leaves,
    map_leaves,
)
from torchops._fuse.reads import MISSING, SELF
from torchops._fuse.standins import Known, StandIn, Symbol
from torchops._torch_private import children_of, has_forward_hooks, runs_only_forward

_MAX_PATHS = 16
_MAX_STEPS = 2000
_ON_CONTAINERS = (len, enumerate, zip, reversed, tuple, list)
_PURE = (*_ON_CONTAINERS, abs, bool, float, int, max, min, pow, range, round)


def _forward_of(module: nn.Module) -> object:
    """The stock one, also where the module's class is derived from a fused class."""
    for kind in type(module).__mro__:
        if "forward" in kind.__dict__:
            break
    return kind.__dict__.get("_torchops_stock", kind).forward


def _is_torchs(function: object) -> bool:
    owner = getattr(function, "__objclass__", function)
    return str(getattr(owner, "__module__", "")).partition(".")[0] in ("torch", "torchops")


def input_refs(count: int) -> list[Ref]:
    return [Ref(SELF + 1 + i) for i in range(count)]


class Tracer:
    """`steps` holds every path of the forward, for `count` tensors and then those in `names`."""

    def __init__(
        self, module: nn.Module, log: list[reads.Read], count: int, names: tuple[str, ...]
    ) -> None:
        self._log = log
        self.values: Values = {SELF: module}  # of the reads
        self.inputs = input_refs(count + len(names))
        self._refs: dict[Hashable, Ref] = {ref: ref for ref in (SELF, *self.inputs)}

        found: dict[Ref, Step] = {}
        failures: list[Exception | None] = []
        self._pending: list[tuple[bool, ...]] = [()]
        for _ in range(_MAX_PATHS):
            self._route = self._pending.pop()
            self._path: tuple[bool, ...] = ()
            self._steps: list[Step] = []
            self._called: list[tuple[Ref, object]] = []
            self._inlining: list[Ref | None] = []
            self._recorded = 0
            this = Known(self, SELF)
            given = [Symbol(self, ref) for ref in self.inputs]
            forward = self.read(this, reads.APPLY, _forward_of)
            keywords = dict(zip(names, given[count:], strict=True))
            try:
                self.record(finish, self._enter(forward, (this, *given[:count]), keywords))
                failures.append(None)
            except Exception as failure:
                if not self._leave_to_stock():
                    raise
                failures.append(failure)
            found.update((step.result, step) for step in self._steps)
            if not self._pending:
                if all(failures):
                    raise cast(Exception, failures[0])
                self.steps = list(found.values())
                return
        raise Refusal("it has too many branches")

    def _leave_to_stock(self) -> bool:
        """Ends a path that fails, as an `assert` does, if the forward can still start afresh."""
        self._steps = [step for step in self._steps if step.path != self._path]
        if not self._path or not all(step.target in formulas.HARMLESS for step in self._steps):
            return False
        self._steps.append(Step(self.ref_for(self._path), self._path, finish, (NotImplemented,)))
        return True

    def ref_for(self, key: Hashable) -> Ref:
        return self._refs.setdefault(key, Ref(len(self._refs)))

    def read(self, owner: Known, getter: reads.Getter, key: Any) -> Any:
        ref = self.ref_for((owner.ref_, getter, key))
        if ref not in self.values:
            self.values[ref] = getter.get(self.values[owner.ref_], key)
            self._log.append(reads.Read(ref, owner.ref_, getter, key, self.values[ref]))
        value = self.values[ref]
        if isinstance(value, Tensor):
            # Read again in its turn: a hook of a child that ran earlier may have replaced it.
            return self.record(getattr if getter is reads.ATTRIBUTE else getter.get, owner, key)
        return value if value is MISSING or reads.is_constant(value) else Known(self, ref)

    def attribute(self, owner: Known, name: str) -> Any:
        value = self.values[owner.ref_]
        member = inspect.getattr_static(type(value), name, None)
        if isinstance(member, property) or inspect.isfunction(
            getattr(type(member), "__get__", None)
        ):
            raise Refusal(f"it reads the property {name}")
        self.check_current(owner)
        is_child = (
            getattr(type(value), "__getattr__", None) is nn.Module.__getattr__
            and not hasattr(type(value), name)
            and children_of(value).get(name) is not None
        )
        found = self.read(owner, reads.NAMED_CHILD if is_child else reads.ATTRIBUTE, name)
        is_late = isinstance(value, nn.Module) and owner.ref_ not in self._inlining
        if is_late and not isinstance(found, StandIn) and name != "training":
            for ref, callee in self._called:
                if isinstance(callee, nn.Module) and self.ask(ref, has_forward_hooks):
                    raise Refusal(f"it reads {name} after a hook that may set it")
        if found is MISSING:
            raise AttributeError(name)
        return found

    def check_current(self, owner: Known) -> None:
        effects.check_owner(self.values[owner.ref_], self._called)

    def ask(self, owner: Ref, question: Callable[[Any], Any]) -> Any:
        """The answer for something that was read. The plan then depends on it."""
        return self.read(Known(self, owner), reads.APPLY, question)

    def record(self, target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Symbol:
        self._recorded += 1
        if self._recorded > _MAX_STEPS:
            raise Refusal("it is too long")
        plain_args, plain_kwargs = map_leaves(self._as_argument, (args, kwargs))
        act = activations.single(target, plain_args, plain_kwargs)
        result = self.ref_for((self._path, self._recorded))
        self._steps.append(Step(result, self._path, target, plain_args, plain_kwargs, act))
        if (act and act.inplace) or target == Method("add_"):
            args[0].bind_(result)  # for a caller that ignores the result
        return Symbol(self, result)

    def _as_argument(self, leaf: Any) -> Any:
        if isinstance(leaf, StandIn):
            return leaf.ref_
        if not reads.is_constant(leaf):
            raise Refusal("it passes on an object of its own making")
        return leaf

    def decide(self, condition: Symbol) -> bool:
        if self._inlining:
            raise Refusal("it branches on a computed value")
        self.record(branch, condition)
        if len(self._path) == len(self._route):
            self._pending.append((*self._route, False))
            self._route += (True,)
        self._path = self._route[: len(self._path) + 1]
        return self._path[-1]

    def call(self, callee: Known, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        function = self.values[callee.ref_]
        if isinstance(function, nn.Module):
            return self._call_child(callee, args, kwargs)
        if type(function) is MethodType:
            if function.__name__ == "forward" and function.__self__ is not self.values[SELF]:
                raise Refusal("it calls a child's forward directly")
            return self._enter(callee.__func__, (callee.__self__, *args), kwargs)
        if type(function) is functools.partial:
            keywords = {
                name: self.read(callee.keywords, reads.ITEM, name)
                for name in self.read(callee.keywords, reads.APPLY, tuple)
            }
            return callee.func(*callee.args, *args, **{**keywords, **kwargs})
        if function is isinstance and not isinstance(args[0], Symbol):
            return isinstance(*map_leaves(self._as_value, args))
        if function in (getattr, hasattr) and isinstance(args[0], Known):
            return function(*args)
        if function in _PURE or getattr(function, "__module__", None) == math.__name__:
            on_container = function in _ON_CONTAINERS and not isinstance(args[0], Symbol)
            if on_container or all(map(reads.is_constant, leaves((args, kwargs)))):
                return function(*args, **kwargs)
            return self.record(function, *args, **kwargs)
        if function is isinstance or (_is_torchs(function) and not isinstance(function, type)):
            return self._call_outside(function, args, kwargs)
        if not isinstance(getattr(function, "__self__", None), (ModuleType, type(None))):
            raise Refusal(f"it calls the method {function.__name__}")
        if getattr(function, "__module__", None) == "builtins":
            raise Refusal(f"it calls {function.__name__}")
        if type(function) is FunctionType:
            inlined = self._try(callee, args, kwargs, None)
            if inlined is not MISSING:
                return inlined
        self._refuse_containers(args, kwargs)
        self._called.append((callee.ref_, function))
        return self._call_outside(function, args, kwargs)

    def _as_value(self, leaf: Any) -> Any:
        if not isinstance(leaf, Known) and not reads.is_constant(leaf):
            raise Refusal("it asks the type of a computed value")
        return self.values[leaf.ref_] if isinstance(leaf, Known) else leaf

    def _refuse_containers(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if any(type(arg) in (list, dict) for arg in (*args, *kwargs.values())):
            raise Refusal("it hands a list or a dict to code that may change it")

    def _call_outside(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Symbol:
        result = self.record(function, *args, **kwargs)
        given = map(self.values.get, self._steps[-1].uses())
        if any(isinstance(value, (nn.Module, MethodType)) for value in given):
            raise Refusal("it hands a module to code that may change it")
        return result

    def _call_child(self, callee: Known, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module = self.values[callee.ref_]
        if (
            len(args) == 1
            and not kwargs
            and _is_stateless(module)
            and self.ask(callee.ref_, runs_only_forward)
        ):
            forward = self.read(callee, reads.APPLY, _forward_of)
            inlined = self._try(forward, (callee, *args), {}, callee.ref_)
            if inlined is not MISSING:
                return inlined
        self._refuse_containers(args, kwargs)
        self._called.append((callee.ref_, module))
        return self.record(call, callee, *args, **kwargs)

    def _try(
        self, function: Known, args: tuple[Any, ...], kwargs: dict[str, Any], module: Ref | None
    ) -> Any:
        """Enters a helper, or a child. A child's steps are kept only if they are an activation."""
        start, called = len(self._steps), len(self._called)
        symbols = [(arg, arg.ref_) for arg in (*args, *kwargs.values()) if isinstance(arg, Symbol)]
        if any(type(arg) in (list, dict, tuple) for arg in (*args, *kwargs.values())):
            return MISSING
        self._inlining.append(module)
        try:
            result = self._enter(function, args, kwargs)
        except Exception:
            result = MISSING
        finally:
            self._inlining.pop()

        if isinstance(result, Symbol) and len(symbols) == 1:
            step = activations.collapse(self._steps[start:], symbols[0][1], result.ref_, module)
            if step:
                self._steps[start:] = [step]
                return result
        is_identity = len(self._steps) == start and any(result is symbol for symbol, _ in symbols)
        if is_identity or (result is not MISSING and module is None):
            return result
        del self._steps[start:], self._called[called:]
        for symbol, ref in symbols:
            symbol.bind_(ref)
        return MISSING

    def _enter(self, callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        function = self.values[callee.ref_]
        if type(function) is not FunctionType:
            raise Refusal("it is not written in Python")
        code = function.__code__
        if code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE):
            raise Refusal("it is a generator")
        found = survey(code)
        names = {name: self.read(callee, reads.GLOBAL, name) for name in found.globals}
        if any(value is MISSING for value in names.values()):
            raise Refusal("it names a global that does not exist")
        cells = [self.read(callee, reads.CELL, i) for i in range(len(code.co_freevars))]
        defaults = callee.__defaults__
        twin = FunctionType(
            code, names, None, defaults and tuple(defaults), tuple(map(CellType, cells))
        )
        if keywords := function.__kwdefaults__:
            holder = callee.__kwdefaults__
            twin.__kwdefaults__ = {name: self.read(holder, reads.ITEM, name) for name in keywords}

        for name, value in inspect.signature(twin).bind(*args, **kwargs).arguments.items():
            if isinstance(value, Symbol) and (
                name in found.owners or (name in found.compared and value.ref_ not in self.inputs)
            ):
                raise Refusal("it asks `is` of a computed value")
        return twin(*args, **kwargs)


def _is_stateless(module: nn.Module) -> bool:
    return next(module.parameters(), None) is None
