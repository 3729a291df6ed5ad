"""`fuse` on row norms, rotary and the loss: what is a site, and what only looks like one."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchops
from tests.support.small_modules import assert_same, launched, module_of

pytestmark = pytest.mark.usefixtures("every_site_runs")
SHAPE = (4, 32, 8, 32)  # large enough for a lone norm


def twins(forward, device, dtype=torch.float64, **more):
    """A fused module and its stock twin, with vectors `w` and `b` and a Linear `a`."""
    w, b = map(nn.Parameter, torch.randn(2, 32))
    stock = module_of(forward, w=w, b=b, a=nn.Linear(32, 32), **more).to(device, dtype)
    torchops.fuse(model := copy.deepcopy(stock))
    return model, stock


def row_ops(model, *args):
    return [op for op in launched(model, *args) if not op.startswith("elementwise")]


def llama(self, x):
    dtype = x.dtype
    x = x.to(torch.float64)
    variance = x.pow(2).mean(-1, keepdim=True)
    x = x * torch.rsqrt(variance + 1e-6)
    return self.w * x.to(dtype)


def gemma(self, x):
    return (x * (x.square().mean(-1, True) + 1e-6).rsqrt() * (1.0 + self.w)).type_as(x)


def by_variance(self, x):
    mean, variance = x.mean(dim=-1, keepdim=True), x.var(dim=-1, keepdim=True, unbiased=False)
    return self.w * (x - mean) / torch.sqrt(variance + 1e-5) + self.b


def over_channels(self, x):
    u = x.mean(1, keepdim=True)
    s = (x - u).pow(2).mean(1, keepdim=True)
    x = (x - u) / torch.sqrt(s + 1e-6)
    return self.w[:, None, None] * x + self.b[:, None, None]


def over_heads(self, x):
    return llama(self, x.transpose(1, 2))


def gate_before(self, x):
    x = x * F.silu(self.a(x))
    return self.w * (x * torch.pow(1e-6 + torch.mean(x * x, 3, keepdim=True), -0.5))


def modulated(self, x):
    scale, shift = self.a(x[:, :1, :1]), x[:, 1:2, :1]
    return F.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift


def pre_norm(self, x):
    x = x + self.a(x)
    residual = x
    x = llama(self, x)
    return residual + self.a(x)


def pre_norm_in_one_line(self, x):
    x = x + self.a(x)
    return x + self.a(F.rms_norm(x, [32], self.w))


def post_norm(self, x):
    return F.layer_norm(self.a(x) + x, (8, 32), eps=0.1)


def sum_read_first(self, x):
    x = x + self.a(x)
    return x.sin() * F.layer_norm(x, (32,), self.w, self.b)


NORMS = {
    llama: "rms_norm",
    gemma: "rms_norm",
    by_variance: "layer_norm",
    over_channels: "layer_norm",
    over_heads: "rms_norm",
    modulated: "layer_norm",
    pre_norm: "add_rms_norm",
    pre_norm_in_one_line: "add_rms_norm",
    post_norm: "add_layer_norm",
    sum_read_first: "layer_norm",
}


@pytest.mark.parametrize("forward", NORMS, ids=lambda forward: forward.__name__)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_norms(device, forward, layout):
    model, stock = twins(forward, device)
    x = torch.randn(SHAPE, dtype=torch.float64, device=device).contiguous(memory_format=layout)
    assert_same(model, stock, x)
    assert model(x).detach_().stride() == stock(x).stride()
    if layout is torch.contiguous_format:
        ops = launched(model, x)
        assert (row_ops(model, x), ops[0]) == ([NORMS[forward]], NORMS[forward])


def test_a_gate_before_a_norm_stays_before_it(device):
    model, stock = twins(gate_before, device)
    assert_same(model, stock, x := torch.randn(SHAPE, dtype=torch.float64, device=device))
    assert launched(model, x) == ["gated(silu)", "rms_norm"]


NEARLY = {
    "eps outside the root": lambda self, x: x / (x.pow(2).mean(-1, True).sqrt() + 0.1) * self.w,
    "unbiased": lambda self, x: (x - x.mean(-1, True)) * (x.var(-1, keepdim=True) + 0.1).rsqrt(),
    "not centred": lambda self, x: x * (x.var(-1, keepdim=True, correction=0) + 0.1).rsqrt(),
    "two axes": lambda self, x: (
        (x - x.mean(1, True)) * ((x - x.mean(1, True)).square().mean(-1, True) + 0.1).rsqrt()
    ),
    "of another tensor": lambda self, x: x * (self.a(x).square().mean(-1, True) + 0.1).rsqrt(),
    "another power": lambda self, x: x * (x.pow(4).mean(-1, True) + 0.1).rsqrt(),
    "times the root": lambda self, x: x * (x.pow(2).mean(-1, True) + 0.1).sqrt(),
    "the root over x": lambda self, x: (x.pow(2).mean(-1, True) + 0.1).rsqrt() / x.exp(),
    "a tensor for eps": lambda self, x: x * (x.pow(2).mean(-1, True) + self.w.square()).rsqrt(),
    "of a rounded copy": lambda self, x: x * (x.float().pow(2).mean(-1, True) + 0.1).rsqrt(),
}


@pytest.mark.parametrize("name", NEARLY)
def test_what_is_nearly_a_norm_does_what_it_says(device, name):
    model, stock = twins(NEARLY[name], device)
    x = torch.randn(SHAPE, dtype=torch.float64, device=device)
    torch.testing.assert_close(model(x), stock(x), rtol=1e-5, atol=1e-5)
    assert not [op for op in launched(model, x) if "norm" in op]


def test_a_cast_to_float64_is_kept_with_its_eps(device):
    model, stock = twins(
        lambda self, x: F.rms_norm(x.to(torch.float64), (32,)), device, torch.float32
    )
    x = 1e-4 * torch.randn(SHAPE, device=device)
    torch.testing.assert_close(model(x), stock(x))


@pytest.mark.gpu
def test_a_cast_to_another_device_is_kept():
    model, _ = twins(lambda self, x: F.layer_norm(x + x, (32,)).type_as(self.w), "cpu")
    assert model(torch.randn(SHAPE, dtype=torch.float64, device="cuda")).is_cpu


def in_float32(self, x):
    dtype = x.dtype
    h = x.float()
    return self.w * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)).to(dtype)


def writes_after(self, x):
    x = self.a(x)
    x += in_float32(self, x)
    x = x + self.a(x.clone())
    y = in_float32(self, x)
    return x.mul_(2) + y


def test_the_model_may_write_to_what_the_stock_norm_does_not_save(device):
    model, stock = twins(writes_after, device, torch.bfloat16)
    x = torch.randn(SHAPE, device=device).bfloat16()
    assert row_ops(model, x) == ["rms_norm", "add_rms_norm"]
    found, expected = (torch.autograd.grad(m(x).square().mean(), m.w)[0] for m in (model, stock))
    torch.testing.assert_close(found, expected, rtol=0.03, atol=0.003)


def shows_its_sum(self, x):
    x = x + self.a(x)
    y = in_float32(self, x)
    return y * x.cos(), x


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_hidden_state_has_its_whole_gradient(device, dtype):
    model, stock = twins(shows_its_sum, device, dtype)
    x = torch.randn(SHAPE, device=device).to(dtype)
    assert row_ops(model, x) == ["add_rms_norm"]
    found, expected = (
        torch.autograd.grad(y.sum(), hidden)[0] for y, hidden in (model(x), stock(x))
    )
    assert (found - expected).norm() < 4 * torch.finfo(dtype).eps * expected.norm()


def in_a_checkpoint(self, x):
    return checkpoint(pre_norm, self, x, use_reentrant=False)


def test_under_checkpointing(device):
    assert_same(*twins(in_a_checkpoint, device), torch.randn(SHAPE, device=device).double())


def mlp(self, x):
    rows = x.shape[0]
    if self.gate is not None:
        return self.gate(x) * self.up(x)
    x = self.up(x)
    return x[:rows].sin()


def mlp_with_a_shortcut(self, x):
    return self.up(x) + x


def mlp_in_float32(self, x):
    with torch.autocast(x.device.type, enabled=False):
        return self.up(x)


def norm_and_mlp(self, x):
    return self.mlp(F.layer_norm(x + x, (32,), self.w, self.b))


@pytest.mark.parametrize(
    ("forward", "is_hooked", "narrows"),
    [
        (mlp, False, True),
        (mlp, True, False),
        (mlp_with_a_shortcut, False, False),
        (mlp_in_float32, False, False),
    ],
)
def test_a_module_that_only_multiplies_is_given_16_bits(device, forward, is_hooked, narrows):
    inner = nn.Sequential(module_of(forward, gate=None, up=nn.Linear(32, 32)))
    model, stock = twins(norm_and_mlp, device, torch.float32, mlp=inner)
    if is_hooked:
        model.mlp[0].up.register_forward_pre_hook(lambda *_: None)
    x = torch.randn(SHAPE, device=device)
    with torch.autocast(device, torch.bfloat16):
        with torch.profiler.profile(record_shapes=True, acc_events=True) as profile:
            found = model(x)
        torch.testing.assert_close(found, stock(x), rtol=0.02, atol=0.02)
    events = profile.profiler.kineto_results.events()
    linear = next(event for event in events if event.name() == "aten::linear")
    assert (linear.dtypes()[0] == "c10::BFloat16") == narrows


def attention(self, x):
    q, k = self.a(x), self.c(x)
    if self.between:
        self.between(x)
    v = self.d(x)
    return q * k.sin() + v


@pytest.mark.parametrize("between", [None, lambda x: x.data.neg_()], ids=["nothing", "a write"])
def test_linears_share_a_cast_unless_other_code_runs_between_them(device, between):
    stock = module_of(
        attention, a=nn.Linear(32, 32), c=nn.Linear(32, 32), d=nn.Linear(32, 32), between=between
    ).to(device)
    report = torchops.fuse(model := copy.deepcopy(stock))
    x, found = torch.randn(SHAPE, device=device), []
    for module in (model, stock):
        with torch.autocast(device, torch.bfloat16):
            y = module(given := x.clone().requires_grad_() * 1)
        found.append(torch.cat([y, *torch.autograd.grad(y.sum(), given)]))
    assert (found[0] - found[1]).norm() < 0.01 * found[1].norm()
    assert [site.runs for site in report.sites if "cast" in site.pattern] == [1 if between else 2]


def test_a_lone_gelu(device):
    model, stock = twins(lambda self, x: F.gelu(self.a(x).flip(0)), device)
    assert_same(model, stock, x := torch.randn(SHAPE, dtype=torch.float64, device=device))
    assert launched(model, x) == ["activation(gelu)"]


def halves(x):
    return torch.cat((-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), dim=-1)


def chunks(x):
    a, b = x.chunk(2, -1)
    return torch.cat([-b, a], 3)


def neighbours(x):
    return torch.stack((-x[..., 1::2], x[..., ::2]), dim=-1).flatten(-2)


def backwards(x):
    a, b = x.chunk(2, -1)
    return torch.cat((-a, b), -1)


def neighbours_as_halves(x):
    return torch.cat((-x[..., 1::2], x[..., ::2]), dim=-1)


def halves_as_neighbours(x):
    a, b = x.chunk(2, -1)
    return torch.stack((-b, a), -1).flatten(-2)


def of_another_axis(x):
    a, b = x.chunk(2, 2)
    return torch.cat((-b, a), 2)


def rotates(self, x):
    x = x.transpose(1, 2)
    part, rest = x[..., : self.turned], x[..., self.turned :]
    cos, sin = self.w[: self.turned], self.b[: self.turned]
    return torch.cat([part * cos + self.turn(part) * sin, rest], dim=-1)


@pytest.mark.parametrize("turned", [32, 16, 8])
@pytest.mark.parametrize(
    "turn",
    [
        halves,
        chunks,
        neighbours,
        backwards,
        neighbours_as_halves,
        halves_as_neighbours,
        of_another_axis,
    ],
)
def test_rotary(device, turn, turned):
    model, stock = twins(rotates, device, turn=turn, turned=turned)
    assert_same(model, stock, x := torch.randn(SHAPE, dtype=torch.float64, device=device))
    assert row_ops(model, x) == ["rotary"] * (turn in (halves, chunks, neighbours))


def with_a_loss(self, x, target):
    logits = self.a(x)
    loss = F.cross_entropy(logits.float().view(-1, 32), target, ignore_index=3, label_smoothing=0.1)
    return loss, logits


def test_a_loss_makes_no_float32_copy_and_the_logits_may_be_written(device):
    model, stock = twins(with_a_loss, device, torch.bfloat16)
    x, target = (
        torch.randn(SHAPE, device=device).bfloat16(),
        torch.randint(32, (1024,), device=device),
    )
    found, saved = [], []
    for module in (model, stock):
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            loss, logits = module(x, target)
        has_copy = any((x.dtype, x.numel()) == (torch.float32, logits.numel()) for x in saved)
        assert has_copy == (module is stock)
        logits.detach().zero_()
        found.append([loss, *torch.autograd.grad(loss, module.a.weight)])
    torch.testing.assert_close(*found)


def test_a_bad_target_gives_the_stock_error():
    model, _ = twins(with_a_loss, "cpu", torch.float32)
    with pytest.raises(IndexError, match=r"^Target 32 is out of bounds"):
        model(torch.randn(SHAPE), torch.full((1024,), 32))


def language_model(kind, device, dtype):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4}
    sizes |= {"num_key_value_heads": 2, "head_dim": 16} if kind != "gpt_neox" else {}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=97, num_hidden_layers=1, pad_token_id=0, **sizes
    )
    return transformers.AutoModelForCausalLM.from_config(config).to(device, dtype)


LOSS = {"cross_entropy", "cross_entropy(total)"}
LANGUAGE_MODELS = {
    **{
        kind: {"rms_norm", "add_rms_norm", "rotary"}
        for kind in ("llama", "qwen3", "gemma3_text", "glm")
    },
    "cohere": {"layer_norm", "rotary"},
    "gpt_neox": {"rotary"},
}


@pytest.mark.parametrize("kind", LANGUAGE_MODELS)
@pytest.mark.parametrize("items", [None, 40])
def test_language_models(device, kind, items):
    stock = language_model(kind, device, torch.float32)
    torchops.fuse(model := copy.deepcopy(stock))
    tokens = torch.randint(97, (2, 200), device=device)
    given = {"labels": tokens.masked_fill(tokens < 30, -100), "num_items_in_batch": items}
    assert {*launched(lambda: model(tokens, **given))} >= LANGUAGE_MODELS[kind] | LOSS
    found = []
    for module in (model, stock):
        output = module(tokens, **given)
        assert type(output.logits) is type(output.loss) is torch.Tensor
        found.append(
            [output.loss, output.logits, *torch.autograd.grad(output.loss, [*module.parameters()])]
        )
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)


def test_a_models_own_loss_function_is_given_its_logits():
    model, seen = language_model("llama", "cpu", torch.float32), []
    report = torchops.fuse(model)
    model.loss_function = lambda logits, **_: seen.append(type(logits))
    model(tokens := torch.randint(97, (2, 200)), labels=tokens)
    assert seen == [torch.Tensor]
    assert "cross-entropy" in [site.pattern for site in report.skipped]
