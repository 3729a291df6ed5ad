"""Fused bias, activation and residual ops: one pass over memory forward, and one backward."""

import pkgutil

# Python started in a checkout imports these sources, and finds the libraries in the installed copy.
__path__ = pkgutil.extend_path(__path__, __name__)

from torchops import nn
from torchops._elementwise.op import elementwise
from torchops._functional import add_bias, bias_act, relu

__all__ = ["add_bias", "bias_act", "elementwise", "nn", "relu"]
