"""`fuse` on whole models: the same results from fewer passes, and the same object otherwise."""

import copy
import functools
import pickle
from pathlib import Path

import pytest
import torch

import torchops
from tests.support import architectures
from tests.support.architectures import ZOO, assert_same_step, build, fused, step
from torchops._fuse.products import adds_bias_apart

pytestmark = pytest.mark.usefixtures("every_site_runs")
each_model = pytest.mark.parametrize("name", ZOO)
with_and_without_recompute = pytest.mark.parametrize(
    "recompute", [False, True], ids=["plain", "recompute"]
)
SMOOTH = [name for name, entry in ZOO.items() if entry.smooth]
RECOMPUTED = ["gpt2", "llama", "phi3", "vit", "convnext", "timm-vit", "timm-mlp", "timm-swiglu"]
ONE_OF_EACH_PATTERN = ["vgg", "resnet", "gpt2", "llama", "vit"]


@with_and_without_recompute
@each_model
def test_outputs_gradients_and_buffers_match_stock(device, name, recompute):
    stock, model = build(name, device), fused(name, device, recompute=recompute)
    for training in (True, False):
        assert_same_step(step(name, model.train(training)), step(name, stock.train(training)))
        torch.testing.assert_close(dict(model.named_buffers()), dict(stock.named_buffers()))
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            found, expected = (
                architectures.first(m(**architectures.inputs(name, m))) for m in (model, stock)
            )
        torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9)


@with_and_without_recompute
@pytest.mark.parametrize("name", SMOOTH)
def test_float32_matches_stock(device, name, recompute):
    found = step(name, fused(name, device, torch.float32, recompute))
    assert_same_step(found, step(name, build(name, device, torch.float32)))


@with_and_without_recompute
@pytest.mark.parametrize("name", ["gpt2", "llama", "vit"])
def test_autocast_is_about_as_accurate_as_stock(device, name, recompute):
    def flat(model, enabled):
        output, gradients = step(name, model.eval(), torch.autocast(device, half, enabled)(model))
        return output, torch.cat([x.flatten() for x in gradients.values()])

    half = torch.bfloat16
    stock, model = build(name, device, torch.float32), fused(name, device, torch.float32, recompute)
    results = flat(model, True), flat(stock, True), flat(stock, False)
    for found, expected, exact in zip(*results, strict=True):
        assert found.dtype == expected.dtype
        assert (found - exact).norm() <= 1.5 * (expected - exact).norm()


@each_model
def test_sites_and_launches(device, name):
    model = build(name, device, torch.float32)
    report = torchops.fuse(model)
    assert architectures.launches(model, **architectures.inputs(name, model)) == ZOO[name].launches
    assert [site.runs for site in report.fused if site.runs] == [1] * ZOO[name].sites, report
    backward = [
        n for op, n in architectures.launches(step, name, model).items() if op.endswith("backward")
    ]
    assert sum(backward) == sum(ZOO[name].launches.values())


@with_and_without_recompute
@each_model
def test_the_report_names_modules_and_gives_reasons(name, recompute):
    model = build(name)
    report = torchops.fuse(model, recompute=recompute)
    for site in (*report.fused, *report.skipped):
        model.get_submodule(site.module)
        assert site.pattern
        assert f"{Path(site.file).name}:{site.line}" in str(report)
    assert not any("could not follow" in site.reason for site in report.skipped)
    assert bool(report.fused) == (
        architectures.classes(model) != architectures.classes(build(name))
    )


def test_convolutions_are_left_to_a_back_end_that_adds_the_bias_itself(monkeypatch):
    monkeypatch.setattr(torchops._fuse.products, "adds_bias_apart", adds_bias_apart)
    model = fused("vgg", dtype=torch.float32)
    assert architectures.launches(step, "vgg", model) == {}


@pytest.mark.gpu
def test_convolutions_are_fused_on_a_gpu(monkeypatch):
    monkeypatch.setattr(torchops._fuse.products, "adds_bias_apart", adds_bias_apart)
    model = fused("vgg", dtype=torch.float32).cuda()
    assert (
        architectures.launches(model, **architectures.inputs("vgg", model)) == ZOO["vgg"].launches
    )


def copied_biases(name):
    """A norm's site saves a copy of its bias, to which the stock norm lets a model write."""
    modules = build(name, "cpu", torch.float32).modules()
    return sum(m.bias.nbytes for m in modules if isinstance(m, torch.nn.BatchNorm2d))


@each_model
def test_saved_bytes(device, name):
    stock = architectures.saved_bytes(name, build(name, device, torch.float32))
    plain, recomputed = (
        architectures.saved_bytes(name, fused(name, device, torch.float32, recompute))
        for recompute in (False, True)
    )
    assert 0 < recomputed <= plain <= stock + copied_biases(name)
    if name in RECOMPUTED:
        assert recomputed < plain


@pytest.mark.parametrize("name", [*ONE_OF_EACH_PATTERN, "timm-glu"])
def test_saved_bytes_under_autocast(device, name):
    models = [fused(name, device, torch.float32, recompute) for recompute in (True, False)]
    models.append(build(name, device, torch.float32))
    with torch.autocast(device, torch.bfloat16, cache_enabled=False):
        recomputed, plain, stock = (architectures.saved_bytes(name, model) for model in models)
    assert 0 < recomputed <= plain <= stock + copied_biases(name)
    if name in RECOMPUTED:
        assert recomputed < plain


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_recompute_frees_one_hidden_tensor_in_each_layer(device, name):
    plain, recomputed = (fused(name, device, torch.float32, r) for r in (False, True))
    hidden = architectures.inputs(name, plain)["input_ids"].numel() * architectures.HIDDEN * 4
    assert (
        architectures.saved_bytes(name, plain) - architectures.saved_bytes(name, recomputed)
        == architectures.LAYERS * hidden
    )


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))], ids=["copy", "pickle"]
)
@with_and_without_recompute
@pytest.mark.parametrize("name", ONE_OF_EACH_PATTERN)
def test_a_duplicate_is_fused_and_independent(device, name, recompute, duplicate):
    model = fused(name, device, recompute=recompute)
    launches, twin = architectures.launches(step, name, model), duplicate(model)
    torchops.unfuse(model)
    for parameter in model.parameters():
        parameter.detach().fill_(torch.nan)
    assert_same_step(step(name, twin), step(name, build(name, device)))
    assert architectures.launches(step, name, twin) == launches
    torchops.unfuse(twin)
    assert architectures.classes(twin) == architectures.classes(build(name))


@pytest.mark.parametrize("name", ["vgg", "resnet", "gpt2", "llama"])
def test_compile(device, name):
    torch.compiler.reset()
    model = fused(name, device, recompute=True).eval()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_same_step(step(name, model, compiled), step(name, build(name, device).eval()))


@pytest.mark.parametrize(
    ("name", "strict"), [("vgg", True), ("resnet", False), ("gpt2", False), ("timm-swiglu", True)]
)
def test_export(device, name, strict):
    model = fused(name, device, recompute=True).eval()
    given = architectures.inputs(name, model)
    program = torch.export.export(model, (), given, strict=strict)
    assert "torchops" not in program.graph_module.code
    expected = architectures.first(build(name, device).eval()(**given))
    torch.testing.assert_close(architectures.first(program.module()(**given)), expected)


@with_and_without_recompute
@each_model
def test_fuse_changes_nothing_but_classes(name, recompute):
    def members():
        named = model.named_modules, model.named_parameters, model.named_buffers
        return [(key, id(x)) for each in named for key, x in each(remove_duplicate=False)]

    def looks():
        return repr(model), [module.training for module in model.modules()]

    model, calls = build(name), []
    before, stock = (members(), looks()), architectures.classes(model)
    state, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with model.register_forward_pre_hook(lambda *args: calls.append(args)):
        torchops.fuse(model, recompute=recompute)
    assert not calls
    assert torch.equal(torch.get_rng_state(), random)
    assert (members(), looks()) == before
    assert list(model.state_dict()) == list(state)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    for key, kind in architectures.classes(model).items():
        assert issubclass(kind, stock[key])
        assert kind.__name__ == stock[key].__name__
        if stock[key] in (torch.nn.Linear, torch.nn.Conv2d, torch.nn.ReLU):
            assert kind is stock[key]


@with_and_without_recompute
@each_model
def test_twice_is_once_and_unfuse_undoes_both(name, recompute):
    def attributes(model):
        return [set(vars(module)) for module in model.modules()]

    def sites():
        return [(s.module, s.pattern) for s in torchops.fuse(model, recompute=recompute).fused]

    model, stock = build(name, dtype=torch.float32), build(name, dtype=torch.float32)
    once = sites(), architectures.classes(model), architectures.launches(step, name, model)
    assert (
        sites(),
        architectures.classes(model),
        architectures.launches(step, name, model),
    ) == once
    torchops.unfuse(model)
    assert architectures.classes(model) == architectures.classes(stock)
    assert attributes(model) == attributes(stock)
    assert architectures.launches(step, name, model) == {}


@pytest.mark.parametrize("name", ONE_OF_EACH_PATTERN)
def test_an_optimizer_made_before_fuse_trains_alike(device, name):
    def train(prepare):
        model = build(name, device)
        optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
        prepare(model)
        for _ in range(3):
            optimizer.zero_grad()
            architectures.loss(
                architectures.first(model(**architectures.inputs(name, model)))
            ).backward()
            optimizer.step()
        return model.state_dict()

    found = train(functools.partial(torchops.fuse, recompute=True))
    torch.testing.assert_close(found, train(lambda model: None), rtol=1e-9, atol=1e-9)
