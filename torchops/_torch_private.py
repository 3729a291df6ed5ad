"""Every private PyTorch API that the Python package uses.

These may change in any release, so this is the file to check against a new one. Each has no public
twin, or only one that is too slow to call for every op. Whatever an eager call reaches is an alias
or an `attrgetter`, since neither adds a Python frame.

Dynamo, Inductor and torch.distributed are never imported at the top: that would take seconds.
"""

# ruff: noqa: ANN401 (these parts of torch have no types to name)

import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter, methodcaller
from typing import Any

import torch
from torch import Tensor, compiler, nn
from torch._C import _autograd
from torch._decomp import decomposition_table as decomposition_table
from torch._ops import OperatorBase as OperatorBase
from torch._ops import OpOverload as OpOverload
from torch._ops import OpOverloadPacket as OpOverloadPacket
from torch._prims_common import suggest_memory_format as suggest_memory_format
from torch._subclasses.functional_tensor import FunctionalTensor as FunctionalTensor
from torch.autograd import forward_ad
from torch.autograd.graph import _engine_run_backward
from torch.nn.modules import module as every_module
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

# ---- Global state

is_any_autocast_enabled = torch._C._is_any_autocast_enabled
is_cudnn_enabled = torch._C._get_cudnn_enabled
is_jit_tracing = torch._C._is_tracing
is_in_torch_func = torch._C._are_functorch_transforms_active
# Whether CUDA's autocast runs `F.rms_norm` in float32, which depends on the release.
AUTOCAST_WIDENS_RMS_NORM: bool = torch._C._dispatch_has_kernel_for_dispatch_key(
    "aten::rms_norm", "AutocastCUDA"
)


def is_transformed() -> bool:
    """Whether a transform of torch.func, or forward-mode autograd, is active."""
    return is_in_torch_func() or forward_ad._current_level >= 0


def _read_exporting_flag() -> bool:
    return compiler._is_exporting_flag  # type: ignore[attr-defined, no-any-return, unused-ignore]


# Whether torch.export is running. In torch 2.11, Dynamo takes the public function to be true under
# torch.compile as well, so the flag behind it is read in the versions that have one.
is_exporting = (
    _read_exporting_flag if hasattr(compiler, "_is_exporting_flag") else compiler.is_exporting
)

# The modules whose wrappers let torch.no_grad(), autocast and the like be decorators.
HOMES_OF_CONTEXT_DECORATORS = ("torch.utils._contextlib", "torch.amp.autocast_mode")

# ---- Modes and tracers

DisableTorchDispatch = torch._C._DisableTorchDispatch
DisableTorchFunction = torch._C.DisableTorchFunction
disable_dispatch_modes = _disable_current_modes
# The `__torch_function__` of a subclass that intercepts nothing, such as Parameter.
disabled_torch_function = torch._C._disabled_torch_function_impl


count_dispatch_modes = torch._C._len_torch_dispatch_stack
has_any_function_mode = torch._C._is_torch_function_mode_enabled


def has_function_mode() -> bool:
    """Whether a TorchFunctionMode is active, other than the one that sets the default device."""
    return has_any_function_mode() and any(
        type(torch._C._get_function_stack_at(i)) is not DeviceContext
        for i in range(torch._C._len_torch_function_stack())
    )


class EagerDispatchMode(TorchDispatchMode):
    """A dispatch mode that does not hide its handler from Dynamo, which would import Dynamo."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


@contextmanager
def unrecorded() -> Iterator[None]:
    """Hides calls from TorchScript's tracer and from every `__torch_function__`."""
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        with DisableTorchFunction():
            yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


# ---- Autograd

current_autograd_node = torch._C._current_autograd_node


def run_backward(
    roots: Sequence[Any],
    grads: Sequence[Tensor],
    leaves: Sequence[Tensor],
    *,
    retain_graph: bool,
    create_graph: bool,
) -> list[Tensor | None]:
    """As `torch.autograd.grad` with `allow_unused=True`.

    That function spends half a second importing sympy, and turns off the innermost function mode.
    """
    return list(
        _engine_run_backward(
            (*roots,), (*grads,), retain_graph, create_graph, (*leaves,), True, False
        )
    )


# The innermost pair of saved-tensor hooks, or None.
saved_tensors_hooks: Callable[[], Any] = functools.partial(
    _autograd._top_saved_tensors_default_hooks,  # type: ignore[attr-defined, unused-ignore]
    True,
)


def can_add_saved_tensors_hooks() -> bool:
    """Whether saved-tensor hooks are allowed here, and no others are active."""
    hooks: Any = _autograd
    return bool(hooks._saved_tensors_hooks_is_enabled() and saved_tensors_hooks() is None)


def choices_of_checkpoint() -> Callable[[bool], bool]:
    """A function that gives back its argument, unless a checkpointed region is being run again.

    It then gives what it was given in the first run, in the same order.
    """
    hooks = saved_tensors_hooks()
    if hooks is None or getattr(hooks[0], "__module__", "") != "torch.utils.checkpoint":
        return bool
    pack = inspect.unwrap(hooks[0])
    if "choose" not in vars(pack):
        cells = dict(zip(pack.__code__.co_freevars, pack.__closure__, strict=True))
        is_first = "frame" in cells
        region = (
            cells["frame"].cell_contents if is_first else cells["target_frame_ref"].cell_contents()
        )
        choices: list[bool] = vars(region).setdefault("torchops_choices", [])
        again = iter(choices)

        def record(choice: bool) -> bool:
            choices.append(choice)
            return choice

        pack.choose = record if is_first else lambda choice: next(again, choice)
    return pack.choose  # type: ignore[no-any-return]


# ---- Tensors

# Autograd clears it on a tensor that a custom Function has marked as dirty.
HOOKS_ATTRIBUTE = "_backward_hooks"
BASE_ATTRIBUTE = "_base"
# The tensor that a view was made from, or None.
base_of: Callable[[Tensor], Tensor | None] = attrgetter(BASE_ATTRIBUTE)
# A count of the writes to a tensor and to its views.
version_of: Callable[[Tensor], int] = attrgetter("_version")
is_view: Callable[[Tensor], bool] = methodcaller("_is_view")
# Whether it is one of autograd's tensors of zeros, which have no memory.
is_zero_tensor: Callable[[Tensor], bool] = methodcaller("_is_zerotensor")


def _holders(tensors: list[Any], index: int) -> tuple[int, ...]:
    """Counts of what holds a tensor, its memory and its base: in Python, and in C++."""
    x = tensors[index]
    if x.layout is not torch.strided or x.is_nested:
        return (0,)
    storage, base = x.untyped_storage(), x._base
    counts = sys.getrefcount(x), x._use_count(), torch._C._storage_Use_Count(storage._cdata)
    counts += sys.getrefcount(storage), weakref.getweakrefcount(x)  # type: ignore[assignment]
    is_whole = storage.resizable() and storage.nbytes() == x.nbytes  # and not, say, NumPy's
    return (
        *counts,
        is_whole,
        *(() if base is None else (sys.getrefcount(base), base._use_count())),
    )


@functools.cache
def _fewest_holders() -> set[tuple[int, ...]]:
    """Those of a new tensor and of a new view. They are measured, since releases differ."""
    with disable_dispatch_modes(), DisableTorchFunction(), torch.inference_mode(False):
        return {_holders([torch.empty(1)], 0), _holders([torch.empty(1).view(1, 1)], 0)}


def is_private(tensors: list[Any], index: int, references: int = 1) -> bool:
    """Whether nothing can reach a tensor's memory but so many references, the list's included."""
    count, *others = _holders(tensors, index)
    return (count - references + 1, *others) in _fewest_holders()


def test_for_tensors_like(*tensors: Tensor) -> Callable[..., bool]:
    """A test of as many tensors: whether they are distinct, and each is like its place's.

    It compares class, dtype, device, sizes, strides and `requires_grad`, in one call. It must not
    be given a tensor without strides, such as a nested one, for which it may abort the process.
    """
    guards: Any = torch._C._dynamo.guards  # which does not import Dynamo
    test = guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return test.check  # type: ignore[no-any-return]


# Attributes that make `isinstance` take a tensor for a Parameter, or for a Buffer.
PARAMETER_MARK, BUFFER_MARK = "_is_param", "_is_buffer"

ragged_axis: Callable[[Tensor], int] = attrgetter("_ragged_idx")
# A jagged tensor's shortest and longest row. Each is None unless it has been computed already.
known_row_lengths: Callable[[Tensor], tuple[int | None, int | None]] = attrgetter(
    "_maybe_min_seqlen", "_maybe_max_seqlen"
)

# This rank's part of a DTensor, with no autograd node between the two.
local_shard: Callable[[Tensor], Any] = attrgetter("_local_tensor")


def is_pending(value: object) -> bool:
    """Whether it is the result of a collective that may not have finished."""
    module = sys.modules.get("torch.distributed._functional_collectives")
    return module is not None and type(value) is module.AsyncCollectiveTensor


# ---- Ops

schema_of: Callable[[Any], torch.FunctionSchema] = attrgetter("_schema")
# The C++ function that an overload calls. Calling it directly saves a Python frame.
function_of: Callable[[Any], Callable[..., Any]] = attrgetter("_op")
# As in "aten::add".
name_of_packet: Callable[[Any], str] = attrgetter("_qualified_op_name")
# Removes all that a library has registered.
destroy_library: Callable[[torch.library.Library], None] = methodcaller("_destroy")


def name_of_op(function: object) -> str:
    """The name of an entry of torch.ops, less its overload. Empty for any other function."""
    packet = function.overloadpacket if isinstance(function, OpOverload) else function
    return name_of_packet(packet) if isinstance(packet, OpOverloadPacket) else ""


# ---- Modules

CHILDREN_ATTRIBUTE = "_modules"
# A module's own children by name. The public iterators skip None and repeats.
children_of: Callable[[nn.Module], dict[str, nn.Module | None]] = attrgetter(CHILDREN_ATTRIBUTE)
# Its own parameters likewise.
parameters_of: Callable[[nn.Module], dict[str, Tensor | None]] = attrgetter("_parameters")


def check_input_rank(norm: Any, x: Tensor) -> None:
    """Raises as a batch or instance norm's forward does, if `x` has too few axes or too many."""
    norm._check_input_dim(x)


def is_unbatched(instance_norm: Any, x: Tensor) -> bool:
    return bool(x.dim() == instance_norm._get_no_batch_dim())


def has_no_hooks(module: nn.Module) -> bool:
    """Whether a call of the module is a call of `module.forward`, and nothing else."""
    state = module.__dict__
    return not (
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        or every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
        or state.get("_compiled_call_impl")
        or (kind := type(module)).__call__ is not nn.Module._wrapped_call_impl
        or kind._call_impl is not nn.Module._call_impl
    )


def runs_only_forward(module: nn.Module) -> bool:
    """Whether a call of the module is a call of its class's forward, and nothing else."""
    return has_no_hooks(module) and "forward" not in vars(module)


def has_forward_hooks(module: nn.Module) -> bool:
    """Whether a forward hook may run in a call of the module, or of a module within it."""
    if module._forward_hooks or module._forward_pre_hooks:
        return True
    if every_module._global_forward_hooks or every_module._global_forward_pre_hooks:
        return True
    children = module._modules
    return bool(children) and any(
        has_forward_hooks(child) for child in children.values() if child is not None
    )


# ---- Dynamo and Inductor


def is_dynamo_recording() -> bool:
    """Whether Dynamo is running an op on fake tensors, to add it to a graph of torch.compile."""
    utils = sys.modules.get("torch._dynamo.utils")
    return utils is not None and utils.get_current_node() is not None and not is_exporting()


def guard_recorded_graph(holds: Callable[[], bool], description: str) -> None:
    """Makes the graph that Dynamo is recording valid only while `holds()` is true.

    The graph is also kept out of AOTAutograd's cache on disk, which knows nothing of this guard.
    """
    from torch._dynamo.guards import install_guard
    from torch._dynamo.source import GlobalStateSource
    from torch._dynamo.symbolic_convert import InstructionTranslator

    def add_guard(builder: Any, guard: Any) -> None:
        builder.guard_manager.root.add_lambda_guard(lambda _: holds(), [description], None)

    install_guard(GlobalStateSource().make_guard(add_guard))
    InstructionTranslator.current_tx().output.root_tracer.graph.call_function(_not_cacheable)


def _not_cacheable() -> None:
    """Does nothing. AOTAutograd caches no graph that calls a function which it does not know."""


def run_outside_graph(op: Any, *args: Any, **kwargs: Any) -> None:
    """In code that Dynamo is tracing, runs a composite op on fake tensors and records no node."""
    torch._dynamo.comptime.comptime(_run_on_examples)


def _run_on_examples(frame: Any) -> None:
    """Dynamo runs this, and does not trace it. `frame` has the locals of `run_outside_graph`."""
    given = [frame.get_local(name).as_proxy() for name in ("args", "kwargs")]
    args, kwargs = torch.fx.node.map_arg(
        torch.fx.node.map_aggregate(given, lambda arg: getattr(arg, "node", arg)),
        lambda node: node.meta["example_value"],
    )
    frame.get_local("op").as_python_constant().decompose(*args, **kwargs)


def stored_by_inductor(x: Tensor) -> Tensor:
    """`x`, which Inductor must write to memory and may not compute again inside its users."""
    from torch._inductor.inductor_prims import force_stride_order

    return force_stride_order(x, torch.empty_like(x).stride())  # type: ignore[no-any-return]
