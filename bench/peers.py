"""The ways of computing a workload that are timed side by side."""

import functools
import importlib.util
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

import torchops
from bench import cudnn, transformer
from bench.formulas import Formula
from bench.norms import Norm
from bench.workloads import Workload

AnyWorkload = Workload | Formula | Norm | transformer.Step
HAS_LIGER = importlib.util.find_spec("liger_kernel") is not None


class Peer(NamedTuple):
    function: Callable[..., Tensor]
    # Applied to each operand, and to the incoming gradient, before the clock starts.
    prepare: Callable[[Tensor], Tensor] = lambda tensor: tensor
    waits: bool = False  # for the GPU, so that a CUDA graph cannot hold it


def _libraries(workload: Workload, device: str) -> dict[str, Peer]:
    if workload.bias or workload.residual or workload.offset or workload.chain > 1:
        return {}
    if workload.packed or workload.other_dtype or workload.dtype == torch.float64:
        return {}
    if workload.gated:
        if device != "cuda" or workload.act != "silu" or not HAS_LIGER:
            return {}
        from liger_kernel.ops.swiglu import LigerSiLUMulFunction

        # Its backward writes over its inputs, so it is given copies.
        return {"Liger": Peer(lambda x, up: LigerSiLUMulFunction.apply(x, up), torch.clone)}
    if device == "cuda" and workload.act in cudnn.MODES:
        return {"cuDNN": Peer(functools.partial(cudnn.activation, act=workload.act))}
    # These two are all that PyTorch differentiates on oneDNN's own tensors.
    if device == "cpu" and workload.act in ("relu", "gelu") and workload.dtype == torch.float32:
        return {"oneDNN": Peer(workload.stock, Tensor.to_mkldnn)}
    return {}


def peers_of(workload: AnyWorkload, device: str, *, with_compile: bool) -> dict[str, Peer]:
    peers = {"torchops": Peer(workload.fused), "eager": Peer(workload.stock)}
    if with_compile:
        torch.compiler.reset()
        # Else the cache on disk may answer with code for another instruction set, which crashes.
        torch.compiler.config.cache_key_tag = torch.backends.cpu.get_cpu_capability()
        peers["compile"] = Peer(torch.compile(workload.stock, dynamic=False))
    if isinstance(workload, Workload):
        peers |= _libraries(workload, device)
    elif isinstance(workload, Formula) and workload.built_in:
        peers["built-in"] = Peer(functools.partial(torchops.activation, act=workload.built_in))
    elif isinstance(workload, transformer.Step) and with_compile:  # Liger compiles too
        liger = device == "cuda" and HAS_LIGER and workload.liger()
        if liger:
            # Its loss writes over the logits, so it is given copies.
            peers["Liger"] = Peer(liger, torch.clone, waits=isinstance(workload, transformer.Loss))
    return peers
