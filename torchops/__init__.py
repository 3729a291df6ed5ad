"""Fused norms, activations, gates, rotary and loss, in the fewest passes over memory."""

import pkgutil

# Python started in a checkout imports these sources, and finds the libraries in the installed copy.
__path__ = pkgutil.extend_path(__path__, __name__)

from torchops import nn
from torchops._elementwise.op import elementwise
from torchops._fuse.api import fuse, unfuse
from torchops._inspection import explain, force
from torchops._interop.tracers import refuse_script as _refuse_script
from torchops._ops.activation import activation, add_bias, bias_act, gated, relu
from torchops._ops.binary import binary, fill_
from torchops._ops.catalogue import functions
from torchops._ops.cross_entropy import cross_entropy
from torchops._ops.drop_ins import (
    celu,
    elu,
    gelu,
    hardshrink,
    hardsigmoid,
    hardswish,
    hardtanh,
    leaky_relu,
    logsigmoid,
    mish,
    prelu,
    relu6,
    selu,
    sigmoid,
    silu,
    softplus,
    softshrink,
    softsign,
    tanh,
    tanhshrink,
    threshold,
)
from torchops._ops.norm import batch_norm, group_norm
from torchops._ops.rotary import rotary
from torchops._ops.row_norm import add_layer_norm, add_rms_norm, layer_norm, rms_norm

__version__ = "0.2.0"

__all__ = [
    "activation",
    "add_bias",
    "add_layer_norm",
    "add_rms_norm",
    "batch_norm",
    "bias_act",
    "binary",
    "celu",
    "cross_entropy",
    "elementwise",
    "elu",
    "explain",
    "fill_",
    "force",
    "functions",
    "fuse",
    "gated",
    "gelu",
    "group_norm",
    "hardshrink",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "layer_norm",
    "leaky_relu",
    "logsigmoid",
    "mish",
    "nn",
    "prelu",
    "relu",
    "relu6",
    "rms_norm",
    "rotary",
    "selu",
    "sigmoid",
    "silu",
    "softplus",
    "softshrink",
    "softsign",
    "tanh",
    "tanhshrink",
    "threshold",
    "unfuse",
]

for _name in set(__all__) - {"nn"}:
    # A pickle, such as that of a torch.fx graph, names a function by its module.
    globals()[_name].__module__ = __name__
    globals()[_name].__prepare_scriptable__ = _refuse_script
