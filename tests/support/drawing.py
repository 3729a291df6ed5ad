"""Draws the arguments of a random call, and spoils them. Each tensor is on the CPU."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass

import torch

from tests.support.catalogue import DTYPES, INF

BYTES = [torch.int8, torch.uint8]
ANY_DTYPE = [*DTYPES, *BYTES, torch.bool, torch.int32, torch.int64, torch.complex64]
SIZES = [*range(1, 10), 1, 2, 3, 16, 31, 32, 33, 49, 64, 130, 256, 515, 1024, 4099]


@dataclass(eq=False)
class PerDevice:
    """An argument that differs by device. `make` takes the device."""

    make: Callable


@dataclass(eq=False)
class Odd:
    """A tensor that becomes `how` on the device."""

    tensor: torch.Tensor
    how: str


class Draw(random.Random):
    """A seeded source of shapes and tensors, for one call of one op."""

    names = ()  # of the op's arguments
    in_place = False  # whether the op's name ends in "_"

    def chance(self, probability):
        return self.random() < probability

    def shape(self):
        rank = self.choice([0, 1, 1, 2, 2, 2, 2, 3, 3, 3, 4, 4, 5, 6, 11, 40])
        shape, most = [], 40_000 if self.chance(0.05) else 2000
        for _ in range(rank):
            size = self.choice(SIZES if rank < 10 else [1, 2])
            shape.insert(0, size if math.prod(shape) * size <= most else 1)
        if rank and self.chance(0.04):
            shape[self.randrange(rank)] = 0
        return shape

    def order(self, rank):
        return self.sample(range(rank), rank) if self.chance(0.4) else list(range(rank))

    def tensor(self, shape, dtype, values=torch.randn, like=None, writable=False):
        """Half are dense, and most of those in the order of `like`, as the fast loops need."""
        kinds = ["dense"] * 5 + ["offset", "padded", "stepped", "expanded", "overlapping"]
        kind = self.choice(kinds[:-2] if writable else kinds)
        order = self.order(len(shape))
        if like is not None and self.chance(0.8):
            order = sorted(range(len(shape)), key=lambda axis: -like.stride(axis))
        strides, span, odd = [0] * len(shape), 1, self.randrange(len(shape) or 1)
        for axis in reversed(order):
            strides[axis] = span * (2 if kind == "stepped" and axis == odd else 1)
            span = strides[axis] * max(shape[axis], 1)
            span += self.choice([1, 8]) if kind == "padded" and axis == odd else 0
            if kind in ("expanded", "overlapping") and self.chance(0.5):
                strides[axis] = 0 if kind == "expanded" else self.randint(1, 3)
        offset = 0 if kind == "dense" else self.choice([0, 1, 3, 8])
        last = sum((max(size, 1) - 1) * step for size, step in zip(shape, strides, strict=True))
        return cast(values(offset + last + 1), dtype).as_strided(shape, strides, offset)

    def broadcast_shape(self, shape, dim=None):
        """The shape of an operand that broadcasts to `shape`, or that lies along its `dim`."""
        if dim is None:
            return [self.choice([size, size, 1]) for size in shape[self.randint(0, len(shape)) :]]
        length = shape[dim] if self.chance(0.9) else 1
        return [1] * self.randint(0, 1) + [length] + [1] * self.randint(0, 2)

    def destination(self, like, dtype):
        if like.dtype == dtype and like.is_contiguous() and self.chance(0.2):
            return like
        return self.tensor(like.shape, dtype, like=like, writable=True)


def cast(values, dtype):
    whole = not dtype.is_floating_point and not dtype.is_complex
    return (values.nan_to_num(0) * 9).long().to(dtype) if whole else values.to(dtype)


def from_among(values):
    return lambda count: values.flatten()[torch.randint(values.numel(), (count,))]


def away_from_zero(count):
    return torch.empty(count).uniform_(0.3, 3) * torch.randn(count).sign()


WITHOUT_MEMORY = ("freed", "shrunken")
_ODDITIES = ("sparse", "meta", "on the CPU", "negated", "inference", "needs a gradient")
_INTEGERS = [-1, 0, 1, 2, 3, 5, -7, 64, 2**31, 2**32, -(2**31), 2**63 - 1, -(2**63)]
_NUMBERS = [math.nan, INF, -INF, 0.0, 1e300]


def _spoiled_tensor(draw, x, others, stock):
    way = draw.choice(["dtype", "shape", "shape", "alias", "expanded", "odd", "odd", "none"])
    if way == "dtype":
        dtype = draw.choice(ANY_DTYPE)
        return x.to(dtype) if x.is_floating_point() and dtype in DTYPES else cast(x.float(), dtype)
    if way == "shape":
        values = from_among(x.float()) if x.numel() else torch.ones
        return draw.tensor(_spoiled_list(draw, [*x.shape], [0, 1, 2, 3]), x.dtype, values)
    if way == "alias" and others:
        other = draw.choice(others)
        room = other.untyped_storage().nbytes() // other.element_size() - x.numel()
        flat = other.as_strided([x.numel()], [1], draw.randint(0, room)) if room >= 0 else None
        return other if flat is None or draw.chance(0.3) else flat.view(x.shape)
    if way == "expanded" and x.dim():
        return x.narrow(-1, 0, min(x.size(-1), 1)).expand(x.shape)
    if way == "odd":
        return Odd(x, draw.choice(_ODDITIES if stock else _ODDITIES + 2 * WITHOUT_MEMORY))
    return None


def _spoiled_list(draw, values, extras):
    at = draw.randint(0, len(values))
    way = draw.choice(["insert", "replace", "replace", "remove", "shuffle"])
    if way == "shuffle":
        return draw.sample(values, len(values))
    added = [] if way == "remove" else [draw.choice(extras)]
    return values[:at] + added + values[at + (way != "insert") :]


def spoil(draw, argument, call, stock):
    """A new value for one argument. The call may yet be valid. `stock` is as in `Op`."""
    kind, value = str(argument.real_type).removeprefix("Optional["), call[argument.name]
    tensors = [each for each in call.values() if torch.is_tensor(each)]
    if value is not None and draw.chance(0.05):
        return draw.choice([None, "text", 1j])
    if kind == "int" and isinstance(value, PerDevice):  # a small serial may be another formula's
        return draw.choice([-1, 2**63 - 1])
    if kind.startswith("Tensor"):
        if not torch.is_tensor(value):
            value = draw.choice(tensors or [torch.ones(3)])
        return _spoiled_tensor(draw, value, tensors, stock)
    values = value if isinstance(value, list) else []
    if kind.startswith("List[List"):
        return _spoiled_list(draw, values, [draw.shape(), _INTEGERS[:3], _INTEGERS[-2:]])
    if kind.startswith(("List[Tensor", "List[Optional[Tensor")):
        like = draw.choice([each for each in values if torch.is_tensor(each)] or [torch.ones(3)])
        values = _spoiled_list(draw, values, [_spoiled_tensor(draw, like, [], stock)])
        # PyTorch refuses a list with None in it, and prints it, which a freed tensor would crash.
        has_none = any(each is None for each in values)
        return [each.tensor if has_none and isinstance(each, Odd) else each for each in values]
    if kind.startswith("List"):
        return _spoiled_list(draw, values, _NUMBERS if "float" in kind else _INTEGERS)
    choices = {
        "int": _INTEGERS,
        "SymInt": _INTEGERS,
        "bool": [not value],
        "float": _NUMBERS,
        "number": [*_NUMBERS, 2**63 - 1],
        "str": ["", "gleu", "_", "\0", "é" * 99, "relu\0", "_fill", "_relu_dropping_nan"],
        "ScalarType": [*ANY_DTYPE, torch.qint8, None],
    }
    return draw.choice(choices[kind.rstrip("]")])
