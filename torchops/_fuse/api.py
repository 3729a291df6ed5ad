"""The two public functions. They import the rest when called, to keep `import torchops` quick."""

from typing import TYPE_CHECKING

from torch import nn

if TYPE_CHECKING:
    from torchops._fuse.report import Report


def fuse(model: nn.Module, recompute: bool = False) -> "Report":
    """Makes `model` run fused kernels where they gain, in place, and reports the sites.

    Parameters, buffers, children and hooks stay as they are.

    Args:
        recompute: Also free the output of an activation or a gate that feeds a Linear, and make it
            again in the Linear's backward.
    """
    _check("fuse", model)
    if not isinstance(recompute, bool):
        raise TypeError(f"torchops.fuse: recompute must be True or False, but is {recompute!r}")
    from torchops._fuse.model import fuse_modules

    return fuse_modules(model, recompute)


def unfuse(model: nn.Module) -> None:
    """Gives each module that `fuse` changed its stock class again."""
    _check("unfuse", model)
    from torchops._fuse.model import unfuse_modules

    unfuse_modules(model)


def _check(op: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"torchops.{op}: model must be a torch.nn.Module, but is a {type(model).__name__}"
        )
