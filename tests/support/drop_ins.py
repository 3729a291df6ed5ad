"""The drop-in modules."""

import pytest

# Each class, with arguments that are not the defaults.
MODULES = {
    "CELU": (0.7,),
    "ELU": (1.5,),
    "GELU": ("tanh",),
    "Hardshrink": (0.25,),
    "Hardsigmoid": (),
    "Hardswish": (),
    "Hardtanh": (-0.5, 2.0),
    "LeakyReLU": (0.2,),
    "LogSigmoid": (),
    "Mish": (),
    "PReLU": (3, 0.1),
    "ReLU": (),
    "ReLU6": (),
    "SELU": (),
    "Sigmoid": (),
    "SiLU": (),
    "Softplus": (2.0, 3.0),
    "Softshrink": (0.25,),
    "Softsign": (),
    "Tanh": (),
    "Tanhshrink": (),
    "Threshold": (0.5, -1.0),
}
each_module = pytest.mark.parametrize("name", MODULES)
