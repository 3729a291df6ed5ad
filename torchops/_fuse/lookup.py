"""What a survey can know of a value without running any of the model's code."""

import ast
import builtins
import contextlib
import inspect
import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from torchops._fuse.deferred import Deferred
from torchops._fuse.ops import (
    CONSTANTS,
    LOSS,
    NORMS,
    PLAIN_LOOPS,
    REDUCTIONS,
    ROW_NORMS,
    Op,
)

_MATRIX, _ROW, _COLUMN, _VECTOR = map(torch.Size, ([256, 256], [1, 256], [256, 1], [256]))
_CPU = torch.device("cpu")


@dataclass(eq=False)
class Unknown:
    """A value that only a call will show. It may be a tensor, so it describes itself as one."""

    shape: torch.Size = _MATRIX
    dtype: torch.dtype = torch.float32
    device: torch.device = _CPU
    requires_grad: bool = True
    layout: torch.layout = torch.strided
    is_nested: bool = False
    is_gate: bool = False  # whether it is a sigmoid, which a product is likely to broadcast
    is_permuted: bool = False  # whether it is a view with its axes in another order

    def stride(self) -> tuple[int, ...]:
        return *self.shape[1:], 1


def row() -> Unknown:
    """One that broadcasts."""
    return Unknown(_ROW)


# Unknown values that are no tensors: a dtype, and whatever is made of sizes and flags.
DTYPE, NUMBER = object(), object()
LOUD = object()  # stands for an attribute that code may compute
_OF_TENSORS = {"dtype": DTYPE, **dict.fromkeys(("shape", "ndim", "device", "is_cuda"), NUMBER)}
_OPERATORS: dict[type, Any] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Eq: operator.eq},
    **{ast.Div: operator.truediv, ast.USub: operator.neg, ast.Not: operator.not_},
    **{ast.Lt: operator.lt, ast.Gt: operator.gt, ast.LtE: operator.le, ast.GtE: operator.ge},
    **{ast.NotEq: operator.ne, ast.In: lambda a, b: a in b, ast.NotIn: lambda a, b: a not in b},
}


def is_known(x: Any) -> bool:
    return type(x) not in (Unknown, Deferred) and x is not DTYPE and x is not NUMBER


def is_constant(x: Any) -> bool:
    return type(x) in CONSTANTS or (type(x) is tuple and all(map(is_constant, x)))


def may_be_tensor(x: Any) -> bool:
    return issubclass(type(x), (Tensor, Unknown, Deferred))


def either(chosen: Any, others: Iterable[Any]) -> Any:
    """A value after a fork. The chosen way's is kept, unless a later test would then be decided."""
    if not is_constant(chosen) or all(x is chosen for x in others):
        return chosen
    return Unknown() if chosen is None else NUMBER


def stand_ins(op: Op, args: list[Any], names: tuple[str, ...]) -> list[Any]:
    """A step's arguments, as a schedule takes them. A parameter is taken to broadcast."""
    plain = {id(DTYPE): torch.bfloat16, id(NUMBER): 0.123}
    args = [x.value or x if type(x) is Deferred else plain.get(id(x), x) for x in args]
    args = [Unknown(_ROW) if issubclass(type(x), Tensor) else x for x in args]
    args = [Unknown(_COLUMN) if type(x) is Unknown and x.is_gate else x for x in args]
    if op.name in (*NORMS, *ROW_NORMS, *REDUCTIONS, LOSS):
        return _of_reduction(op, args, names)
    mask = {"where": int(bool(op.method)), "masked_fill": 1}.get(op.name, len(args))
    if mask < len(args) and type(args[mask]) is Unknown:
        args[mask] = Unknown(dtype=torch.bool, requires_grad=False)
    return args


def _of_reduction(op: Op, args: list[Any], names: tuple[str, ...]) -> list[Any]:
    """Arguments that suit a matrix. A norm in evaluation mode takes one, and has the same sites."""
    usual: dict[str, Any] = {"training": False, "use_input_stats": False, "num_groups": 1}
    usual |= dict.fromkeys(("running_mean", "running_var"), Unknown(_ROW, requires_grad=False))
    usual |= dict.fromkeys(("momentum", "eps"), 0.1)
    usual |= {"dim": -1, "normalized_shape": (256,), "cudnn_enable": True}
    usual |= {"target": Unknown(_VECTOR, torch.int64, requires_grad=False)}
    usual |= {"ignore_index": -100, "reduction": "mean", "label_smoothing": 0.0}
    given = {i: name for name, i in op.named(range(len(args)), names).items()}
    if op.name not in NORMS:
        vector = Unknown(_VECTOR, requires_grad=op.name != LOSS)
        usual |= {
            given[i]: vector
            for i in given
            if i and type(args[i]) is Unknown and given[i] not in usual
        }
    return [usual.get(given.get(i, ""), x) for i, x in enumerate(args)]


def result_of(made_by: object) -> Unknown:
    """That of an op with this name, or of a layer that is not followed."""
    last = (items(made_by) or [None])[-1]
    is_gate = isinstance(last, (nn.Sigmoid, nn.Hardsigmoid))
    return Unknown(is_gate=is_gate or (type(made_by) is str and made_by.endswith("sigmoid")))


def compute(op: Any, *args: Any) -> Any:
    """The result of an operator of the syntax tree, or of a function of `math`."""
    if isinstance(op, (ast.Is, ast.IsNot)) and all(map(is_known, args)):
        return (args[0] is args[1]) == isinstance(op, ast.Is)
    function = op if getattr(op, "__self__", None) is math else _OPERATORS.get(type(op))
    if function and all(map(is_constant, args)):
        with contextlib.suppress(ArithmeticError, TypeError, ValueError):
            return function(*args)
    is_arithmetic = isinstance(op, (ast.operator, ast.Invert, ast.Eq, ast.NotEq))
    return Unknown() if is_arithmetic and any(map(may_be_tensor, args)) else NUMBER


def contents(cell: CellType) -> Any:
    with contextlib.suppress(ValueError):
        return cell.cell_contents
    return Unknown()


def variable(function: FunctionType, name: str) -> Any:
    """One from outside the function."""
    if name in (free := function.__code__.co_freevars) and function.__closure__:
        return contents(function.__closure__[free.index(name)])
    return function.__globals__.get(name, vars(builtins).get(name, Unknown()))


def attribute(owner: Any, name: str) -> Any:
    if may_be_tensor(owner) or not is_known(owner):
        return item(owner, ...) if name in ("T", "mT") else _OF_TENSORS.get(name, LOUD)
    if type(owner) is super:
        bases = owner.__self_class__.__mro__  # type: ignore[attr-defined]
        later = bases[bases.index(owner.__thisclass__) + 1 :]  # type: ignore[attr-defined]
        found = next((vars(base)[name] for base in later if name in vars(base)), None)
        return MethodType(found, owner.__self__) if type(found) is FunctionType else LOUD  # type: ignore[attr-defined]
    found = inspect.getattr_static(owner, name, LOUD)
    if issubclass(type(owner), nn.Module) and (found is LOUD or name == "training"):
        with contextlib.suppress(AttributeError):
            return NUMBER if name == "training" else nn.Module.__getattr__(owner, name)
    if not hasattr(type(found), "__get__"):
        return found
    is_on_class = found is inspect.getattr_static(type(owner), name, None)
    if type(found) is staticmethod or (is_on_class and type(found) in (FunctionType, classmethod)):
        return found.__get__(owner, type(owner))
    return LOUD if is_on_class else found


def items(container: Any) -> list[Any] | None:
    """Those of a container of modules, or of a short sequence."""
    if getattr(type(container), "__iter__", None) not in PLAIN_LOOPS:
        return None
    return [*container] if isinstance(container, nn.Module) or len(container) <= 64 else None


def paired(callee: Any, args: list[Any]) -> Any:
    """What `zip` or `enumerate` would give."""
    lists = [items(x) or [Unknown()] * 64 for x in args]
    if callee is enumerate:
        lists = [[NUMBER] * 64, *lists[:1]]
    return (*zip(*lists, strict=False),) if any(map(items, args)) else Unknown()


def view(x: Any, method: str) -> Any:
    if type(found := item(x, ...)) is Unknown:
        found.is_permuted = method in ("permute", "transpose")
    return found


def item(container: Any, index: Any) -> Any:
    kind = type(container)
    if (
        issubclass(kind, dict)
        and is_constant(index)
        and (found := dict.get(container, index)) is not None
    ):
        if kind is not dict and type(found) is type and issubclass(found, nn.Module):
            nn.Module.__init__(found := object.__new__(found))  # a registry that makes its modules
        return found
    if kind is nn.ModuleDict and type(index) is str and index in container:
        return container[index]
    if (known := items(container)) and type(index) is int and -len(known) <= index < len(known):
        return known[index]
    if known and issubclass(type(known[0]), nn.Module):  # any of them is as good a guess
        return (*known,) if type(index) is slice else known[0]
    if kind is Unknown and type(index) is tuple and any(each is None for each in index):
        return Unknown(_ROW, is_gate=container.is_gate)  # A new axis is there to broadcast.
    is_kept = container is NUMBER or issubclass(kind, Tensor)  # A view of a parameter is like it.
    return container if is_kept else Unknown(is_gate=kind is Unknown and container.is_gate)
