"""Corners of PyTorch's other features, beyond the table that test_features.py covers."""

import functools

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import torchops
from tests.support.bounds import assert_same
from tests.support.catalogue import each_inplace, each_keep, each_kind
from tests.support.observing import launches
from tests.support.versions import needs_torchscript

ops = torch.ops.torchops


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, 4, 1, bias=False)
        self.first = torchops.nn.BiasAct(4, 1, "gelu")
        self.second = torchops.nn.BiasAct(4, 1, "leaky_relu", 0.2)
        self.rest = torch.nn.Sequential(
            torchops.nn.AddBias(5, -1), torchops.nn.ReLU(inplace=True), torchops.nn.ReLU()
        )
        self.learnt = torchops.nn.Activation("swish", channels=4, dim=1, learnable=True)
        self.prelu = torchops.nn.PReLU(4)
        self.gate = torchops.nn.Gated("hardtanh", (-2, 3))
        for parameter in self.parameters():
            torch.nn.init.normal_(parameter)

    def forward(self, x):
        x = self.conv(x)
        y = self.gate(self.learnt(x), torchops.binary(self.prelu(x), 0.5, "maximum"))
        return self.rest(self.second(self.first(y), x))


def output_and_gradients(model, x, parameters):
    out = model(x)
    return out, torch.autograd.grad(out.square().sum(), parameters)


@each_inplace
@pytest.mark.parametrize(
    "call",
    [
        "relu",
        "relu-output",
        "add_bias",
        "bias_act-relu",
        "bias_act-leaky_relu",
        "bias_act-identity",
        "bias_act-gelu",
        "bias_act-gelu_tanh",
        "bias_act-silu",
    ],
)
def test_opcheck(device, call, inplace):
    name, _, variant = call.partition("-")
    x = torch.randn(2, 5, 4, 3, device=device, requires_grad=True).permute(0, 3, 1, 2) * 1
    bias = torch.randn(3, device=device, requires_grad=True)
    residual = torch.randn(x.shape, device=device, requires_grad=True)
    rest = {
        "relu": (False, variant) if variant else (),
        "add_bias": (bias, 1),
        "bias_act": (bias, variant, [0.3] if variant == "leaky_relu" else None, 1, residual),
    }[name]
    results = torch.library.opcheck(getattr(ops, name + "_" * inplace).default, (x, *rest))
    assert set(results.values()) == {"SUCCESS"}


def test_opcheck_other_ops(device):
    def leaf(*shape):
        return torch.rand(shape, device=device, requires_grad=True)

    x, operand = torch.rand(5, 6, device=device), torch.rand(6, device=device)
    for op, args, kwargs in [
        (ops.activation.default, (leaf(5, 6), "selu", [0, 2], 1, "mask", leaf(6)), {}),
        (ops.activation_.default, (leaf(5, 6) * 1, "mish"), {}),
        (ops.activation.default, (x.mul(9).char(), "hardswish"), {}),
        (ops.activation.out, (x, "tanh"), {"out": x.clone(), "accumulate": True}),
        (ops.add_bias.out, (x, operand), {"out": x.clone()}),
        (ops.gated.default, (leaf(5, 6), leaf(5, 6), "gelu"), {}),
        (ops.gated.default, (leaf(5, 6),), {}),
        (ops.binary.default, (leaf(5, 1), leaf(6), "pow"), {}),
        (ops.binary.Scalar, (leaf(5, 6), 0.5, "maximum"), {}),
        (ops.binary.out, (x, operand, "div"), {"out": x.clone(), "accumulate": True}),
        (ops.fill_.default, (leaf(5, 6) * 1, 2.5), {}),
        (ops.fill_.Tensor, (leaf(5, 6) * 1, leaf()), {}),
    ]:
        assert set(torch.library.opcheck(op, args, kwargs).values()) == {"SUCCESS"}


def test_opcheck_helpers(device):
    x, operand = torch.randn(5, 8, device=device), torch.randn(8, device=device)
    relu = None, None, None, None, None, False, "relu", []
    elu = operand, x, operand, None, 1, False, "elu", [1]
    gate = None, None, None, None, None, True, "silu", []
    mask = ops._bias_act(x, *relu, None, True)[1]
    wanted, absent = ([0, 1], [8], x.dtype), [None] * 4
    for op, args in [
        (ops._bias_act, (x, *relu, None, True)),
        (ops._bias_act, (x, *elu, x, False)),
        (ops._bias_act, (x, *gate, None, False)),
        (ops._bias_act_backward, (x, None, *relu, mask, *wanted, x.dtype, *absent[1:])),
        (ops._bias_act_backward, (x, None, *relu[:-2], "tanh", [], x, *wanted, *absent)),
        (ops._bias_act_backward, (x, x, *elu, None, *wanted, x.dtype, None, x.dtype, None)),
        (ops._bias_act_backward, (x[:, :4], x, *gate, None, *wanted, *absent)),
        (ops._binary, (operand, x, 0, "sub", x)),
        (ops._binary_backward, (x, x, operand, 0, "mul", [5, 8], [8], x.dtype, x.dtype)),
        (ops._reference, (x, *elu, None)),
        (ops._binary_reference, (x, None, 2, "mul")),
    ]:
        assert set(torch.library.opcheck(op.default, args).values()) == {"SUCCESS"}


def test_helpers_refuse_to_be_differentiated():
    out = ops._binary(torch.randn(3, requires_grad=True), None, 2, "mul", None)
    with pytest.raises(RuntimeError, match="not implemented"):
        out.sum().backward()


@pytest.mark.parametrize(
    ("backend", "dynamic"),
    [pytest.param("inductor", False, marks=pytest.mark.slow), ("aot_eager", True)],
)
def test_compile_fullgraph(device, backend, dynamic):
    torch.compiler.reset()
    model = Network().to(device, torch.float64)
    compiled = torch.compile(model, fullgraph=True, backend=backend, dynamic=dynamic)
    for batch in (2, 7) if dynamic else (2,):
        x = torch.randn(batch, 3, 6, 5).to(device, torch.float64)
        torch.testing.assert_close(
            *(output_and_gradients(m, x, list(model.parameters())) for m in (compiled, model))
        )
    assert launches(lambda: compiled(x))[0] == []  # the compiler was given the formula


@pytest.mark.parametrize("tracer", ["compile", "export", "strict export"])
def test_destinations_and_packed_gates_can_be_traced(tracer):
    class Writer(torch.nn.Module):
        def forward(self, x):
            out = torchops.fill_(x.new_empty(2, 4), 0.5).t()
            torchops.activation(torchops.gated(x), "celu", 2, out=out, accumulate=True)
            return torchops.binary(out, x[:, :1], "mul", out=out, accumulate=True)

    x = torch.randn(4, 4)
    if tracer == "compile":
        torch.compiler.reset()
        traced = torch.compile(Writer(), backend="aot_eager", fullgraph=True)
    else:
        traced = torch.export.export(Writer(), (x,), strict=tracer != "export").module()
        assert not [node for node in traced.graph.nodes if "torchops" in str(node.target)]
    torch.testing.assert_close(traced(x), Writer()(x))


def test_compile_still_checks_arguments():
    torch.compiler.reset()
    compiled = torch.compile(torchops.add_bias, backend="aot_eager", fullgraph=True)
    with pytest.raises(RuntimeError, match="does not broadcast"):
        compiled(torch.zeros(3), torch.zeros(2, 3))


@pytest.mark.parametrize("strict", [False, True])
def test_export_leaves_only_stock_ops(device, strict):
    model, x = Network().to(device), torch.randn(2, 3, 6, 5, device=device)
    batch = ({0: torch.export.Dim("batch", min=2, max=1000)},)
    program = torch.export.export(model, (x,), dynamic_shapes=batch, strict=strict)
    assert not [node for node in program.graph.nodes if "torchops" in str(node.target)]
    x = torch.randn(5, 3, 6, 5, device=device)
    torch.testing.assert_close(program.module()(x), model(x))


@pytest.mark.parametrize("strict", [False, True])
def test_export_still_checks_arguments(strict):
    with pytest.raises(RuntimeError, match="bias has 3 elements"):
        torch.export.export(torchops.nn.AddBias(3, 1), (torch.zeros(2, 1),), strict=strict)


def test_export_in_place_with_a_parameter_in_the_same_storage():
    class Model(torch.nn.Module):
        def forward(self, x):
            z = x * 1
            return torchops.activation(z[1:], "swish", z[0], inplace=True)

    x = torch.randn(3, 4, requires_grad=True)
    models = torch.export.export(Model(), (x,)).module(), Model()
    torch.testing.assert_close(*(output_and_gradients(model, x, x) for model in models))


def test_a_graph_traced_on_real_tensors_can_be_differentiated(device):
    def function(x):
        return torchops.bias_act(torchops.relu(x * 2, inplace=True), x[0], "silu")

    traced = make_fx(function)(torch.randn(3, 4, device=device))
    x = torch.randn(3, 4, device=device, requires_grad=True)
    torch.testing.assert_close(*(output_and_gradients(f, x, x) for f in (traced, function)))


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_sizes_that_depend_on_data(strict):
    class Selected(torch.nn.Module):
        def forward(self, x):
            x = x[x[:, 0] > 0]
            x = torchops.add_bias(x, x.sum(1), 0)
            return torchops.bias_act(x, x.sum(1, keepdim=True), residual=x)

    program = torch.export.export(Selected(), (torch.randn(9, 3),), strict=strict)
    x = torch.randn(9, 3)
    torch.testing.assert_close(program.module()(x), Selected()(x))


@needs_torchscript
def test_torchscript_takes_the_dispatcher_ops_and_traced_modules():
    def function(x, bias):
        return torch.ops.torchops.bias_act(x, bias, "silu")

    model, x, bias = Network(), torch.randn(2, 3, 6, 5), torch.randn(5)
    assert_same(torch.jit.script(function)(x, bias), function(x, bias))
    torch.testing.assert_close(torch.jit.trace(model, torch.randn_like(x))(x), model(x))


def test_transforms_of_relu(device):
    x, tangent = torch.tensor([-1.0, 2], device=device), torch.tensor([3.0, 5], device=device)
    assert_same(torch.func.grad(lambda x: torchops.relu(x).sum())(x), [0, 1])
    assert_same(torch.func.jvp(torchops.relu, (x,), (tangent,))[1], [0, 5])


@pytest.mark.filterwarnings("error:There is a performance drop.*torchops")
@each_kind
@each_inplace
def test_transforms_match_stock_ops(device, row, inplace):
    def results(function):
        def loss(x, bias):
            return function(x * 1, bias).square().sum()

        return (
            torch.func.vmap(torch.func.grad(loss, (0, 1)), (0, None))(x, bias),
            torch.func.vmap(loss)(x, bias.expand(4, 3)),
            torch.func.hessian(loss, 1)(x[0], bias),
            torch.func.functionalize(loss)(x[0], bias),
            torch.func.grad(lambda scale: scale * loss(x[0], weight))(bias[0]),
        )

    x, bias = (
        torch.randn(4, 3, 2).to(device, torch.float64),
        torch.randn(3).to(device, torch.float64),
    )
    weight = bias.clone().requires_grad_()
    torch.testing.assert_close(
        results(lambda x, b: torchops.bias_act(x, b, row.act, row.params, 0, inplace=inplace)),
        results(lambda x, b: row.stock(x + b[:, None])),
    )


@each_keep
def test_reference_relu_drops_nan_when_asked(device, keep):
    def function(x):
        return torchops.relu(x, propagate_nan=False, keep=keep)

    x = torch.tensor([torch.nan, -1, 2], device=device)
    out, tangent = torch.func.jvp(function, (x,), (torch.ones_like(x),))
    assert_same(torch.stack([out, tangent]), [[0, 0, 2], [0, 0, 1]])


def test_autocast_keeps_the_activation_in_16_bits(device):
    linear = torch.nn.Linear(2, 2, bias=False, device=device)
    torch.nn.init.eye_(linear.weight)
    layer = torchops.nn.BiasAct(2, -1, device=device)
    with torch.autocast(device, torch.bfloat16):
        out = layer(linear(torch.tensor([[-2.0, 2]], device=device)))
    out.sum().backward()
    assert_same(out.detach(), torch.tensor([[0, 2]], dtype=torch.bfloat16))
    assert_same(layer.bias.grad, torch.tensor([0.0, 1]))


def test_real_fake_and_meta_strides_agree(device):
    def strides(device):
        x = torch.empty(2, 3, 4, 5, device=device, memory_format=torch.channels_last)
        return torchops.add_bias(x, torch.empty(3, device=device), 1).stride()

    with FakeTensorMode():
        fake = strides(device)
    assert strides(device) == strides("meta") == fake == (60, 1, 15, 3)


def test_an_expanded_x_still_decides_the_order_of_axes(device):
    def strides(device):
        x, other = torch.empty(5, device=device).expand(4, 5), torch.empty(5, 4, device=device).t()
        return torchops.bias_act(x, other, residual=other).stride()

    assert strides(device) == strides("meta") == (5, 1)


@each_kind
@each_keep
@each_inplace
@pytest.mark.parametrize("cached", ["mm", "torchops"])
def test_selective_checkpointing(device, row, keep, inplace, cached):
    def function(x):
        h = x @ weight * 2
        out = torchops.bias_act(h, bias, row.act, row.params, keep=keep, inplace=inplace)
        return (h if inplace else out) @ weight

    def policy(context, op, *args, **kwargs):
        return cached in str(op)

    x, weight, bias = leaves = [
        torch.randn(shape, device=device, requires_grad=True) for shape in ((5, 8), (8, 8), 8)
    ]
    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    wrapped = functools.partial(checkpoint, function, use_reentrant=False, context_fn=contexts)
    torch.testing.assert_close(*(output_and_gradients(f, x, leaves) for f in (wrapped, function)))


@each_kind
@each_keep
def test_in_place_where_saved_tensors_may_be_mutated(device, row, keep):
    def function(x, act):
        h = x * 1
        return h.sin() + act(h)

    def fused(h):
        return torchops.bias_act(h, None, row.act, row.params, keep=keep, inplace=True)

    x = torch.randn(9, device=device, requires_grad=True)
    with torch.autograd.graph.allow_mutation_on_saved_tensors():
        found = output_and_gradients(lambda x: function(x, fused), x, x)
    torch.testing.assert_close(found, output_and_gradients(lambda x: function(x, row.stock), x, x))


def test_inference_mode_takes_the_fused_kernels(device):
    model, x = Network().to(device), torch.randn(2, 3, 6, 5, device=device)
    expected = model(x)
    with torch.inference_mode():
        assert_same(model(x), expected.detach())
        assert len(launches(lambda: model(x))[0]) == 9


def test_a_lazily_negated_view_is_read_as_its_values(device):
    x = torch.complex(torch.zeros(2), torch.tensor([-1.0, 2])).to(device).conj().imag
    assert x.is_neg()
    assert_same(torchops.relu(x), [1, 0])


@each_inplace
@pytest.mark.parametrize("dtype", [torch.int64, torch.int8, torch.uint8], ids=str)
def test_relu_of_integers_is_pytorchs(device, dtype, inplace):
    x = torch.tensor([-3, 0, 5], device=device).to(dtype)
    assert_same(torchops.relu(x.clone(), inplace), torch.relu(x))


@pytest.mark.parametrize(
    ("function", "passes"),
    [
        (torchops.gelu, ["_bias_act", "_bias_act_backward"]),
        (lambda x: torchops.binary(x, 3, "mul"), ["_binary", "_binary_backward"]),
        (torchops.elementwise(torch.sin), ["_elementwise_forward", "_elementwise_backward"]),
    ],
    ids=["activation", "binary", "formula"],
)
def test_a_dispatch_mode_sees_each_pass(device, function, passes):
    seen = []

    class Log(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.extend([func.overloadpacket.__name__] * (func.namespace == "torchops"))
            return func(*args, **kwargs or {})

    x = torch.randn(3, 4, device=device, requires_grad=True)
    expected = torch.autograd.grad(function(x), x, x)
    with Log():
        found = torch.autograd.grad(function(x), x, x)
    assert seen == passes
    assert_same(found[0], expected[0])
