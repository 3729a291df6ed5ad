"""Runs the norms and the loss on PyTorch's OpInfo and ModuleInfo samples, beside the stock ones.

It is a script, which takes a device, since importing those tables changes PyTorch's global flags.
"""

import copy
import itertools
import sys

import torch
import torch.nn.functional as F
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves, tree_map_only

import torchops

DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
FUNCTIONS = {
    "nn.functional.batch_norm": (torchops.batch_norm, F.batch_norm),
    "nn.functional.group_norm": (torchops.group_norm, F.group_norm),
    "nn.functional.layer_norm": (torchops.layer_norm, F.layer_norm),
    "nn.functional.rms_norm": (torchops.rms_norm, F.rms_norm),
    "nn.functional.cross_entropy": (torchops.cross_entropy, F.cross_entropy),
}


def copied(given, dtype=None):
    def one(x):
        own = dtype if dtype and x.is_floating_point() else x.dtype
        return x.detach().to(own, copy=True).requires_grad_(x.requires_grad)

    return tree_map_only(torch.Tensor, one, given)


def outcome(function, args, kwargs, module=None):
    """The result, each gradient and each tensor that may have been updated; or the error's type."""
    try:
        out = function(*args, **kwargs)
    except (RuntimeError, ValueError) as error:
        return type(error)
    tensors = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]
    tensors += [*module.parameters(), *module.buffers()] if module else []
    leaves = [x for x in tensors if x.requires_grad]
    # These weights are exact in every dtype.
    grad = (torch.arange(out.numel(), device=out.device) % 7 - 3).view(out.shape).to(out.dtype)
    if not out.numel():  # of which some stock backwards fail
        return [out, *tensors]
    return [out, *tensors, *torch.autograd.grad(out, leaves, grad)]


def compare(found, exact, dtype, what):
    """`exact` is the stock outcome in float64."""
    if isinstance(exact, type) or isinstance(found, type):
        assert found is exact, f"{what}: {found}, but stock gives {exact}"
        return
    assert found[0].dtype == dtype
    # Sets of two or three values magnify a rounding by up to 1 / sqrt(eps).
    tolerance = {torch.float64: 1e-9, torch.float32: 2e-4}.get(dtype, 2 * torch.finfo(dtype).eps)
    for ours, theirs in zip(found, exact, strict=True):
        theirs = theirs.double()
        size = theirs.nan_to_num(0, 0, 0).abs().max().item() if theirs.numel() else 0
        torch.testing.assert_close(
            ours.double(),
            theirs,
            rtol=0,
            atol=tolerance * max(size, 1),
            equal_nan=True,
            msg=lambda text: f"{what}: {text}",
        )


def check_functions(device):
    count = 0
    for info, dtype in itertools.product(op_db, DTYPES):
        if info.name not in FUNCTIONS or info.variant_test_name:
            continue
        ours, stock = FUNCTIONS[info.name]
        for sample in info.reference_inputs(device, dtype, requires_grad=True):
            call = (sample.input, *sample.args), sample.kwargs
            # Only some releases refuse such an eps.
            if (
                info.name.endswith(("batch_norm", "group_norm"))
                and sample.kwargs.get("eps", 1) <= 0
            ):
                continue
            compare(
                outcome(ours, *copied(call)),
                outcome(stock, *copied(call, torch.float64)),
                dtype,
                sample.summary(),
            )
            count += 1
        for bad in info.error_inputs(device) if info.error_inputs_func else ():
            sample = bad.sample_input
            if not sample.input.numel():  # which torch 2.11 takes, and so a drop-in must
                continue
            assert outcome(ours, (sample.input, *sample.args), sample.kwargs) is bad.error_type, (
                bad.error_regex
            )
    return count


def check_modules(device):
    count, names = 0, ("BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "GroupNorm")
    alone = "LayerNorm", "RMSNorm", "CrossEntropyLoss"  # which no NormAct joins
    for info, dtype, training in itertools.product(module_db, DTYPES, (True, False)):
        name = info.module_cls.__name__
        if name not in (*names, *alone, "InstanceNorm1d", "InstanceNorm2d", "InstanceNorm3d"):
            continue
        for sample in info.module_inputs_func(
            info, device=device, dtype=dtype, requires_grad=True, training=training
        ):
            made = sample.constructor_input
            kind = getattr(torchops.nn, name, info.module_cls)
            ours = kind(*made.args, **made.kwargs).to(device, dtype).train(training)
            stock = (
                info.module_cls(*made.args, **made.kwargs).to(device, torch.float64).train(training)
            )
            joined = torchops.nn.NormAct(copy.deepcopy(ours), "identity")
            call = sample.forward_input.args, sample.forward_input.kwargs
            exact = outcome(stock, *copied(call, torch.float64), stock)
            for module in (ours,) * (name in names + alone) + (joined,) * (name not in alone):
                compare(
                    outcome(module, *copied(call), module), exact, dtype, f"{name}, {sample.desc}"
                )
                count += 1
    return count


if __name__ == "__main__":
    print(check_functions(sys.argv[1]), check_modules(sys.argv[1]))
