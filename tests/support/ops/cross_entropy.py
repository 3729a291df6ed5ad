"""`torchops.cross_entropy`."""

import torch
import torch.nn.functional as F

import torchops
from tests.support.bounds import tolerance
from tests.support.catalogue import DTYPES
from tests.support.description import Example, Near, Op, promoted
from tests.support.drawing import SIZES

REDUCTIONS = ["none", "mean", "sum"]


def draw_loss(draw):
    rows, classes, dtype = draw.choice(SIZES[:-4]), draw.choice(SIZES), draw.choice(DTYPES)
    logits = draw.tensor([rows, classes], dtype, lambda count: 3 * torch.randn(count))
    ignored = draw.choice([-100, -100, 0, 2**40 + 1, -(2**63)])
    target = torch.randint(classes, (2 * rows,))
    target = target.masked_fill(torch.rand(2 * rows) < draw.choice([0, 0.3]), ignored)
    weight = draw.tensor([classes], draw.choice([dtype, torch.float32]), torch.rand)
    reduction, smoothing = draw.randrange(3), draw.choice([0.0, 0.0, 0.1, 1.0])
    return {
        **dict.fromkeys(("input", "logits"), logits),
        "target": target[::2] if draw.chance(0.2) else target[:rows],
        "weight": weight if draw.chance(0.4) else None,
        "ignore_index": ignored,
        "reduction": REDUCTIONS[reduction] if "input" in draw.names else reduction,
        **dict.fromkeys(("label_smoothing", "smoothing"), smoothing),
        "dtype": draw.choice([dtype, dtype, torch.float32]),
    }


def loss(logits, target, weight, ignore_index, reduction, smoothing, dtype):
    """PyTorch's in float64. A loss is good to a few roundings of the same loss of |logits|."""

    def stock(logits, weight, smoothing):
        wide = target.double() if target.is_floating_point() else target
        # PyTorch would wrap `ignore_index` to compare it with bytes, but in the smoothing alone.
        wide = wide.long() if wide.dtype == torch.uint8 else wide
        options = {"ignore_index": ignore_index, "reduction": REDUCTIONS[reduction]}
        return F.cross_entropy(logits, wide, weight, label_smoothing=smoothing, **options)

    dtype, eps = dtype or promoted(logits, target), torch.finfo(promoted(logits, torch.float32)).eps
    logits, weight = logits.double(), None if weight is None else weight.double()
    exact = stock(logits, weight, smoothing)
    if weight is not None and (weight < 0).any():  # whose terms may cancel
        return [Near(exact, dtype, None)]
    size = exact.abs() + stock(0 * logits, weight, smoothing).abs() + 1
    return [Near(exact, dtype, 8 * eps * size + tolerance(exact, dtype, 0 * exact), 8 * size)]


def public(input, target, weight, ignore_index, reduction, label_smoothing, dtype):
    return loss(
        input, target, weight, ignore_index, REDUCTIONS.index(reduction), label_smoothing, dtype
    )


def helper(logits, target, weight, ignore_index, reduction, smoothing, dtype):
    is_tame = 0 <= smoothing <= 1
    usable = smoothing if is_tame else 0.0
    (found,) = loss(logits, target, weight, ignore_index, reduction, usable, dtype)
    if not is_tame:
        found.bound = None
    statistics = torch.empty(2 * len(logits) + (reduction > 0))
    return [found, Near(statistics, promoted(logits, torch.float32), None)]


def draw_backward(draw):
    """With any statistics, since the backward takes them as they are."""
    call = draw_loss(draw)
    logits, reduces = call["logits"], call["reduction"] > 0
    each = torch.stack([logits.double().amax(1), torch.rand(len(logits))], 1)
    statistics = torch.cat([each.flatten(), torch.rand(int(reduces)) + 1])
    return call | {
        "grad": draw.tensor([] if reduces else [len(logits)], call["dtype"]),
        "statistics": statistics.to(promoted(logits, torch.float32)),
    }


def backward(grad, logits, target, weight, statistics, ignore_index, reduction, smoothing):
    (rows, classes), dtype, statistics = logits.shape, logits.dtype, statistics.double()
    largest, factor = statistics[: 2 * rows].view(rows, 2, 1).unbind(1)
    weight = torch.ones(classes).double() if weight is None else weight.double()
    counts = ((target != ignore_index) & (target >= 0) & (target < classes))[:, None]
    scale = (grad.double() / (statistics[-1] if reduction else 1)).reshape(-1, 1)
    gaps, is_target = logits.double() - largest, torch.arange(classes) == target[:, None]
    push = factor * gaps.exp()
    pull = (smoothing / classes + (1 - smoothing) * is_target.double()) * weight
    exact = torch.where(counts, scale * (push - pull), 0)
    size = scale.abs() * (push.abs() * (4 + gaps.abs()) + 4 * pull.abs())
    bound = torch.finfo(promoted(logits, torch.float32)).eps * size.nan_to_num(0)
    is_tame = 0 <= smoothing <= 1 and (gaps < 80).all()
    return [Near(exact, dtype, bound + tolerance(exact, dtype, 0 * exact) if is_tame else None)]


def by_rows(function):
    """A loss for each row as an example, with the row's smallest logit as its target."""

    def example(x):
        if isinstance(x, torch.Tensor) and x.is_nested:
            return torch.nested.nested_tensor_from_jagged(example(x.values()), x.offsets())
        logits = x.reshape(-1, x.size(-1))
        options = {"reduction": "none", "label_smoothing": 0.25}
        return (
            function(logits, logits.detach().argmin(1), **options)[:, None]
            .expand_as(logits)
            .reshape_as(x)
        )

    return example


def ours(logits, target, **options):
    """With a dtype, tracers are not shown the stock function."""
    return torchops.cross_entropy(logits, target, dtype=logits.dtype, **options)


def stock(logits, target, **options):
    return F.cross_entropy(logits, target, **options).to(logits.dtype)


OPS = {
    "cross_entropy": Op(draw_loss, public, asserts_on=("input", "target", "ignore_index")),
    "_cross_entropy": Op(draw_loss, helper, asserts_on=("logits", "target", "ignore_index")),
    "_cross_entropy_backward": Op(
        draw_backward, backward, weight=1.5, asserts_on=("logits", "target", "ignore_index")
    ),
    "_cross_entropy_reference": Op(
        draw_loss, loss, stock=True, asserts_on=("logits", "target", "ignore_index")
    ),
}
EXAMPLES = {"cross_entropy": Example(by_rows(ours), by_rows(stock), ["ND"])}
