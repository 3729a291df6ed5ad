"""`torchops.rotary`."""

import torch

import torchops
from tests.support.bounds import tolerance
from tests.support.catalogue import DTYPES
from tests.support.description import Example, Near, Op, near_sum, promoted


def turned(x, interleaved):
    """By indices, which is not how the reference finds it."""
    width = x.size(-1)
    own = torch.arange(width, device=x.device)
    partner = own ^ 1 if interleaved else (own + width // 2) % max(width, 1)
    return x[..., partner] * torch.where(own < partner, -1, 1)


def draw_rotary(draw):
    shape, dtype = draw.shape() or [6], draw.choice(DTYPES)
    shape[-1] += shape[-1] % 2 * draw.chance(0.8)
    width = 2 * (shape[-1] // 2 if draw.chance(0.7) else draw.randint(0, shape[-1] // 2))
    lead, of_tables = draw.broadcast_shape(shape[:-1]), draw.choice([dtype, dtype, *DTYPES])
    x = draw.tensor(shape, dtype)
    return {
        "x": x,
        "cos": draw.tensor([*lead, width], of_tables),
        "sin": draw.tensor([*(lead if draw.chance(0.9) else lead[1:]), width], of_tables),
        "interleaved": draw.chance(0.5),
        "dtype": dtype if draw.chance(0.8) else draw.choice(DTYPES),
        "order": draw.order(len(shape)) if draw.chance(0.7) else None,
        "grad": draw.tensor(shape, dtype, like=x),
        "of_cos": draw.chance(0.8),
        "of_sin": draw.chance(0.8),
    }


def rotation(x, cos, sin, interleaved, dtype, order=None):
    """With an `order` it is the backward, which is the transpose."""
    width, dtype, eps = cos.size(-1), dtype or x.dtype, torch.finfo(promoted(x, torch.float32)).eps
    assert width == sin.size(-1) <= x.size(-1)
    assert width % 2 == 0
    exact, size = x.double().clone(), torch.zeros(x.shape, dtype=torch.float64)
    part, cos, sin = x[..., :width].double(), cos.double(), sin.double()
    other = turned(part, interleaved) * sin if order is None else -turned(part * sin, interleaved)
    exact[..., :width], size[..., :width] = part * cos + other, (part * cos).abs() + other.abs()
    return [Near(exact, dtype, 2 * eps * size + tolerance(exact, dtype, 0 * exact), size)]


def table_gradients(grad, x, cos, sin, interleaved, of_cos, of_sin):
    assert grad.shape == x.shape
    compute = promoted(x, torch.float32)
    grad, x = (each[..., : cos.size(-1)].double() for each in (grad, x))
    return [
        near_sum(grad * x, cos.shape, cos.dtype, compute) if of_cos else None,
        near_sum(grad * turned(x, interleaved), sin.shape, sin.dtype, compute) if of_sin else None,
    ]


def stock_example(x, cos, sin, interleaved):
    if isinstance(x, torch.Tensor) and x.is_nested:
        values = stock_example(x.values(), cos, sin, interleaved)
        return torch.nested.nested_tensor_from_jagged(values, x.offsets())
    pairs = x.unflatten(-1, (-1, 2) if interleaved else (2, -1))
    a, b = pairs.unbind(axis := -1 if interleaved else -2)
    return (x * cos + torch.stack((-b, a), axis).flatten(-2) * sin).to(x.dtype)


def example(interleaved):
    return Example(
        lambda x, cos, sin: torchops.rotary(x, cos, sin, interleaved=interleaved),
        lambda x, cos, sin: stock_example(x, cos, sin, interleaved),
        ["ND", "D", "D"],
    )


OPS = {
    "rotary": Op(draw_rotary, rotation),
    "_rotary": Op(draw_rotary, rotation, weight=1.5),
    "_rotary_table_gradients": Op(draw_rotary, table_gradients, weight=1),
    "_rotary_reference": Op(draw_rotary, rotation, stock=True),
}
EXAMPLES = {"by halves": example(interleaved=False), "interleaved": example(interleaved=True)}
