"""cuDNN's activation call, from the library that torch has loaded, for dense tensors."""

import ctypes
import functools
from ctypes import byref, c_double, c_float, c_void_p

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

# Each function's cudnnActivationMode_t, and its coefficient.
MODES = {"sigmoid": (0, 0), "relu": (1, 0), "tanh": (2, 0), "relu6": (3, 6), "elu": (4, 1)}
_DTYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 9}
_ONE, _ZERO = c_float(1), c_float(0)


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(f"libcudnn.so.{torch.backends.cudnn.version() // 10000}")


def _call(name: str, *args: object) -> None:
    if status := getattr(_library(), f"cudnn{name}")(*args):
        raise RuntimeError(f"cudnn{name} failed with status {status}")


def _create(kind: str) -> c_void_p:
    made = c_void_p()
    _call(f"Create{kind}", byref(made))
    return made


@functools.cache
def _handle() -> c_void_p:
    return _create("")


@functools.cache
def _function(act: str, propagate_nan: bool) -> c_void_p:
    made, (mode, coefficient) = _create("ActivationDescriptor"), MODES[act]
    _call("SetActivationDescriptor", made, mode, int(propagate_nan), c_double(coefficient))
    return made


@functools.cache
def _layout(dtype: torch.dtype, rows: int, columns: int) -> c_void_p:
    made = _create("TensorDescriptor")
    _call("SetTensor4dDescriptor", made, 0, _DTYPES[dtype], rows, 1, 1, columns)
    return made


def _run(direction: str, function: c_void_p, *inputs: Tensor) -> Tensor:
    out = torch.empty_like(inputs[0])
    layout = _layout(out.dtype, len(out), out.numel() // len(out))
    *read, layout, written = (v for t in (*inputs, out) for v in (layout, c_void_p(t.data_ptr())))
    _call("SetStream", _handle(), c_void_p(torch.cuda.current_stream().cuda_stream))
    scaled = byref(_ONE), *read, byref(_ZERO), layout, written
    _call(f"Activation{direction}", _handle(), function, *scaled)
    return out


class _Activation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, x: Tensor, function: c_void_p) -> Tensor:
        out = _run("Forward", function, x)
        ctx.save_for_backward(out, x)
        ctx.function = function
        return out

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor) -> tuple[Tensor, None]:
        out, x = ctx.saved_tensors
        return _run("Backward", ctx.function, out, grad, x), None


def activation(x: Tensor, act: str, *, propagate_nan: bool = True) -> Tensor:
    return _Activation.apply(x, _function(act, propagate_nan))
