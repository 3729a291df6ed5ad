"""What a call saves for its backward, and what it launches."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import torchops


def has_clusters():
    """Whether there is a GPU that can hold a norm's set on chip."""
    return torch.cuda.is_available() and torch.cuda.get_device_capability() >= (9, 0)


def saved_by(function):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t) or t.detach(), lambda t: t
    ):
        out = function()
    return out, saved


def fused_ops(function, *args):
    """The op of each launch in a call, none of which may take the reference path."""
    report = torchops.explain(function, *args)
    assert all(launch.kernel != "reference" for launch in report)
    return [launch.op for launch in report]


def ops_seen(function, *args):
    """The names of the ops that a dispatch mode sees in a call."""
    seen = []

    class Log(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func.overloadpacket.__name__)
            return func(*args, **kwargs or {})

    with Log():
        function(*args)
    return seen


def launches(function):
    """The names of the loops that `function` runs, in order, and of the stock ops that it calls."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    names = [event.name for event in sorted(profile.events(), key=lambda e: e.time_range.start)]
    loops = ("flat", "rows", "planes", "strided", "sum", "finish", "bands", "on_chip")
    ours = [name.removeprefix("torchops::") for name in names]
    return [name for name in ours if name in loops], {n for n in names if n.startswith("aten::")}
