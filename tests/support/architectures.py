"""Tiny copies of well-known architectures, built by their own libraries, for testing `fuse`."""

import collections
import copy
import functools
import gc
from collections.abc import Callable
from dataclasses import dataclass, field

import timm
import torch
import transformers
from torch import nn
from torchvision import models

import torchops

WIDTH, HIDDEN, WORDS, LAYERS = 16, 64, 50, 2
SIZES = {
    "hidden_size": WIDTH,
    "intermediate_size": HIDDEN,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 2,
}
TEXT = {"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def vgg():
    with torch.device("meta"):  # its own classifier has 120 million weights
        model = models.VGG(nn.Identity(), init_weights=False)
    model.features = models.vgg.make_layers([8, "M", 8, 16, "M"])
    model.avgpool = nn.AdaptiveAvgPool2d(2)
    model.classifier = nn.Sequential(nn.Linear(64, 8), nn.ReLU(True), nn.Dropout(), nn.Linear(8, 4))
    return model


def resnet(block):
    model = models.ResNet(block, [2, 1, 1, 1])
    model.layer3 = model.layer4 = nn.Identity()
    model.fc = nn.Linear(128 * block.expansion, 4)
    return model


def convnext():
    stages = [models.convnext.CNBlockConfig(8, 16, 1), models.convnext.CNBlockConfig(16, None, 1)]
    return models.ConvNeXt(stages, stochastic_depth_prob=0.1, layer_scale=1.0, num_classes=4)


def timm_resnet():
    block = timm.models.resnet.BasicBlock
    return timm.models.ResNet(block, (1, 1, 1, 1), num_classes=4, channels=(64, 8, 8, 8))


def timm_vit():
    return timm.models.VisionTransformer(
        16, 4, num_classes=4, embed_dim=WIDTH, depth=LAYERS, num_heads=2
    )


def from_config(kind, **settings):
    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **settings))


def decoder(kind, **settings):
    return from_config(kind, num_key_value_heads=2, use_cache=False, **SIZES, **TEXT, **settings)


def gpt2():
    return from_config("gpt2", n_embd=WIDTH, n_layer=LAYERS, n_head=2, use_cache=False, **TEXT)


def t5():
    sizes = {"d_model": WIDTH, "d_ff": HIDDEN, "d_kv": 8, "num_layers": 1, "num_heads": 2}
    return from_config("t5", feed_forward_proj="gated-gelu", use_cache=False, **sizes, **TEXT)


def clip():
    vision = {"image_size": 16, "patch_size": 4, **SIZES}
    return from_config("clip", text_config=SIZES | TEXT, vision_config=vision, projection_dim=8)


def images(size=16, count=3):
    return {"x": torch.randn(count, 3, size, size)}


def tokens():
    return {"input_ids": torch.randint(3, WORDS, (3, 7))}


def vectors():
    return {"x": torch.randn(3, 7, WIDTH)}


@dataclass(frozen=True)
class Entry:
    """The `sites` that run in a forward, and its `launches` by op, without `recompute`."""

    build: Callable[[], nn.Module]
    inputs: Callable[[], dict]
    sites: int = 0
    launches: dict[str, int] = field(default_factory=dict)
    # With a ReLU, one rounding can switch a gradient on or off: compare these in float64 only.
    smooth: bool = True


RELU, SWIGLU, NORM = "bias_act(relu)", "gated(silu)", "batch_norm(relu)"
ADD_NORM, BIAS = "add_layer_norm", "add_bias"
# At these sizes, a stock layer norm with no add before it is left alone.
DECODER = {"rms_norm": 3, "add_rms_norm": 2, "rotary": 4}
ZOO = {
    "vgg": Entry(vgg, images, 3, {RELU: 3}, smooth=False),
    "resnet": Entry(lambda: resnet(models.resnet.BasicBlock), images, 7, {NORM: 14}, smooth=False),
    "resnet-bottleneck": Entry(
        lambda: resnet(models.resnet.Bottleneck), images, 10, {NORM: 20}, smooth=False
    ),
    "squeezenet": Entry(
        lambda: models.squeezenet1_1(num_classes=4),
        lambda: images(33),
        27,
        {RELU: 26},
        smooth=False,
    ),
    "convnext": Entry(convnext, images, 4, {BIAS: 4}),
    "vit": Entry(
        lambda: models.VisionTransformer(16, 4, LAYERS, 2, WIDTH, HIDDEN, num_classes=4),
        lambda: images(count=24),  # since the error in fewer logits is mostly chance
        3,
        {BIAS: 1, ADD_NORM: 2},
    ),
    "gpt2": Entry(gpt2, tokens, 4, {"activation(gelu_tanh)": 2, ADD_NORM: 2}),
    "bert": Entry(lambda: from_config("bert", **SIZES, **TEXT), tokens, 4, {ADD_NORM: 4}),
    "t5": Entry(
        t5,
        lambda: tokens() | {"decoder_input_ids": tokens()["input_ids"]},
        9,
        {"gated(gelu_tanh)": 2, "rms_norm": 7},
    ),
    "llama": Entry(lambda: decoder("llama"), tokens, 11, DECODER | {SWIGLU: 2}),
    "qwen2": Entry(lambda: decoder("qwen2"), tokens, 11, DECODER | {SWIGLU: 2}),
    "gemma": Entry(
        lambda: decoder("gemma", head_dim=8), tokens, 11, DECODER | {"gated(gelu_tanh)": 2}
    ),
    "phi3": Entry(lambda: decoder("phi3"), tokens, 11, DECODER | {SWIGLU: 2}),
    "clip": Entry(
        clip,
        lambda: tokens() | {"pixel_values": images()["x"]},
        8,
        {"activation(quick_gelu)": 4, ADD_NORM: 4},
    ),
    "transformer": Entry(
        lambda: nn.Transformer(WIDTH, 2, 1, 1, HIDDEN, 0.0, "gelu", batch_first=True),
        lambda: {"src": vectors()["x"], "tgt": vectors()["x"]},
        5,
        {ADD_NORM: 5},
    ),
    "timm-vit": Entry(timm_vit, images, 3, {BIAS: 1, ADD_NORM: 2}),
    "timm-resnet": Entry(timm_resnet, lambda: images(40), 10, {NORM: 18}, smooth=False),
    "timm-mlp": Entry(lambda: timm.layers.Mlp(WIDTH, HIDDEN), vectors),
    "timm-glu": Entry(
        lambda: timm.layers.GluMlp(WIDTH, HIDDEN), vectors, 1, {"elementwise(formula)": 1}
    ),
    "timm-swiglu": Entry(lambda: timm.layers.SwiGLU(WIDTH, HIDDEN), vectors, 1, {SWIGLU: 1}),
}


@functools.cache
def _original(name):
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(1)
        model = ZOO[name].build()
        # Zero biases, heads and scales would hide mistakes, and so would tiny weights.
        for parameter in model.parameters():
            spread = parameter[0].numel() ** -0.5 if parameter.ndim > 1 else 0.2
            parameter.add_(torch.randn_like(parameter), alpha=spread)
    return model


def build(name, device="cpu", dtype=torch.float64):
    """A stock model, with the same parameters at every call."""
    return copy.deepcopy(_original(name)).to(device, dtype)


def fused(name, device="cpu", dtype=torch.float64, recompute=False):
    model = build(name, device, dtype)
    torchops.fuse(model, recompute=recompute)
    return model


def inputs(name, model):
    torch.manual_seed(2)
    like = next(model.parameters())
    return {
        key: x.to(like).requires_grad_() if x.is_floating_point() else x.to(like.device)
        for key, x in ZOO[name].inputs().items()
    }


def first(output):
    return output if isinstance(output, torch.Tensor) else output[0]


def loss(output):
    weights = torch.arange(output.numel(), device=output.device).cos()
    return (output.flatten() * weights).sum()


def step(name, model, run=None):
    """The output of `run`, or else of the model, and every gradient, by name."""
    return step_on(inputs(name, model), model, run)


def step_on(given, model, run=None):
    torch.manual_seed(3)
    output = first((model if run is None else run)(**given))
    leaves = {k: x for k, x in [*given.items(), *model.named_parameters()] if x.requires_grad}
    gradients = torch.autograd.grad(loss(output), list(leaves.values()), allow_unused=True)
    return output.detach(), {k: x for k, x in zip(leaves, gradients, strict=True) if x is not None}


def assert_same_step(found, expected):
    """Bounds follow the largest element, since some gradients are zero but for rounding."""
    bound = {torch.float64: 1e-11, torch.float32: 1e-5}[expected[0].dtype]
    largest = [
        max(x.abs().max().item() for x in xs) for xs in ([expected[0]], expected[1].values())
    ]
    for ours, stock, scale in zip(found, expected, largest, strict=True):
        assert scale > 0
        torch.testing.assert_close(ours, stock, rtol=bound, atol=bound * scale)


def launches(function, *args, **kwargs):
    """How often each op is launched, once it is seen that none fell back to stock ops."""
    found = torchops.explain(function, *args, **kwargs)
    assert all(launch.kernel != "reference" for launch in found), found
    return dict(collections.Counter(launch.op for launch in found))


def saved_bytes(name, model):
    """What a forward leaves allocated. Hooks on saved tensors would switch `recompute` off."""
    given = inputs(name, model)
    loss(first(model(**given))).backward()  # libraries allocate their workspaces once
    gc.disable()  # or another test's tensors might be freed meanwhile
    try:
        if next(model.parameters()).is_cuda:
            before = torch.cuda.memory_stats()["requested_bytes.all.current"]
            _output = model(**given)
            return torch.cuda.memory_stats()["requested_bytes.all.current"] - before
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            _output = model(**given)
        return sum(e.nbytes() for e in profile.kineto_results.events() if e.name() == "[memory]")
    finally:
        gc.enable()


def classes(model):
    return {name: type(module) for name, module in model.named_modules()}
