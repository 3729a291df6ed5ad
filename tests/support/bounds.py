"""The error bounds of docs/reference.md, and assertions that use them."""

import torch

# "A few roundings" of the sum of the terms' sizes.
SUM_ROUNDINGS = 4


def tolerance(exact, dtype, scale):
    """max(k·eps·|exact|, c·eps·scale, tiny)"""
    info = torch.finfo(dtype)
    k, c = (1, 1 / 256) if info.bits == 16 else (8, 4)
    tiny = 2.0**-24 if dtype == torch.float16 else info.tiny
    return torch.maximum(k * info.eps * exact.abs(), c * info.eps * scale).clamp(min=tiny)


def sum_tolerance(total, size, dtype, compute):
    """Rule 7, for a sum in `compute` that is stored as `dtype`. `size` adds its terms' sizes."""
    roundings = SUM_ROUNDINGS + 8  # each term has the error of rule 2
    return roundings * torch.finfo(compute).eps * size + tolerance(total, dtype, 0 * total)


def assert_within(actual, exact, bound, what):
    """Where `exact` is NaN or overflows the dtype, `actual` must do the same."""
    assert actual.shape == exact.shape, what
    rounded = exact.to(actual.dtype).double()
    actual = actual.detach().cpu().double()
    close = ((actual - exact).abs() <= bound) & exact.isfinite()
    wrong = ~(close | (rounded.isinf() & (actual == rounded)) | (exact.isnan() & actual.isnan()))
    assert not wrong.any(), (
        f"{what}: {int(wrong.sum())} of {wrong.numel()} are wrong; the first, at "
        f"{wrong.nonzero()[0].tolist()}, is {actual[wrong][0]}, not {exact[wrong][0]}"
    )


def assert_close_in_float32(actual, expected, steps=1):
    """For two float32 runs of a small network, as tensors or as nested lists of them.

    An op is within 8 eps (rule 2), and at most 8 ops lie on a path forward and back, in each of the
    two runs. Terms cancel in a product, so the error is relative to a tensor's largest element. It
    adds up over `steps` of training.
    """
    if isinstance(expected, (list, tuple)):
        for pair in zip(actual, expected, strict=True):
            assert_close_in_float32(*pair, steps)
    else:
        bound = steps * 128 * torch.finfo(torch.float32).eps * expected.abs().max().item()
        torch.testing.assert_close(actual, expected, rtol=0, atol=bound)


def assert_same(actual, expected):
    """Equal in dtype and in every value, with NaN equal to NaN."""
    if not isinstance(expected, torch.Tensor):
        expected = torch.tensor(expected, dtype=actual.dtype)
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=0, equal_nan=True)
