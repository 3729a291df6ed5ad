"""Puts a user-defined op in torch.ops, as a composite that calls it."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from torchops._elementwise.results import as_list
from torchops._python import signature_of
from torchops._torch_private import (
    OpOverload,
    OpOverloadPacket,
    destroy_library,
    guard_recorded_graph,
    is_dynamo_recording,
    name_of_op,
    name_of_packet,
    schema_of,
    version_of,
)

_TYPES = {
    "Tensor": "Tensor",
    "float": "Scalar",
    "int": "Scalar",
    "bool": "bool",
    "str": "str",
    "dtype": "ScalarType",
}
_UNALTERED = (int, float, bool, str, torch.SymInt, torch.SymFloat)
# As in define_composite of csrc/runtime/registration.h, and the key of torch.jit.trace.
_KEYS = (
    "CompositeImplicitAutograd",
    "FuncTorchBatchedDecomposition",
    "Batched",
    "Functionalize",
    "Tracer",
)


@dataclass
class _Registration:
    schemas: list[str]
    library: torch.library.Library
    op: Callable[..., Any]
    signature: inspect.Signature
    kinds: dict[str, str]  # each argument's type in the first schema
    kernel: Callable[..., Any]

    def dispatched(self, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = _with_defaults(self.signature, args, kwargs)
        return self.kernel(*args, **kwargs)

    def is_altered(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], *, none_is_default: bool
    ) -> bool:
        """An argument that the function lacks is left for the dispatcher to refuse."""
        return any(
            not none_is_default and _has_hidden_default(self.signature.parameters[name])
            if value is None
            else _is_altered(value, self.kinds[name])
            for name, value in (*zip(self.kinds, args, strict=False), *kwargs.items())
            if name in self.kinds
        )


_registered: dict[str, _Registration] = {}
# Libraries whose names have moved. Freeing one would drop the new op's entry from torch.ops.
_retired: list[torch.library.Library] = []


def resolve(value: Any) -> Any:
    """The op that was registered, if `value` is its entry in torch.ops. Otherwise `value`."""
    found = _registered.get(name_of_op(value))
    return found.op if found else value


def _literal(default: object) -> str | None:
    """A default as a schema has it, if it can. Otherwise None stands for it there."""
    if type(default) in (bool, int, float) and abs(default) < 2**63:  # type: ignore[arg-type]
        return repr(default)
    plain = type(default) is str and re.fullmatch(r"\w*", default, re.ASCII)
    return f'"{default}"' if plain else None


def _has_hidden_default(parameter: inspect.Parameter) -> bool:
    default = parameter.default
    return default is not parameter.empty and default is not None and not _literal(default)


def _with_defaults(
    signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The same arguments, with its default for each None that stands for one in the schema."""
    bound = signature.bind(*args, **kwargs)
    for key, value in bound.arguments.items():
        if value is None and _has_hidden_default(signature.parameters[key]):
            bound.arguments[key] = signature.parameters[key].default
    return bound.args, bound.kwargs


def _argument(parameter: inspect.Parameter, unannotated: str) -> str:
    """Its type comes from its annotation, or else from its default."""
    annotation, default = parameter.annotation, parameter.default
    words = re.findall(r"\w+", getattr(annotation, "__name__", "") + " " + str(annotation))
    kinds = {_TYPES[word] for word in words if word in _TYPES}
    if not kinds and unannotated == "Tensor":
        kinds = {_TYPES.get(type(default).__name__, unannotated)}
    kind = kinds.pop() if len(kinds) == 1 else unannotated
    if default is parameter.empty:
        return f"{kind}{'?' if {'None', 'Optional'} & set(words) else ''} {parameter.name}"
    return f"{kind}? {parameter.name}={_literal(default)}"


def _effects(fn: Callable[..., Any], parameters: list[inspect.Parameter]) -> tuple[int, bool]:
    """The number of its results, and whether it writes to any argument.

    Both come from the annotation, or else from one run on small tensors.
    """
    annotation = signature_of(fn).return_annotation
    if annotation in (None, "None"):
        return 0, True
    if hasattr(annotation, "_fields"):
        return len(annotation._fields), False
    if "Tensor" in str(annotation) and "..." not in str(annotation):
        return str(annotation).count("Tensor"), False
    samples = {"Scalar": 1, "bool": False, "str": "", "ScalarType": torch.float32}
    arguments = {
        p: samples.get(_argument(p, "Tensor").split()[0], torch.ones((), device="cpu"))
        for p in parameters
        if p.default is p.empty
    }
    try:
        result = fn(
            *(value for p, value in arguments.items() if p.kind != p.KEYWORD_ONLY),
            **{p.name: value for p, value in arguments.items() if p.kind == p.KEYWORD_ONLY},
        )
    except Exception:  # the first call will say what is wrong
        return 1, False
    tensors = [x for x in arguments.values() if torch.is_tensor(x) and not x.is_inference()]
    return len(as_list(result)), result is None or any(map(version_of, tensors))


def _schemas(
    name: str, parameters: list[inspect.Parameter], outputs: int, writes: bool
) -> list[str]:
    """One that guesses the type of each unannotated argument, and one that takes any."""
    returns = "Tensor" if outputs == 1 else f"({', '.join(['Tensor'] * outputs)})"
    signatures = []
    for unannotated in ("Tensor", "Any"):
        arguments = [_argument(p, unannotated if i else "Tensor") for i, p in enumerate(parameters)]
        for i, text in enumerate(arguments if writes else ()):  # any tensor may be the one
            arguments[i] = re.sub("^Tensor", f"Tensor(a{i}!)", text)
        positional = sum(p.kind != p.KEYWORD_ONLY for p in parameters)
        if positional < len(arguments):
            arguments.insert(positional, "*")
        signatures.append(f"({', '.join(arguments)}) -> {returns}")
    tensors, anything = signatures
    return [name + tensors] + ([f"{name}.any{anything}"] if anything != tensors else [])


def _is_altered(value: object, kind: str) -> bool:
    """Whether the dispatcher would convert this value, for an argument of this type in a schema."""
    if kind in ("bool", "ScalarType"):
        return kind == "ScalarType" or type(value) is not bool
    return type(value) not in _UNALTERED and not hasattr(value, "__torch_function__")


class _Packet(OpOverloadPacket):
    """A formula's entry in torch.ops. It goes round the dispatcher if that would alter an argument.

    No type of a schema can prevent that: even `Any` turns a dtype into an int.
    """

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        found = _registered[name_of_packet(self)]
        if found.is_altered(args, kwargs, none_is_default=False):
            return found.kernel(*args, **kwargs)
        return super().__call__(*args, **kwargs)


class _Overload(OpOverload):
    """The same for one overload, whose caller may pass the None that stands for a default."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        found = _registered[schema_of(self).name]
        if found.is_altered(args, kwargs, none_is_default=True):
            return found.dispatched(*args, **kwargs)
        return super().__call__(*args, **kwargs)


def _guard(name: str, op: Any) -> None:
    """Keeps torch.compile from reusing its code for a named op whose formula has changed.

    Dynamo records a call of `torch.ops.mylib.snake` by that name alone, so its own guards would
    miss an edit or a changed constant.
    """
    op._look_outside()
    guards = op._state[0]
    guard_recorded_graph(
        lambda: _registered[name].op is op and all(read() is seen for read, seen in guards),
        f"the formula of {name} is unchanged",
    )


def register(name: str, op: Callable[..., Any], fn: Callable[..., Any]) -> bool:
    """Returns whether the schema lets the op write to its arguments.

    A name that is given again, as when a notebook's cell is run twice, moves to the new op.
    """
    label = f"torchops.elementwise(name={name!r})"
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_]\w*::[A-Za-z_]\w*", name, re.ASCII):
        raise ValueError(f"{label}: a name must be two identifiers, as in 'mylib::snake'")
    namespace, short = name.split("::")
    if namespace in ("aten", "prim", "prims", "torchops"):
        raise ValueError(f"{label}: the namespace {namespace!r} is taken. Choose one of your own")
    signature = signature_of(fn)
    parameters = list(signature.parameters.values())
    if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) or not p.name.isascii() for p in parameters):
        raise ValueError(
            f"{label}: each argument needs an ASCII name of its own, but they are {signature}"
        )
    outputs, writes = _effects(fn, parameters)
    schemas = _schemas(short, parameters, outputs, writes)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_recording():
            _guard(name, op)
        result = op(*args, **kwargs)
        results = as_list(result)
        if len(results) != outputs:
            raise RuntimeError(
                f"{label}: its schema has {outputs} results, but it returned {len(results)}. "
                "Annotate its return type"
            )
        return results[0] if outputs == 1 else tuple(results) or None

    old = _registered.get(name)
    if old and old.schemas == schemas:
        old.op, old.signature, old.kernel = op, signature, kernel
        return writes
    if old:
        _retired.append(_registered.pop(name).library)
        destroy_library(old.library)
    library = torch.library.Library(namespace, "FRAGMENT")
    kinds = {p.name: _argument(p, "Tensor").split()[0].rstrip("?") for p in parameters}
    new = _Registration(schemas, library, op, signature, kinds, kernel)
    for schema in schemas:
        library.define(schema, tags=torch.Tag.pt2_compliant_tag)
        overload = schema.partition("(")[0]
        for key in _KEYS:
            library.impl(overload, new.dispatched, key)
    packet = getattr(getattr(torch.ops, namespace), short)
    _registered[name] = new
    packet.__class__ = _Packet
    for overload in packet.overloads():
        getattr(packet, overload).__class__ = _Overload
    return writes
