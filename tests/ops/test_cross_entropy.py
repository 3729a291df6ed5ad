"""cross_entropy: faults of other libraries, autograd and errors."""

import math
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import gradcheck, gradgradcheck

import torchops
from tests.support.bounds import assert_same


def loss_and_gradient(logits, target, device, **options):
    x = torch.as_tensor(logits, device=device).requires_grad_()
    loss = torchops.cross_entropy(x, torch.as_tensor(target, device=device), **options)
    return loss, *torch.autograd.grad(loss.sum(), x)


@pytest.mark.parametrize(
    ("reduction", "expected"), [("mean", math.nan), ("sum", 0), ("none", [0, 0])]
)
@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_all_targets_ignored(device, reduction, expected, smoothing):
    options = {"reduction": reduction, "label_smoothing": smoothing}
    loss, grad = loss_and_gradient(torch.randn(2, 5), [-100, -100], device, **options)
    assert_same(loss, expected)
    assert not grad.any()


def test_the_logits_are_not_written(device):
    z = torch.zeros(1, 2, device=device, requires_grad=True)
    torchops.cross_entropy(logits := z.exp(), torch.tensor([0], device=device)).backward()
    assert_same(z.grad, [[-0.5, 0.5]])
    assert_same(logits, [[1, 1]])


def test_the_logits_of_the_drop_in_may_be_written_as_the_stock_modules_may(device):
    z, target = (
        torch.zeros(1, 2, device=device, requires_grad=True),
        torch.tensor([0], device=device),
    )
    loss = torchops.nn.CrossEntropyLoss()(logits := z * 1, target)
    logits.add_(3)
    loss.backward()
    assert_same(z.grad, [[-0.5, 0.5]])


def test_large_logits(device):
    loss, grad = loss_and_gradient([[2.0**26] * 4], [1], device)
    assert loss.item() == pytest.approx(1.3863, abs=1e-4)
    assert_same(grad, [[0.25, -0.75, 0.25, 0.25]])


@pytest.mark.parametrize("masked", [1, 5000])
def test_logits_of_minus_infinity(device, masked):
    loss, grad = loss_and_gradient([[-math.inf] * masked + [0, 0]], [masked], device)
    assert loss.item() == pytest.approx(0.6931, abs=1e-4)
    assert_same(grad, [[0] * masked + [-0.5, 0.5]])


@pytest.mark.parametrize("odd", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_values_that_are_not_finite_give_what_pytorch_does(device, odd, smoothing):
    logits, target = torch.randn(4, 3000), torch.tensor([0, 1, 2, 3])
    logits[0, 0], logits[1, 2999], logits[2] = odd, odd, odd
    options = {"reduction": "none", "label_smoothing": smoothing}
    loss = torchops.cross_entropy(logits.to(device), target.to(device), **options)
    torch.testing.assert_close(
        loss.cpu(), F.cross_entropy(logits, target, **options), equal_nan=True
    )


def test_a_loss_scale_is_applied_before_the_gradient_is_rounded(device):
    """The rows are one row, expanded, and the gradient takes half a GiB."""
    x = torch.zeros(1, 65536, dtype=torch.float16, device=device).expand(4096, -1).requires_grad_()
    target = torch.zeros(4096, dtype=torch.long, device=device)
    (grad,) = torch.autograd.grad(torchops.cross_entropy(x, target, dtype=torch.float32) * 65536, x)
    assert [each.item() for each in grad[:, 1:].aminmax()] == [2**-12] * 2


@pytest.mark.parametrize("target", [3, -1, 2**40])
def test_a_bad_target_on_a_cpu(target):
    with pytest.raises(IndexError, match=f"Target {target} is out of bounds. It is in row 1"):
        torchops.cross_entropy(torch.ones(2, 3), torch.tensor([0, target]))


@pytest.mark.gpu
def test_a_bad_target_on_a_gpu():
    """It is in a process of its own, since a failed assertion ends all use of the GPU."""
    call = "torchops.cross_entropy(torch.ones(2, 3).cuda(), torch.tensor([0, 2**40]).cuda()).item()"
    done = subprocess.run(
        [sys.executable, "-c", f"import torch, torchops; {call}"], capture_output=True, text=True
    )
    assert "device-side assert" in done.stderr
    assert "torchops.cross_entropy: a target is out of bounds" in done.stdout + done.stderr


@pytest.mark.gpu
def test_it_does_not_wait_for_the_gpu():
    logits, target = torch.randn(9, 100).cuda(), torch.randint(100, (9,)).cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss, _ = loss_and_gradient(logits, target, "cuda", weight=logits[0].abs())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("smoothing", [0, 0.2])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_as_pytorch_with_two_derivatives(device, reduction, smoothing, is_weighted):
    x = torch.randn(5, 4, dtype=torch.float64, device=device, requires_grad=True)
    target = torch.tensor([0, 3, 2, 1, 2], device=device)
    weight = torch.rand(4, dtype=torch.float64, device=device) if is_weighted else None
    options = {"ignore_index": 1, "reduction": reduction, "label_smoothing": smoothing}

    def function(x):
        return torchops.cross_entropy(x, target, weight, **options)

    torch.testing.assert_close(function(x), F.cross_entropy(x, target, weight, **options))
    assert gradcheck(function, x, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(function, x)


def test_opcheck(device):
    x, target = torch.randn(5, 7, device=device), torch.randint(7, (5,), device=device)
    torch.library.opcheck(torch.ops.torchops.cross_entropy.default, (x.requires_grad_(), target))


def test_the_mean_of_many_rows(device):
    logits, target = torch.zeros(3_000_001, 2, device=device), torch.zeros(3_000_001, device=device)
    assert torchops.cross_entropy(logits, target.long()).item() == pytest.approx(math.log(2), 1e-6)


def test_dtypes(device):
    x, target = torch.randn(5, 7, device=device).bfloat16(), torch.randint(7, (5,), device=device)
    assert torchops.cross_entropy(x, target).dtype == torch.bfloat16
    wide = torchops.cross_entropy(x, target.byte(), dtype=torch.float32)
    torch.testing.assert_close(wide, F.cross_entropy(x.float(), target))
    with torch.autocast(device, torch.bfloat16):
        assert torchops.cross_entropy(x, target).dtype == F.cross_entropy(x, target).dtype


@pytest.mark.parametrize(
    ("logits", "target"),
    [((4, 3), (4, 3)), ((4, 3, 2), (4, 2)), ((3,), ()), ((0, 3), (0,))],
    ids=["probabilities", "images", "unbatched", "empty"],
)
def test_other_forms_take_the_reference(device, logits, target):
    x, found = torch.randn(logits, device=device), []
    target = x.softmax(1) if target == logits else torch.randint(3, target, device=device)
    launches = torchops.explain(lambda: found.append(torchops.cross_entropy(x, target)))
    assert [launch.kernel for launch in launches] == ["reference"]
    assert_same(found[0], F.cross_entropy(x, target))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"target": torch.zeros(3).long()}, ValueError, r"batch_size \(2\) to match .* \(3\)"),
        ({"target": torch.zeros(2).int()}, RuntimeError, "target must be int64, but is int32"),
        ({"weight": torch.ones(4)}, RuntimeError, r"all 3 classes .* has shape \[4\]"),
        ({"weight": torch.ones(3, requires_grad=True)}, RuntimeError, "not differentiable"),
        ({"reduction": "max"}, ValueError, "max is not a valid value for reduction"),
        ({"label_smoothing": 1.5}, RuntimeError, "between 0.0 and 1.0, but is 1.5"),
    ],
)
def test_errors(change, error, message):
    with pytest.raises(error, match=message):
        torchops.cross_entropy(
            **{"input": torch.ones(2, 3), "target": torch.zeros(2).long()} | change
        )


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_an_ignored_row_of_nans_has_no_gradient_on_the_reference_path(device, smoothing):
    logits, target = torch.randn(2, 5, device=device), torch.tensor([1, -100], device=device)
    logits[1] = torch.nan

    def loss(x):
        return torchops.cross_entropy(x, target, label_smoothing=smoothing)

    (fused,) = torch.autograd.grad(loss(logits.requires_grad_()), logits)
    torch.testing.assert_close(torch.func.grad(loss)(logits), fused)
    assert not fused[1].any()
