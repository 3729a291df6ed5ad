"""The private ops that every family shares. None runs a loop of its own."""

import torch

from tests.support.catalogue import DTYPES
from tests.support.description import Op
from tests.support.drawing import Odd


def draw_tensors(draw):
    x = draw.tensor(draw.shape(), draw.choice(DTYPES))
    other = draw.tensor(draw.broadcast_shape(x.shape), draw.choice(DTYPES))
    return {"x": x, "wrapper": other, "inside": x, "arguments": [x, other]}


def draw_gradients(draw):
    x = draw.tensor(draw.shape(), draw.choice(DTYPES))
    leaf = Odd(x, "needs a gradient")
    incoming = draw.tensor(x.shape, x.dtype)
    return {"roots": [leaf], "leaves": [leaf], "incoming": [incoming], "create_graph": False}


def same(x):
    def check_same(results):
        if x is None:
            assert results[0] is None
        elif not results[0].is_meta:
            actual = results[0].detach().cpu().to_dense()
            torch.testing.assert_close(actual, x, rtol=0, atol=0, equal_nan=True)

    return [check_same]


OPS = {
    "_awaited": Op(draw_tensors, same, blind=True),
    "_unwrapped": Op(draw_tensors, lambda inside: same(inside), blind=True),
    "_can_fuse": Op(draw_tensors, lambda: [True], blind=True, may_decline=True),
    "_gradients": Op(draw_gradients, lambda incoming: same(incoming[0]), stock=True),
}
