"""Generated forwards give the stock results, gradients, state and errors after `fuse`.

`check(seed, device)` repeats one.
"""

import contextlib
import functools
import random

import pytest
import torch

import torchops
from tests.support.random_forwards import WIDTH, draw_class
from torchops._elementwise.op import OptionalOp
from torchops._fuse.sizes import FORMULA

SHARD = 100
SHORT, FULL = 200, 6000
COMPILED = 40  # One forward in so many has its formulas compiled. That takes seconds each.
# Forwards with no right answer in stock PyTorch. The first crashes it, with hooks on a view of a
# tensor that was written. In the second, a batch norm silently overwrites a saved variance.
NO_ORACLE = {1788, 4600}

pytestmark = [pytest.mark.stress, pytest.mark.usefixtures("every_site_runs")]


def pytest_generate_tests(metafunc):
    seeds = range(FULL if metafunc.config.getoption("stress") else SHORT)
    shards = [seeds[start : start + SHARD] for start in seeds[::SHARD]]
    metafunc.parametrize("seeds", shards, ids=lambda shard: f"{shard[0]}-{shard[-1]}")


def add_hooks(model, rng):
    hooks = [
        lambda module, args, output: output * 0.5,
        lambda module, args, output: model.kept.append(output),
        lambda module, args, output: model.log.append(args[0].detach().clone()),
    ]
    for child in model.children():
        if rng.random() < 0.05:
            child.register_forward_hook(rng.choice(hooks))


def outcome(work):
    try:
        return work(), None
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
        return None, (type(error), str(error))


def gradients(results, leaves):
    loss = sum((each * torch.randn(each.shape).to(each)).sum() for each in results)
    return torch.autograd.grad(loss, leaves, allow_unused=True)


def run(kind, seed, device, rows, is_fused):
    """All that can be seen of two steps, and the error of each backward."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    model, recompute = kind().to(device, torch.float64), rng.random() < 0.5
    sites = torchops.fuse(model, recompute=recompute).sites if is_fused else []
    assert not any("could not follow" in site.reason for site in sites), sites
    add_hooks(model, rng)
    seen, errors = [], []
    for _ in range(2):
        model.train(rng.random() < 0.8).kept.clear()
        leaves = [torch.randn(rows, WIDTH).to(device, torch.float64) for _ in range(2)]
        x, y = (leaf.requires_grad_(rng.random() < 0.8).clone() for leaf in leaves)
        with rng.choice([contextlib.nullcontext] * 8 + [torch.no_grad, torch.inference_mode])():
            results, error = outcome(lambda x=x, y=y: model(x, y))
        state = x, y, model.k, model.flag, model.log, model.kept, torch.rand(2, device=device)
        state += (*model.buffers(),)
        strides = results and [each.stride() for each in results]
        seen.append(snapshot((results, strides, error, state)))
        wanted = [p for p in (*leaves, *model.parameters()) if p.requires_grad]
        if results := [each for each in results or () if each.requires_grad]:
            grads, error = outcome(functools.partial(gradients, results, wanted))
            errors.append((snapshot(grads), error))
    return seen, errors, sum(site.runs for site in sites)


def snapshot(value):
    if isinstance(value, (tuple, list)):
        return [snapshot(each) for each in value]
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def assert_same(found, expected):
    if isinstance(expected, torch.Tensor):
        scale = expected.nan_to_num(0, 0, 0).abs().max().item()
        torch.testing.assert_close(
            found, expected, rtol=1e-8, atol=1e-9 * (scale + 1), equal_nan=True
        )
    elif isinstance(expected, list):
        assert isinstance(found, list)
        for ours, stock in zip(found, expected, strict=True):
            assert_same(ours, stock)
    else:
        assert found == expected


def check(seed, device):
    """Returns how many times a site ran."""
    rows = 4 if seed % 5 == 1 else FORMULA.cpu // WIDTH
    kind, text = draw_class(seed, rows)
    try:
        expected, stock_backwards, _ = run(kind, seed, device, rows, is_fused=False)
        found, backwards, runs = run(kind, seed, device, rows, is_fused=True)
        assert_same(found, expected)
        for ours, stock in zip(backwards, stock_backwards, strict=True):
            # A site may save less than the stock ops, so that a later write does it no harm.
            if not (stock[1] and "inplace operation" in stock[1][1]):
                assert_same([*ours], [*stock])
    except Exception as error:
        raise AssertionError(f"seed {seed}:\n{text}") from error
    return runs


def test_generated_forwards(device, seeds):
    runs = 0
    for seed in sorted({*seeds} - NO_ORACLE):
        with pytest.MonkeyPatch.context() as patch:
            if seed % COMPILED:
                patch.setattr(OptionalOp, "__call__", lambda op, *args: op.__wrapped__(*args))
            runs += check(seed, device)
    assert runs > 2 * len(seeds)
