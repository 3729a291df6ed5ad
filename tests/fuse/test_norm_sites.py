"""`fuse` on batch, group and instance norms, and a fused ResNet that trains beside a stock one."""

import copy

import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from timm.layers import BatchNormAct2d, GroupNormAct
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision.models.resnet import BasicBlock

import torchops
from tests.support.observing import saved_by
from tests.support.small_modules import assert_same, launched, module_of, patterns

pytestmark = pytest.mark.usefixtures("every_site_runs")
SHAPE = (8, 8, 24, 24)  # large enough for a lone norm

NORMS = {
    "batch norm": lambda: nn.BatchNorm2d(8),
    "batch norm, averaging": lambda: nn.BatchNorm2d(8, momentum=None, affine=False),
    "batch norm, untracked": lambda: nn.BatchNorm2d(8, track_running_stats=False),
    "group norm": lambda: nn.GroupNorm(2, 8),
    "instance norm": lambda: nn.InstanceNorm2d(8),
    "instance norm, tracked": lambda: nn.InstanceNorm2d(8, affine=True, track_running_stats=True),
}


def twins(stock, device, dtype=torch.float64, **options):
    for parameter in stock.parameters():
        nn.init.normal_(parameter, 0.1, 0.5)
    model = copy.deepcopy(stock.to(device, dtype))
    return model, stock, torchops.fuse(model, **options)


def assert_same_life(model, stock, device, layout=torch.contiguous_format):
    for training in (True, True, False):
        x = torch.randn(SHAPE, dtype=torch.float64, device=device).contiguous(memory_format=layout)
        assert_same(model.train(training), stock.train(training), x)
        torch.testing.assert_close(dict(model.named_buffers()), dict(stock.named_buffers()))
    assert model(x).stride() == stock(x).stride()


def ran(report):
    return [site.pattern for site in report.sites if site.runs]


def written_out(self, x):
    y = self.norm(x * 2)
    y += x
    return self.act(y)


@pytest.mark.parametrize(
    "layout", [torch.contiguous_format, torch.channels_last], ids=["NCHW", "NHWC"]
)
@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize(
    ("ending", "make"),
    [
        ("", lambda norm: nn.Sequential(nn.Identity(), norm)),
        (" + relu", lambda norm: nn.Sequential(norm, nn.ReLU(inplace=True))),
        (" + hardtanh", lambda norm: nn.Sequential(norm, nn.Dropout(0), nn.ReLU6())),
        (" + silu", lambda norm: module_of(lambda self, x: F.silu(self.norm(x)), norm=norm)),
        (
            " + residual + leaky_relu",
            lambda norm: module_of(written_out, norm=norm, act=nn.LeakyReLU(0.2)),
        ),
        (" + residual + sigmoid", lambda norm: module_of(written_out, norm=norm, act=nn.Sigmoid())),
        (" + residual", lambda norm: module_of(lambda self, x: x + self.norm(x), norm=norm)),
    ],
)
def test_a_norm_and_what_follows_it(device, name, layout, ending, make):
    model, stock, report = twins(make(NORMS[name]()), device)
    assert_same_life(model, stock, device, layout)
    # Where the stock norm changes the layout, the residual is in another one.
    if layout is torch.contiguous_format or "residual" not in ending:
        assert ran(report) == [name.partition(",")[0] + ending]


def functional(self, x):
    y = F.group_norm(x, num_groups=4, eps=0.1, weight=self.scale)
    return y * y.sigmoid()


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: BatchNormAct2d(8, act_layer=nn.SiLU), ["batch norm + silu"]),
        (lambda: GroupNormAct(8, 2), ["group norm + relu"]),
        (lambda: module_of(functional, scale=nn.Parameter(torch.ones(8))), ["group norm + silu"]),
        (
            lambda: module_of(
                lambda self, x: self.act(self.bn(self.conv(x))),
                conv=nn.Conv2d(8, 8, 1),
                bn=nn.BatchNorm2d(8),
                act=nn.Mish(),
            ),
            ["bias", "batch norm + mish"],
        ),
        (
            lambda: BasicBlock(
                8, 8, downsample=nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8))
            ),
            ["batch norm + relu", "batch norm + residual + relu", "bias", "batch norm"],
        ),
    ],
    ids=["timm", "timm's group norm", "functional", "YOLO", "torchvision"],
)
def test_published_spellings(device, make, expected):
    model, stock, report = twins(make(), device)
    assert_same_life(model, stock, device)
    assert ran(report) == expected


def reads_the_running_mean(self, x):
    y = self.norm(x)
    seen = self.norm.running_mean.sum()
    return y.relu() + seen


def scales_by_the_running_mean(self, x):
    return F.relu(self.norm(x) + x * self.norm.running_mean.view(-1, 1, 1))


def reads_it_before_a_small_norm(self, x):
    y = x * self.norm.running_var.view(-1, 1, 1)
    z = F.batch_norm(self.small, self.norm.running_mean, self.norm.running_var, training=True)
    return y.sin() * z.mean().cos()


def reads_the_result_again(self, x):
    y = self.norm(x)
    return y.relu() * y


def shares_its_norm_with_the_shortcut(self, x):
    y = self.norm(x)
    shortcut = self.shortcut(x)
    return (y + shortcut).relu()


def writes_to_the_bias(self, x):
    y = F.silu(self.norm(x))
    with torch.no_grad():
        self.norm.bias += 1
    return y


def adds_to_the_residual(self, x):
    kept = x * 2
    total = kept
    total += self.norm(x)
    return total.relu() + kept


@pytest.mark.parametrize(
    "forward",
    [
        reads_the_running_mean,
        scales_by_the_running_mean,
        reads_it_before_a_small_norm,
        reads_the_result_again,
        shares_its_norm_with_the_shortcut,
        writes_to_the_bias,
        adds_to_the_residual,
    ],
)
def test_no_write_is_moved_or_lost(device, forward):
    norm = nn.BatchNorm2d(8)
    stock = module_of(forward, norm=norm, shortcut=nn.Sequential(nn.Conv2d(8, 8, 1), norm))
    stock.register_buffer("small", torch.randn(3, 8))
    model, stock, _ = twins(stock, device)
    assert_same_life(model, stock, device)


def test_a_step_that_reads_a_buffer_of_the_shortcut_does_not_wait_for_it(device):
    def forward(self, x):
        y = self.norm(x) * self.shortcut.running_var
        shortcut = self.shortcut(x)
        return (y + shortcut).relu()

    layers = {"norm": nn.BatchNorm1d(8), "shortcut": nn.BatchNorm1d(8)}
    model, stock, _ = twins(module_of(forward, **layers), device)
    assert_same(model, stock, torch.randn(4096, 8, dtype=torch.float64, device=device) * 3)


def test_a_sync_batch_norm_stays_stock():
    model = nn.Sequential(nn.SyncBatchNorm(8), nn.ReLU()).eval()
    assert not torchops.fuse(model).fused


def test_a_hook_in_the_shortcut_sees_the_updated_statistics(device):
    model, _, _ = twins(BasicBlock(8, 8, downsample=nn.Sequential(nn.Conv2d(8, 8, 1))), device)
    seen = []
    model.downsample[0].register_forward_pre_hook(
        lambda *_: seen.append(model.bn2.running_mean.clone())
    )
    model(torch.randn(SHAPE, dtype=torch.float64, device=device))
    assert torch.equal(seen[0], model.bn2.running_mean)


@pytest.mark.parametrize("layers", [lambda: [nn.SiLU()], list], ids=["silu", "lone"])
def test_recompute_updates_the_statistics_once(device, layers):
    norm = nn.BatchNorm1d(1, affine=False)
    model = nn.Sequential(norm, *layers(), nn.Linear(1, 1)).to(device)
    torchops.fuse(model, recompute=True)
    model(torch.tensor([[1.0], [5.0]], device=device, requires_grad=True)).sum().backward()
    assert (norm.running_mean.item(), norm.num_batches_tracked) == (pytest.approx(0.3), 1)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_updates_the_statistics_as_in_the_stock_model(device, reentrant):
    block = BasicBlock(8, 8, downsample=nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8)))
    model, stock, report = twins(block, device)
    x = torch.randn(SHAPE, dtype=torch.float64, device=device, requires_grad=True)
    for each in (model, stock):
        checkpoint(each, x, use_reentrant=reentrant).sin().sum().backward()
    torch.testing.assert_close(
        *([[*m.buffers()], [p.grad for p in m.parameters()]] for m in (model, stock))
    )
    assert "batch norm + relu" in ran(report)


def adds_a_frozen_shortcut(self, x):
    y = self.norm(x)
    shortcut = self.shortcut(x)
    return y + shortcut


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequential(NORMS["instance norm, tracked"](), nn.ReLU()),
        lambda: module_of(
            adds_a_frozen_shortcut,
            norm=nn.BatchNorm2d(8),
            shortcut=nn.BatchNorm2d(8).requires_grad_(False),
        ),
    ],
)
def test_the_second_run_of_a_checkpoint_ends_where_the_stock_one_does(device, make):
    model, stock, _ = twins(make(), device)
    x = torch.randn(SHAPE, dtype=torch.float64, device=device)
    for each in (model, stock):
        checkpoint(each, x, use_reentrant=False).sum().backward()
    torch.testing.assert_close([*model.buffers()], [*stock.buffers()])


def test_an_input_with_gaps_gives_the_stock_layout(device):
    model, stock, _ = twins(nn.Sequential(nn.BatchNorm2d(4), nn.ReLU()), device)
    x = torch.randn(5, 5, 8, dtype=torch.float64, device=device).permute(2, 0, 1)[None][:, :4]
    assert model(x).stride() == stock(x).stride()


def test_the_instance_norm_of_one_sample_beside_a_channels_last_residual(device):
    def forward(self, x):
        return F.relu6(self.residual + self.norm(x))

    stock = module_of(forward, norm=nn.InstanceNorm2d(6))
    stock.register_buffer(
        "residual", torch.randn(1, 6, 3, 3).contiguous(memory_format=torch.channels_last)
    )
    model, stock, _ = twins(stock, device)
    x, grad = torch.randn(2, 1, 6, 3, 3, dtype=torch.float64, device=device)
    torch.testing.assert_close(
        *(torch.autograd.grad(each(x.requires_grad_()), x, grad) for each in (model, stock))
    )


@pytest.mark.parametrize("shape", [(1, 8, 1, 1), (2, 7, 3, 3), (2, 8)], ids=str)
def test_a_bad_input_gives_the_stock_error_and_buffers(device, shape):
    model, stock, _ = twins(nn.Sequential(nn.BatchNorm2d(8), nn.ReLU()), device)
    errors = []
    for each in (model, stock):
        with pytest.raises((RuntimeError, ValueError)) as error:
            each(torch.ones(shape, dtype=torch.float64, device=device))
        errors.append((error.type, str(error.value)))
    assert errors[0] == errors[1]
    torch.testing.assert_close([*model.buffers()], [*stock.buffers()])


@pytest.mark.parametrize(
    "of_weight", [torch.contiguous_format, torch.channels_last], ids=["NCHW", "NHWC"]
)
@pytest.mark.parametrize(
    "of_input", [torch.contiguous_format, torch.channels_last], ids=["NCHW", "NHWC"]
)
def test_a_group_norm_hands_a_convolution_what_it_would_make(device, of_input, of_weight):
    layers = nn.Sequential(nn.Identity(), nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 8, 3))
    model, stock, _ = twins(layers.to(memory_format=of_weight), device, torch.float32)
    x = torch.randn(SHAPE, device=device).contiguous(memory_format=of_input).requires_grad_()
    with torch.autocast(device, torch.bfloat16):
        (out, saved), expected = saved_by(lambda: model(x.clone())), stock(x)
        assert launched(model, x) == ["group_norm(silu)"] * 2 + ["add_bias"]
    assert (out.dtype, out.stride()) == (expected.dtype, expected.stride())
    assert (out - expected).norm() < 1e-2 * expected.norm()
    assert [each.dtype for each in saved if each.shape == x.shape] == [
        torch.float32,
        torch.bfloat16,
    ]


def test_a_site_saves_no_more_than_the_stock_layers(device):
    def saved_bytes(module):
        _, saved = saved_by(lambda: module(x))
        return sum({t.data_ptr(): t.nbytes for t in saved if t.numel() > 16}.values())

    model, stock, _ = twins(nn.Sequential(BasicBlock(8, 8), BasicBlock(8, 8)), device)
    x = torch.randn(SHAPE, dtype=torch.float64, device=device)
    assert saved_bytes(model) == saved_bytes(stock)


def test_a_fused_resnet_trains_as_the_stock_one(device):
    """In float64, where the two runs stay together to the end."""
    digits = load_digits()
    images = torch.tensor(digits.images[:, None] / 16, device=device)
    labels = torch.tensor(digits.target, device=device)
    shortcut = nn.Sequential(nn.Conv2d(8, 16, 1, 2, bias=False), nn.BatchNorm2d(16))
    stem = nn.Conv2d(1, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU()
    stock = nn.Sequential(
        *stem, BasicBlock(8, 8), BasicBlock(8, 16, 2, shortcut), nn.Flatten(), nn.Linear(256, 10)
    )
    model = copy.deepcopy(stock.to(device, torch.float64))
    report = torchops.fuse(model)

    def accuracy_after_training(net):
        optimizer = torch.optim.SGD(net.parameters(), 0.03, momentum=0.9)
        for batch in [*torch.arange(1500).view(50, 30).t()] * 2:
            optimizer.zero_grad()
            F.cross_entropy(net(images[batch]), labels[batch]).backward()
            optimizer.step()
        return (net.eval()(images[1500:]).argmax(1) == labels[1500:]).double().mean()

    assert accuracy_after_training(model) == accuracy_after_training(stock) > 0.85
    torch.testing.assert_close(model.state_dict(), stock.state_dict())
    assert patterns(report.fused).count("batch norm + residual + relu") == 2
