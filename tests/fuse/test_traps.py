"""Whatever is done to a model, before `fuse` or after it, acts as it does on the stock model.

Sharding needs two processes, so it is in support/ranks/fused.py.
"""

import copy
import functools
from typing import NamedTuple

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from transformers.activations import NewGELUActivation

import torchops
from tests.support import architectures
from tests.support.architectures import assert_same_step, build, fused, step, step_on


class Site(NamedTuple):
    """Where a model has an activation, and the names of it and of its neighbours there."""

    model: str
    recompute: bool
    parent: str
    producer: str
    activation: str
    consumer: str

    def path(self, role):
        return f"{self.parent}.{getattr(self, role)}".lstrip(".")


LLAMA = "layers.0.mlp", "gate_proj", "act_fn", "down_proj"
SITES = {
    "vgg": Site("vgg", False, "features", "3", "4", "5"),
    "resnet": Site("resnet", False, "layer1.0", "bn2", "relu", "conv2"),
    "llama": Site("llama", False, *LLAMA),
    "llama-recompute": Site("llama", True, *LLAMA),
    "gpt2-recompute": Site("gpt2", True, "h.0.mlp", "c_fc", "act", "c_proj"),
    "vit-recompute": Site("vit", True, "encoder.layers.encoder_layer_0.mlp", "0", "1", "3"),
}
pytestmark = pytest.mark.usefixtures("every_site_runs")
each_site = pytest.mark.parametrize("site", SITES.values(), ids=SITES)
before_and_after = pytest.mark.parametrize("when", ["before", "after"])


def changed(site, device, change, when=None):
    """The model, changed `when` it is fused, or never fused."""
    model = build(site.model, device)
    if when == "after":
        assert torchops.fuse(model, recompute=site.recompute).fused
    torch.manual_seed(4)
    change(model)
    if when == "before":
        torchops.fuse(model, recompute=site.recompute)
    return model


def check(site, device, change):
    expected = step(site.model, changed(site, device, change))
    assert not torch.allclose(expected[0], step(site.model, build(site.model, device))[0])
    for when in ("before", "after"):
        model = changed(site, device, change, when)
        assert_same_step(step(site.model, model), expected)
    torchops.unfuse(model)
    assert_same_step(step(site.model, model), expected)


def output_hook(module):
    module.register_forward_hook(lambda module, args, output: output.sin())


def input_hook(module):
    module.register_forward_pre_hook(lambda module, args: args[0].sin())


def own_forward(module):
    stock = module.forward
    module.forward = lambda x: stock(x).sin()


def subclass(module):
    class Bent(type(module)):
        def forward(self, x):
            return super().forward(x).sin()

    module.__class__ = Bent


def pruning(module):
    for name, _ in list(module.named_parameters()):
        prune.l1_unstructured(module, name, 0.5)


def weight_norm(module):
    parametrizations.weight_norm(module).parametrizations.weight.original0.detach().mul_(2)


def weight_norm_by_hook(module):
    with pytest.warns(FutureWarning):
        nn.utils.weight_norm(module).weight_g.detach().mul_(2)


def new_parameters(module):
    for name, parameter in list(module.named_parameters()):
        setattr(module, name, nn.Parameter(parameter.detach() + 0.25))


@pytest.mark.parametrize("change", [output_hook, input_hook, own_forward, subclass])
@pytest.mark.parametrize("role", ["producer", "activation", "consumer"])
@each_site
def test_a_child_that_is_called_differently(device, site, role, change):
    check(site, device, lambda model: change(model.get_submodule(site.path(role))))


@pytest.mark.parametrize("change", [pruning, weight_norm, weight_norm_by_hook, new_parameters])
@each_site
def test_children_whose_weights_are_computed_or_replaced(device, site, change):
    def change_both(model):
        for role in ("producer", "consumer"):
            change(model.get_submodule(site.path(role)))

    check(site, device, change_both)


@each_site
def test_an_activation_that_is_replaced(device, site):
    check(site, device, lambda model: model.set_submodule(site.path("activation"), nn.Tanh()))


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@each_site
def test_lora(device, site):
    roles = ["consumer"] if site.model == "resnet" else ["producer", "consumer"]
    targets = [site.path(role) for role in roles]
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    check(site, device, lambda model: peft.inject_adapter_in_model(copy.deepcopy(config), model))


@pytest.mark.parametrize(
    ("site", "role", "attribute", "value"),
    [
        ("vgg", "producer", "bias", None),
        ("vgg", "producer", "padding", (2, 2)),
        ("vgg", "producer", "padding_mode", "reflect"),
        ("vit-recompute", "activation", "approximate", "tanh"),
        ("vit-recompute", "consumer", "bias", None),
    ],
)
def test_a_changed_attribute(device, site, role, attribute, value):
    path = SITES[site].path(role)
    check(SITES[site], device, lambda model: setattr(model.get_submodule(path), attribute, value))


def test_dropout_that_is_switched_on(device):
    site = SITES["vit-recompute"]
    check(site, device, lambda model: setattr(model.get_submodule(site.parent)[2], "p", 0.5))


def test_a_layer_inserted_in_a_sequential(device):
    check(SITES["vgg"], device, lambda model: model.features.insert(1, nn.Tanhshrink()))


def test_a_shortcut_that_is_added(device):
    def change(model):
        model.layer1[0].downsample = nn.Tanh()

    check(SITES["resnet"], device, change)


class Snake(nn.Module):
    def __init__(self):
        super().__init__()
        self.alpha, self.gain = nn.Parameter(torch.rand(8) + 0.5), 0.5

    def forward(self, x):
        y = x + self.gain * torch.sin(self.alpha * x) ** 2
        return y if self.training else y * 2


def small(device, *layers, recompute=False):
    """A stock Sequential, and a fused copy."""
    stock = nn.Sequential(*layers).to(device, torch.float64)
    model = copy.deepcopy(stock)
    torchops.fuse(model, recompute=recompute)
    return stock, model


def noise(device, *shape):
    return torch.randn(shape, device=device, dtype=torch.float64, requires_grad=True)


def test_neither_numbers_nor_training_are_frozen(device):
    stock, model = small(device, nn.Linear(8, 8), Snake())
    given = {"input": noise(device, 5, 8)}
    assert sum(architectures.launches(model, **given).values()) == 1
    for gain, training in [(0.5, True), (3.0, True), (3.0, False), (0.5, True)]:
        for each in (stock, model):
            each.train(training)[1].gain = gain
        assert_same_step(step_on(given, model), step_on(given, stock))


def test_a_slope_changed_after_a_convolution_is_fused(device):
    stock, model = small(device, nn.Conv2d(3, 4, 3), nn.LeakyReLU(0.1))
    given = {"input": noise(device, 2, 3, 6, 6)}
    assert architectures.launches(model, **given) == {"bias_act(leaky_relu)": 1}
    for slope in (0.1, 0.5, -0.5):  # with the last, the output no longer tells the input's sign
        stock[1].negative_slope = model[1].negative_slope = slope
        assert_same_step(step_on(given, model), step_on(given, stock))


def test_a_convolution_without_a_batch(device):
    stock, model = small(device, nn.Conv2d(3, 4, 3), nn.ReLU())
    given = {"input": noise(device, 3, 6, 6)}  # every axis of the output is as long as the bias
    assert_same_step(step_on(given, model), step_on(given, stock))


@each_site
def test_hooks_on_all_modules_see_every_call(device, site):
    def calls(model):
        names, seen = {module: name for name, module in model.named_modules()}, []

        def record(module, args, output):
            if names.get(module, "").startswith(site.parent):
                seen.append((names[module], architectures.first(output).detach().clone()))

        with nn.modules.module.register_module_forward_hook(record):
            step(site.model, model)
        return [name for name, _ in seen], [output for _, output in seen]

    names, outputs = calls(build(site.model, device))
    found = calls(fused(site.model, device, recompute=site.recompute))
    assert found[0] == names
    torch.testing.assert_close(found[1], outputs)


@before_and_after
@pytest.mark.parametrize("role", ["producer", "activation", "consumer"])
@pytest.mark.parametrize("name", ["llama-recompute", "gpt2-recompute"])
def test_backward_hooks(device, name, role, when):
    site = SITES[name]

    def change(model):
        module = model.get_submodule(site.path(role))
        module.register_full_backward_hook(lambda module, found, given: (found[0] * 2,))

    found, expected = (step(site.model, changed(site, device, change, w)) for w in (when, None))
    assert_same_step(found, expected)


@before_and_after
def test_a_site_runs_fused_again_once_its_hook_is_removed(device, when):
    site, handles = SITES["vgg"], []

    def change(model):
        handles.append(model.features[0].register_forward_hook(lambda *args: None))

    model = changed(site, device, change, when)
    assert (
        architectures.launches(model, **architectures.inputs("vgg", model)).get(
            architectures.RELU, 0
        )
        < 3
    )
    handles.pop().remove()
    assert architectures.launches(model, **architectures.inputs("vgg", model)) == {
        architectures.RELU: 3
    }


def test_slices_and_single_layers_of_a_sequential(device):
    stock, model = build("vgg", device).features, fused("vgg", device).features
    x = noise(device, 2, 3, 8, 8)
    for end in range(1, len(stock) + 1):
        torch.testing.assert_close(model[:end](x), stock[:end](x))
        torch.testing.assert_close(model[end:](model[:end](x)), stock(x))
    torch.testing.assert_close(model[0](x), stock[0](x))
    assert model[0](x).min() < 0


class IgnoresResults(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.relu = nn.Conv2d(3, 3, 1), nn.ReLU(inplace=True)

    def forward(self, x):
        y = self.conv(x)
        self.relu(y)
        z = y * -2
        z += x
        self.relu(z)
        return z + y


class AddsToItsArgument(nn.Module):
    def forward(self, x, residual):
        x += residual
        return F.relu(x, inplace=True)


class ReadsItsConvolutionTwice(IgnoresResults):
    def forward(self, x):
        y = self.conv(x)
        return torch.cat([F.relu(y), y])


@pytest.mark.parametrize("kind", [IgnoresResults, ReadsItsConvolutionTwice])
def test_values_that_are_read_again(device, kind):
    stock, model = small(device, kind())
    given = {"input": noise(device, 2, 3, 4, 4)}
    assert_same_step(step_on(given, model), step_on(given, stock))


def test_a_write_in_place_reaches_the_caller(device):
    module = AddsToItsArgument()
    torchops.fuse(module)
    x, residual = noise(device, 4, 8), noise(device, 4, 8)
    y = x.clone()
    assert module(y, residual) is y
    torch.testing.assert_close(y, F.relu(x + residual))


def test_one_activation_module_after_several_convolutions(device):
    relu = nn.ReLU(inplace=True)
    stock, model = small(device, nn.Conv2d(3, 8, 1), relu, nn.Conv2d(8, 8, 1), relu)
    given = {"input": noise(device, 2, 3, 4, 4)}
    assert_same_step(step_on(given, model), step_on(given, stock))
    assert architectures.launches(model, **given) == {architectures.RELU: 2}
    x = noise(device, 2, 4, 4, 4)
    assert torch.equal(model[1](x.clone()), F.relu(x))


def test_a_copied_decoder_layer_keeps_its_activation(device):
    layer = nn.TransformerDecoderLayer(8, 2, 16, 0.0, NewGELUActivation(), batch_first=True)
    stock = layer.to(device, torch.float64)
    given = {"tgt": noise(device, 2, 5, 8), "memory": noise(device, 2, 5, 8)}
    expected, expected_of_copy = step_on(given, stock), step_on(given, copy.deepcopy(stock))
    assert torchops.fuse(layer, recompute=True).fused
    assert_same_step(step_on(given, layer), expected)
    # PyTorch's own copy falls back to ReLU if the activation is a module.
    assert_same_step(step_on(given, copy.deepcopy(layer)), expected_of_copy)


@pytest.mark.filterwarnings("ignore:.*nested.tensor")
@pytest.mark.parametrize("hooked", [False, True], ids=["fast path", "layer by layer"])
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("activation", [F.relu, nn.GELU()], ids=["function", "module"])
def test_an_encoder_with_a_padding_mask(device, activation, recompute, hooked):
    layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0, activation, batch_first=True)
    stock = nn.TransformerEncoder(layer, 2).to(device).eval()
    model, nested = copy.deepcopy(stock), []
    torchops.fuse(model, recompute=recompute)
    if hooked:  # which sends nested tensors through the layer's Python code
        for each in (stock, model):
            each.layers[0].norm1.register_forward_pre_hook(lambda _, x: nested.append(x[0]))
    x = torch.randn(2, 5, 16, device=device)
    mask = torch.arange(5, device=device) >= torch.tensor([[5], [3]], device=device)
    with torch.no_grad():
        torch.testing.assert_close(*(m(x, src_key_padding_mask=mask) for m in (model, stock)))
    assert [x.is_nested for x in nested] == [True, True] * hooked


@before_and_after
def test_a_parametrization_of_the_fused_module_itself(device, when):
    stock = nn.Sequential(Snake()).to(device, torch.float64)
    model, given = copy.deepcopy(stock), {"input": noise(device, 5, 8)}
    if when == "after":
        assert torchops.fuse(model).fused
    for each in (stock, model):
        nn.utils.parametrize.register_parametrization(each[0], "alpha", nn.Softplus())
    for action in (torchops.fuse, torchops.unfuse):
        action(model)
        assert_same_step(step_on(given, model), step_on(given, stock))
    assert architectures.launches(model, **given) == {}
    for each in (stock, model):
        nn.utils.parametrize.remove_parametrizations(each[0], "alpha")
    assert_same_step(step_on(given, model), step_on(given, stock))


def test_a_subclass_with_a_forward_of_its_own(device):
    class Scaled(nn.Conv2d):
        def forward(self, x):
            return super().forward(x) * -2

    class Reversed(nn.Sequential):
        def forward(self, x):
            return self[0](self[1](x))

    stock, model = small(device, Scaled(3, 3, 1), nn.ReLU(), Reversed(nn.Conv2d(3, 3, 1), nn.ELU()))
    given = {"input": noise(device, 2, 3, 4, 4)}
    assert_same_step(step_on(given, model), step_on(given, stock))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_quantization_fuses_modules_after_unfuse():
    fold = functools.partial(torch.ao.quantization.fuse_modules, modules_to_fuse=["0", "1"])
    stock, model = build("vgg").eval().features, fused("vgg").eval().features
    torchops.unfuse(model)
    stock, model = fold(stock), fold(model)
    assert architectures.classes(model) == architectures.classes(stock)
    x = noise("cpu", 2, 3, 8, 8)
    assert torch.equal(model(x), stock(x))


def test_fuse_runs_nothing_of_a_forward_with_effects(device):
    class Counts(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))
            self.seen, self.last = [], None

        def forward(self, x):
            self.calls += 1
            self.seen.append(x.shape)
            self.last = x
            x = x + torch.rand(()) * 0
            return x * x.sigmoid() if x.sum() > 0 else x

    module, random = Counts().to(device), torch.get_rng_state()
    assert torchops.fuse(module).fused
    assert (module.calls.item(), module.seen, module.last) == (0, [], None)
    assert torch.equal(torch.get_rng_state(), random)
    x = torch.ones(3, device=device)
    torch.testing.assert_close(module(x), x * x.sigmoid())
    assert (module.calls.item(), module.seen, module.last) == (1, [x.shape], x)
