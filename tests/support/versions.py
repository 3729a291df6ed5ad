"""Marks for tests of what only some supported versions of torch have."""

import pytest
import torch

# torch 2.16 has neither torch.jit.script nor torch.jit.trace.
needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript"
)


def marked(names):
    """`names` as a test's parameters. Those that end in "jit.trace" need TorchScript."""
    return [pytest.param(name, marks=marks_of(name)) for name in names]


def marks_of(name):
    return [needs_torchscript] if name.endswith("jit.trace") else []
