"""The ops as modules."""

from torchops._interop.tracers import refuse_script as _refuse_script
from torchops.nn._activation import Activation, AddBias, BiasAct, Gated
from torchops.nn._drop_ins import (
    CELU,
    ELU,
    GELU,
    SELU,
    Hardshrink,
    Hardsigmoid,
    Hardswish,
    Hardtanh,
    LeakyReLU,
    LogSigmoid,
    Mish,
    PReLU,
    ReLU,
    ReLU6,
    Sigmoid,
    SiLU,
    Softplus,
    Softshrink,
    Softsign,
    Tanh,
    Tanhshrink,
    Threshold,
)
from torchops.nn._elementwise import Elementwise
from torchops.nn._loss import CrossEntropyLoss
from torchops.nn._norms import (
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    GroupNorm,
    LayerNorm,
    NormAct,
    RMSNorm,
)

__all__ = [
    "CELU",
    "ELU",
    "GELU",
    "SELU",
    "Activation",
    "AddBias",
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "BiasAct",
    "CrossEntropyLoss",
    "Elementwise",
    "Gated",
    "GroupNorm",
    "Hardshrink",
    "Hardsigmoid",
    "Hardswish",
    "Hardtanh",
    "LayerNorm",
    "LeakyReLU",
    "LogSigmoid",
    "Mish",
    "NormAct",
    "PReLU",
    "RMSNorm",
    "ReLU",
    "ReLU6",
    "SiLU",
    "Sigmoid",
    "Softplus",
    "Softshrink",
    "Softsign",
    "Tanh",
    "Tanhshrink",
    "Threshold",
]

for _name in __all__:
    # A pickle names a class by its module, which must outlast any move between private files.
    globals()[_name].__module__ = __name__
    globals()[_name].__prepare_scriptable__ = _refuse_script
