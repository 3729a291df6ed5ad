"""Elementwise ops that are written among a forward's layers become formulas, where that gains."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.activations import NewGELUActivation

import torchops
from tests.support.observing import saved_by
from tests.support.small_modules import assert_same, launched, module_of, patterns, with_linears
from torchops._fuse import sizes
from torchops._fuse.report import TOO_SMALL

pytestmark = pytest.mark.usefixtures("every_site_runs")
SHAPE = (4, sizes.FORMULA.cpu // 32, 8)
FORMULA = "elementwise(formula)"


class LayerScale(nn.Module):
    def __init__(self):
        super().__init__()
        self.gamma, self.inplace = nn.Parameter(torch.rand(8)), False

    def forward(self, x):
        return x.mul_(self.gamma) if self.inplace else x * self.gamma


def layer_scale(self, x):
    return x + self.skip(self.scale(self.a(x)))


def modulation(self, x):
    scale, shift = self.a(x.mean(1)), self.b(x.mean(1))
    return x * (1 + scale[:, None]) + shift[:, None]


def squeeze_excite(self, x):
    return x * torch.sigmoid(self.a(x.mean(1, keepdim=True)))


def gated_residual(self, x):
    gate, y = self.b(x.mean(1)), self.a(x)
    if x.dim() == 3:
        y = gate.unsqueeze(1) * y
    elif x.dim() == 2:
        y = gate * y
    return y + x


def nbytes(tensors):
    return sum(
        {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}.values()
    )


@pytest.mark.parametrize("forward", [layer_scale, modulation, squeeze_excite, gated_residual])
def test_one_launch_that_saves_no_more(device, forward):
    stock, model, _ = with_linears(forward, device, scale=LayerScale(), skip=nn.Identity())
    stock, model = stock.double(), model.double()
    x = torch.randn(SHAPE, device=device, dtype=torch.float64, requires_grad=True)
    assert launched(model, x) == [FORMULA]
    assert nbytes(saved_by(lambda: model(x))[1]) <= nbytes(saved_by(lambda: stock(x))[1])
    assert_same(model, stock, x.detach())


def test_the_choice_depends_on_shapes_alone(device):
    _, model, report = with_linears(lambda s, x: s.a(x) * 0.5 + x, device)
    large = torch.randn(SHAPE, device=device)
    small = large[:, 1:]
    assert not launched(model, small)
    assert report.skipped[0].reason == "its tensors are small"
    for _ in range(2):
        assert [launched(model, x) for x in (small, small, large)] == [[], [], [FORMULA]]


@pytest.mark.gpu
def test_a_gpu_leaves_short_sites_on_small_tensors_to_the_stock_ops(monkeypatch):
    monkeypatch.undo()
    _, model, _ = with_linears(
        lambda s, x: F.silu(s.a(x)) * s.b(x), "cuda", act=NewGELUActivation()
    )
    x = torch.randn(sizes.BUILT_IN.gpu // 8, 8, device="cuda")
    assert launched(model, x) == ["gated(silu)"]
    assert not launched(model, x[1:])
    assert launched(model.act, x[:1]) == ["activation(gelu_tanh)"]


def test_a_run_that_would_hold_more_is_reported():
    _, _, report = with_linears(lambda s, x: torch.sin(s.a(x) + s.b(x)))
    assert not report.fused
    assert "more memory" in report.skipped[0].reason


def test_a_value_that_is_used_again_is_still_there(device):
    def forward(self, x):
        y = self.a(x) * 2 + x
        return torch.cat([y * 3 + x, y])

    stock, model, _ = with_linears(forward, device)
    x = torch.randn(SHAPE, device=device, dtype=torch.float64)
    assert launched(model.double(), x) == [FORMULA] * 2
    assert_same(model, stock.double(), x)


@pytest.mark.parametrize("first", [0, 1])
def test_the_result_has_the_stock_layout(device, first):
    stock = module_of(lambda s, x, y: x * 2 + y)
    model = copy.deepcopy(stock)
    torchops.fuse(model)
    x = torch.randn(4, 5, 6, device=device)
    given = [x, x.permute(2, 0, 1).contiguous().permute(1, 2, 0)][:: 1 - 2 * first]
    assert launched(model, *given) == [FORMULA]
    assert model(*given).stride() == stock(*given).stride()


def test_a_tensor_that_only_the_kernel_saves_may_still_be_written(device):
    def forward(self, x):
        y = self.a(x)
        result = torch.sigmoid(y) * self.b(x)
        return result + y.mul_(2).sum()

    def forward_with_no_layer_between(self, x):
        y, z = self.a(x), self.b(x)
        result = torch.sigmoid(y) * z
        return result + y.mul_(2).sum()

    x = torch.randn(3, 8, device=device)
    for each, ops in ((forward, []), (forward_with_no_layer_between, ["gated(sigmoid)"])):
        stock, model, _ = with_linears(each, device)
        assert launched(model, x) == ops
        assert_same(model, stock, x)


def test_layers_that_differ_by_a_number_share_a_formula():
    def build(k):
        layer = module_of(lambda s, x: x + x.cos() * s.k, k=k)
        torchops.fuse(layer)
        return layer

    x = torch.randn(4)
    build(0.1)(x)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("torchops._elementwise.trace.trace", None)
        assert [launched(build(k), x) for k in (0.3, -7.5)] == [[FORMULA]] * 2


def test_without_a_compiler_the_stock_ops_run(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "false")
    monkeypatch.setenv("TORCHOPS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("torchops._elementwise.formula._warned", set())
    model, x = module_of(lambda s, x: x.sinh() * 0.37 + x), torch.randn(4)
    report = torchops.fuse(model)
    with pytest.warns(UserWarning, match="unfused"):
        assert torch.equal(model(x), x.sinh() * 0.37 + x)
    assert "could not be compiled" in report.skipped[0].reason


@pytest.mark.gpu
@pytest.mark.parametrize("is_hooked", [False, True])
def test_autocast_gives_16_bits_only_to_a_product(is_hooked):
    stock = nn.Sequential(nn.Linear(8, 8), NewGELUActivation(), nn.Linear(8, 8)).cuda()
    model, x, seen = copy.deepcopy(stock), torch.randn(3, 8, device="cuda"), []
    torchops.fuse(model)
    for each in (stock, model) if is_hooked else ():
        each[2].register_forward_pre_hook(lambda _, args: seen.append(args[0].dtype))
    with torch.autocast("cuda", torch.bfloat16):
        assert launched(model, x) == [FORMULA if is_hooked else "activation(gelu_tanh)"]
        assert model[:2](x).dtype == stock[:2](x).dtype == torch.float32
        torch.testing.assert_close(model(x), stock(x), rtol=0.02, atol=0.02)
    assert seen == [torch.float32] * 3 * is_hooked


def test_autocast_lets_a_formula_write_what_a_linear_takes(device):
    stock, model, report = with_linears(lambda s, x: s.a(x * 2 + x.sin()), device)
    x = torch.randn(SHAPE, device=device)
    with torch.autocast(device, torch.bfloat16):
        assert launched(model, x) == [FORMULA]
        torch.testing.assert_close(model(x), stock(x), rtol=0.02, atol=0.02)
    assert patterns(report.fused) == ["formula of 3 ops"]


def test_autocast_does_not_narrow_a_value_with_another_reader(device):
    def forward(self, x):
        y = x * 2 + x.sin()
        skip = y * 0.5
        return self.a(y), skip

    stock, model, _ = with_linears(forward, device)
    x = torch.randn(SHAPE, device=device)
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(model(x)[1], stock(x)[1])


def test_a_small_call_does_not_hide_large_tensors_in_a_list():
    _, model, _ = with_linears(lambda s, t, xs: s.a(xs[0]) * 0.5 + xs[0])
    large, t = torch.randn(SHAPE), torch.ones(1)
    assert [launched(model, t, [x]) for x in (large[:1], large)] == [[], [FORMULA]]


def test_the_report_follows_a_child_from_size_to_size():
    def forward(self, x):
        x = torch.relu(self.a(x) + x)
        return self.scale(self.b(x)) + 1

    _, model, report = with_linears(forward, scale=LayerScale())
    large, reasons = torch.randn(SHAPE), []
    for x in (large[:1], large[:1], large, large[:1]):
        model(x)
        reasons.append(report.sites[-1].reason)
    assert reasons == [TOO_SMALL, TOO_SMALL, "", TOO_SMALL]


def test_an_error_between_a_small_step_and_a_large_one_does_not_hide_the_site():
    def widen(self, x):
        x = x.softmax(-1)
        square = x * x
        if self.errors:
            raise self.errors.pop()
        return self.table * square

    def forward(self, x, y):
        y = torch.relu(self.a(y) + y)
        return self.widen(x) + y

    child = module_of(widen, table=torch.randn(SHAPE), errors=[KeyError()])
    _, model, _ = with_linears(forward, widen=child)
    x, y = torch.randn(8, requires_grad=True), torch.randn(SHAPE)
    with pytest.raises(KeyError):
        model(x, y)
    assert launched(model, x, y) == ["bias_act(relu)", FORMULA]


def test_a_call_with_no_gradients_leaves_later_ones_theirs():
    def forward(self, x):
        h = x + self.a.bias
        return torch.cat([torch.sin(h) * x + self.b.bias, h])

    stock, model, _ = with_linears(forward)
    x = torch.randn(SHAPE, dtype=torch.float64)
    with torch.inference_mode(), torch.enable_grad():
        assert launched(model.double(), x) == ["add_bias", FORMULA]
        assert not model(x).requires_grad
    assert_same(model, stock.double(), x)


def test_a_tensor_that_gives_only_its_dtype_gets_no_gradient():
    stock, model, _ = with_linears(lambda s, x: (x * s.a.bias).type_as(F.gelu(s.b(x)).flip(0)))
    assert_same(model.double(), stock.double(), torch.randn(SHAPE, dtype=torch.float64))


def test_a_variable_that_a_conditional_hands_on_lets_go_of_its_tensor():
    def forward(self, x):
        h = self.a(x)
        out = h if self.training else self.b(h)
        out += x
        return torch.relu(out)

    _, model, _ = with_linears(forward)
    assert launched(model, torch.randn(2, 8)) == ["bias_act(relu)"]


def test_a_gate_that_a_sequential_makes(device):
    excite = nn.Sequential(nn.Linear(8, 8), nn.Sigmoid())
    forward = lambda s, x: x * s.excite(x.mean(1)).unsqueeze(1)  # noqa: E731
    stock, model, _ = with_linears(forward, device, excite=excite)
    x = torch.randn(SHAPE, device=device, dtype=torch.float64)
    assert launched(model.double(), x) == [FORMULA]
    assert_same(model, stock.double(), x)
