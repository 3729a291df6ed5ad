"""What a call saves for its backward, and what it launches."""

import torch


def saved_by(function):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t) or t.detach(), lambda t: t
    ):
        out = function()
    return out, saved


def launches(function):
    """The names of the loops that `function` runs, in order, and of the stock ops that it calls."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    names = [event.name for event in sorted(profile.events(), key=lambda e: e.time_range.start)]
    loops = ("flat", "rows", "planes", "strided", "sum")
    ours = [name.removeprefix("torchops::") for name in names]
    return [name for name in ours if name in loops], {n for n in names if n.startswith("aten::")}
