"""What each of PyTorch's tracers is shown.

Dynamo, torch.export and torch.jit.trace get the reference: Inductor can fuse it with its
neighbours, and an exported graph loads without torchops. torch.fx gets one node for a call, so that
the traced module still runs the fused kernel.
"""

import sys
from typing import Any, NoReturn, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from torchops._interop.description import Op
from torchops._interop.stock_class import torch_class
from torchops._torch_private import (
    base_of,
    has_forward_hooks,
    is_exporting,
    is_jit_tracing,
    run_outside_graph,
    unrecorded,
)


def _is_size(arg: object) -> bool:
    return isinstance(arg, Tensor) and arg.dim() == 0 and arg.dtype == torch.int64


def _refuse_a_slice_for_onnx(op: Op, destination: Tensor | None) -> None:
    base = None if destination is None else base_of(destination)
    if base is not None and base.numel() != destination.numel() and torch.onnx.is_in_onnx_export():  # type: ignore[union-attr]
        raise RuntimeError(
            f"torchops.{op.name}: the TorchScript-based ONNX exporter would lose this write to a "
            "slice. Export with dynamo=True, or assign a new result to the slice"
        )


def inline(
    op: Op, args: tuple[Any, ...], inplace: bool, out: Tensor | None, accumulate: bool
) -> Tensor:
    """Checks the arguments, out of the tracer's sight, and then runs the reference."""
    check, inplace = op.check, bool(inplace)
    if not is_dynamo_compiling() and is_jit_tracing():  # where a size is a 0-d tensor
        args = (args[0], *(arg.double() if _is_size(arg) else arg for arg in args[1:]))
        with unrecorded():
            _refuse_a_slice_for_onnx(op, args[0] if inplace else out)
    sample = op.for_checks(args)
    if is_dynamo_compiling() and is_exporting():  # which would keep any node
        run_outside_graph(check, *sample, in_place=inplace, into=out)
    elif is_dynamo_compiling():
        check(*sample, in_place=inplace, into=out)  # a node with no result, dropped later
    elif all(isinstance(arg, Tensor) for arg in args if hasattr(arg, "__torch_function__")):
        with unrecorded():
            check.decompose(*sample, in_place=inplace, into=out)
    return op.inline(*args, inplace=inplace, out=out, accumulate=accumulate)


def leaf(name: str, /, *args: Any, **kwargs: Any) -> Tensor:
    """A torch.fx node that calls `torchops.<name>`, or the drop-in module that is being traced."""
    proxies: list[Proxy] = []
    torch.fx.node.map_aggregate(
        (args, kwargs), lambda a: isinstance(a, Proxy) and proxies.append(a)
    )
    tracer = proxies[0].tracer
    if isinstance(args[0], Proxy) and (node := call_of_drop_in(args[0])) is not None:
        return node
    function = getattr(sys.modules["torchops"], name)
    return cast(Tensor, tracer.create_proxy("call_function", function, args, kwargs))


def call_of_drop_in(input: Any, *more: Any) -> Tensor | None:
    """A node that calls the child which torch.fx is in, if that is a drop-in with no hooks.

    torch.fx keeps a stock module whole, and graph passes such as quantisation look for it. A hook
    or a wrapper of its forward is being traced, and a call of the module would run it again.
    """
    tracer = input.tracer
    path, kind = tracer.scope.module_path, tracer.scope.module_type
    if not path or torch_class(kind) is kind:
        return None
    module = tracer.root.get_submodule(path)
    if has_forward_hooks(module) or "forward" in vars(module):
        return None
    return cast(Tensor, tracer.create_proxy("call_module", path, (input, *more), {}))


def leaf_of_op(
    op: Op, args: tuple[Any, ...], inplace: bool, out: Tensor | None, accumulate: bool
) -> Tensor:
    """A torch.fx node that calls the op's Python function."""
    named = op.as_keywords(dict(zip(op.arguments[1:], args[1:], strict=False)))
    if inplace and op.new is not None:
        named["inplace"] = True
    if out is not None:
        named.update(out=out, accumulate=accumulate)
    return leaf(op.name, args[0], **named)


def refuse_script(*_: object) -> NoReturn:
    """Raises. It serves as `__prepare_scriptable__`, which torch.jit.script calls first."""
    raise RuntimeError(
        "torchops: torch.jit.script cannot take torchops' Python functions or modules. Use "
        "torch.export or torch.jit.trace, or call torch.ops.torchops in the scripted code"
    )
