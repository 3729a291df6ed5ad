"""`recompute=True` with checkpointing, offloading, higher orders, writes."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.support import architectures
from tests.support.architectures import assert_same_step, build, fused, step
from tests.support.small_modules import assert_same, with_linears

pytestmark = pytest.mark.usefixtures("every_site_runs")
RECOMPUTED = ["gpt2", "llama", "vit"]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["timm-mlp", "timm-swiglu"])
def test_recompute_under_checkpointing(device, name, reentrant):
    def gradients(model):
        x = architectures.inputs(name, model)["x"]
        architectures.loss(checkpoint(model, x, use_reentrant=reentrant)).backward()
        return [leaf.grad for leaf in (x, *model.parameters())]

    found = gradients(fused(name, device, recompute=True))
    torch.testing.assert_close(found, gradients(build(name, device)))


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_recompute_under_the_checkpointing_of_transformers(device, name):
    stock, model = build(name, device), fused(name, device, recompute=True)
    for each in (stock, model):
        each.train().gradient_checkpointing_enable({"use_reentrant": False})
    assert_same_step(step(name, model), step(name, stock))
    assert architectures.saved_bytes(name, model) <= architectures.saved_bytes(name, stock)


@pytest.mark.parametrize("name", RECOMPUTED)
def test_recompute_hides_nothing_from_offloading(device, name):
    def offloaded(model):
        sizes = []

        def pack(x):
            sizes.append(x.numel())
            return x.detach().to("cpu", copy=True), x.device

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved[0].to(saved[1])):
            assert_same_step(step(name, model), expected)
        return sorted(sizes)

    expected = step(name, build(name, device))
    assert offloaded(fused(name, device, recompute=True)) == offloaded(fused(name, device))


@pytest.mark.parametrize("name", ["timm-mlp", "timm-swiglu"])
def test_recompute_serves_a_second_backward_and_a_second_order(device, name):
    def gradients(model):
        x = architectures.inputs(name, model)["x"]
        loss, leaves = model(x).sin().sum(), [x, *model.parameters()]
        once = torch.autograd.grad(loss, leaves, retain_graph=True)
        again = torch.autograd.grad(loss, leaves, create_graph=True)
        return once, again, torch.autograd.grad(sum(g.square().sum() for g in again), leaves)

    found = gradients(fused(name, device, recompute=True))
    torch.testing.assert_close(found, gradients(build(name, device)))


@pytest.mark.parametrize("name", ["timm-mlp", "timm-swiglu"])
def test_recompute_notices_a_weight_written_before_the_backward(device, name):
    for model in (build(name, device), fused(name, device, recompute=True)):
        output = model(**architectures.inputs(name, model))
        with torch.no_grad():
            model.fc2.weight.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            output.sum().backward()


@pytest.mark.parametrize("name", ["timm-mlp", "timm-swiglu"])
def test_recompute_with_a_hook_that_writes_to_the_activation(device, name):
    stock, model = build(name, device), fused(name, device, recompute=True)
    for each in (stock, model):
        each.fc2.register_forward_pre_hook(lambda module, args: args[0].mul_(2))
    assert_same_step(step(name, model), step(name, stock))


def snake(self, x):
    h = self.a(x)
    return self.b(torch.sin(h) * h * 0.3)


def test_a_formula_is_recomputed_at_any_size():
    stock, model, report = with_linears(snake, recompute=True)
    assert_same(model, stock, torch.randn(2, 8))
    assert [site.runs for site in report.sites] == [1, 1]


@pytest.mark.parametrize("forward", [snake, lambda s, x: s.b(F.gelu(s.a(x)))], ids=["site", "op"])
def test_recompute_under_compiled_autograd(forward):
    stock, model, report = with_linears(forward, recompute=True)
    x = torch.randn(2, 8)
    stock(x).square().sum().backward()
    loss = model(x).square().sum()
    torch.compiler.reset()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    assert any(site.runs and "recomputed" in site.pattern for site in report.sites)
    torch.testing.assert_close(model.b.weight.grad, stock.b.weight.grad)
