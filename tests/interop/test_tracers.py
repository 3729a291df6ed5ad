"""Every function under each tracer, and what is particular to one of them."""

import io
import pickle
import subprocess
import sys

import onnxruntime
import pytest
import torch

import torchops
from tests.support.catalogue import FUNCTIONS
from tests.support.drop_ins import MODULES
from tests.support.networks import COLUMNS, build, fused_snake, sample
from tests.support.versions import marked, needs_torchscript
from torchops._torch_private import is_exporting

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
OPERATIONS = ("add", "sub", "mul", "div", "maximum", "minimum", "pow")
CALLS = [(row.act, row.params, row.act == "acosh") for row in FUNCTIONS]


class Everything(torch.nn.Module):
    """x lies in (0, 1), and has 3 channels on axis 1."""

    def __init__(self):
        super().__init__()
        self.bias = torch.nn.Parameter(torch.tensor([0.01, 0.02, 0.03]))
        self.drop_ins = torch.nn.ModuleList(
            getattr(torchops.nn, name)(*arguments) for name, arguments in MODULES.items()
        )

    def forward(self, x):
        found = [module(x * 8 - 4) for module in self.drop_ins]
        for act, params, above_one in CALLS:
            found.append(torchops.bias_act(x + 1 if above_one else x, self.bias, act, params, 1))
            if params:
                tensors = [self.bias + param for param in params]
                found.append(torchops.activation(x * 2, act, tensors, 1))
        found += [torchops.binary(x, y, op) for op in OPERATIONS for y in (0.5, 1 - x)]
        found += [torchops.gated(torch.cat([x, -x], -1)), torchops.gated(x, -x, "gelu")]
        found += [torchops.fill_(x * 1, 2.0), torchops.fill_(x * 1, self.bias[0])]
        found.append(torchops.relu(x - 0.5, propagate_nan=False))
        return torch.stack(found)


def inside(*shape):
    return torch.rand(shape) * 0.8 + 0.1


TRACERS = {
    "compile": lambda model, x: torch.compile(model, fullgraph=True, backend="aot_eager"),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
    "jit.trace": lambda model, x: torch.jit.trace(model, x),
}


@pytest.mark.slow
@pytest.mark.parametrize("tracer", marked(TRACERS))
def test_every_function(tracer):
    def results(module):
        out = module(x)
        return out, torch.autograd.grad(out.sin().sum(), [x, *module.parameters()])

    torch.compiler.reset()
    model, x = Everything().double(), inside(2, 3, 4).double().requires_grad_()
    traced = TRACERS[tracer](model, inside(2, 3, 4).double().requires_grad_())
    if "export" in tracer:
        assert "ops.torchops" not in traced.code
    torch.testing.assert_close(results(traced), results(model), rtol=1e-6, atol=1e-6)


@pytest.mark.slow
def test_every_function_in_onnxruntime():
    model, x = Everything().eval(), inside(2, 3, 4)
    proto = torch.onnx.export(model, (inside(2, 3, 4),), verbose=False).model_proto
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    (found,) = session.run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), model(x), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", MODULES)
def test_a_drop_in_exports_as_the_stock_module(name):
    modules = (getattr(kit, name)(*MODULES[name]) for kit in (torchops.nn, torch.nn))
    ours, stock = (torch.export.export(m, (torch.ones(2, 3),)).graph_module.code for m in modules)
    assert ours == stock


LOADER = """
import sys, torch
sys.modules["torchops"] = None  # so that it cannot be imported
for path in sys.argv[1:]:
    x, expected = torch.load(path + ".pt")
    program = torch.jit.load(path) if path.endswith(".jit") else torch.export.load(path).module()
    torch.testing.assert_close(program(x), expected)
"""


@pytest.mark.parametrize("suffix", [".pt2", pytest.param(".jit", marks=needs_torchscript)])
def test_saved_programs_load_without_torchops(tmp_path, suffix):
    paths = [str(tmp_path / (kind + suffix)) for kind in COLUMNS]
    for kind, path in zip(COLUMNS, paths, strict=True):
        model = build(kind, True)
        x = sample(model).detach()
        torch.save((x, model(x)), path + ".pt")
        if suffix == ".jit":
            torch.jit.trace(model, x).save(path)
        else:
            torch.export.save(torch.export.export(model, (x,)), path)
    subprocess.run([sys.executable, "-c", LOADER, *paths], cwd=tmp_path, check=True)


@pytest.mark.parametrize("strict", [False, True])
def test_a_call_on_a_constant_is_exported_as_stock_ops(strict):
    """Without Dynamo, such a tensor is not a fake one, and looks as it does in an eager call."""

    class Model(torch.nn.Module):
        def forward(self, x):
            return x + torchops.bias_act(constant, constant, "silu") + torchops.relu(constant)

    constant, x = torch.randn(3), torch.randn(3)
    exported = torch.export.export(Model(), (x,), strict=strict).module()
    assert "ops.torchops" not in exported.code
    torch.testing.assert_close(exported(x), Model()(x))


def test_compile_is_not_taken_for_export():
    def function(x):
        return x + 1 if is_exporting() else x

    assert torch.compile(function, fullgraph=True, backend="eager")(torch.zeros(())) == 0


def test_an_fx_graph_still_runs_the_kernels_and_names_only_public_functions():
    traced = torch.fx.symbolic_trace(Everything())
    kernels = {launch.kernel for launch in torchops.explain(traced, inside(2, 3, 4))}
    assert kernels
    assert "reference" not in kernels
    assert b"torchops._" not in pickle.dumps(traced)


def test_an_fx_graph_decides_by_the_arguments_of_each_call():
    def function(x, y, out):
        torchops.binary(y, y.size(0), "mul", out=out, accumulate=True)
        return torchops.sigmoid(x), out

    x, y = torch.tensor([-3, 2], dtype=torch.int8), torch.tensor([1.0, 2])
    found = torch.fx.symbolic_trace(function)(x, y, torch.ones(2))
    torch.testing.assert_close(found, (x.sigmoid(), y * 2 + 1))


def calls_a_function(x):
    return torchops.gelu(x)


@needs_torchscript
@pytest.mark.parametrize(
    "target",
    [torchops.relu, calls_a_function, fused_snake, torch.nn.Sequential(torchops.nn.ReLU())],
    ids=["function", "caller", "formula", "module"],
)
def test_script_is_refused_clearly(target):
    with pytest.raises(RuntimeError, match=r"torch.jit.script cannot take torchops"):
        torch.jit.script(target)


def test_a_parameter_that_keeps_changing_is_not_compiled_again():
    def function(x, a):
        return torchops.binary(torchops.activation(x, "swish", a), a, "mul")

    torch.compiler.reset()
    compiled, x = torch.compile(function, fullgraph=True, backend="aot_eager"), torch.randn(5)
    for i, a in enumerate((0.5, 1.5, 2.5, 3.5)):
        with torch.compiler.set_stance("fail_on_recompile" if i > 1 else "default"):
            torch.testing.assert_close(compiled(x, a), function(x, a))


@pytest.mark.slow
def test_compile_follows_a_named_formula_that_changes():
    """Inductor is the backend whose results AOTAutograd keeps on disk."""
    gain, x = 2.0, torch.tensor([1.0, 2])
    torch.compiler.reset()
    torchops.elementwise(lambda x: x * gain, name="tests::changing")
    compiled = torch.compile(lambda x: torch.ops.tests.changing(x), fullgraph=True)
    assert compiled(x).tolist() == [2, 4]
    with torch.compiler.set_stance("fail_on_recompile"):
        assert compiled(x).tolist() == [2, 4]
    gain = 3.0
    assert compiled(x).tolist() == [3, 6]
    torchops.elementwise(lambda x: x + 10, name="tests::changing")
    assert compiled(x).tolist() == [11, 12]


def test_the_onnx_exporter_that_is_based_on_torchscript():
    model, file = build("fused", True, dtype=torch.float32), io.BytesIO()
    x = sample(model).detach()
    torch.onnx.export(model, (x * 2,), file, dynamo=False, input_names=["x"])
    (found,) = onnxruntime.InferenceSession(file.getvalue()).run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), model(x), rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_compiled_bias_after_a_product(dtype, layout):
    """Its gradient is summed from the stored one: see torchops/_interop/inductor.py."""

    def function(x, kernel, weight, bias):
        h = torchops.bias_act(torch.conv2d(x, kernel), bias, "gelu", dim=1)
        return torchops.add_bias(h @ weight, bias).sum(0) + torchops.add_bias(h, bias)

    def results(function, x):
        out = function(x, *leaves)
        return out, *torch.autograd.grad(out.float().square().sum(), leaves)

    shapes = {(8, 3, 1, 1): dtype, (8, 8): dtype, (8,): torch.float32}
    leaves = [torch.randn(s, dtype=t, device="cuda", requires_grad=True) for s, t in shapes.items()]
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True)
    for batch in (2, 5):
        x = torch.randn(batch, 3, 4, 8, dtype=dtype, device="cuda").contiguous(memory_format=layout)
        for found, wanted in zip(results(compiled, x), results(function, x), strict=True):
            assert found.dtype == wanted.dtype
            assert (found - wanted).norm() <= (
                0.02 if dtype.itemsize == 2 else 2e-3
            ) * wanted.norm()


@pytest.mark.parametrize("tracer", marked(["export", "strict export", "jit.trace"]))
def test_a_number_that_comes_from_a_size_follows_it(tracer):
    class Scaled(torch.nn.Module):
        def forward(self, x):
            return torchops.activation(torchops.binary(x, x.size(0), "div"), "swish", x.size(0))

    example, x = torch.randn(3, 2), torch.randn(5, 2)
    if tracer == "jit.trace":
        traced = torch.jit.trace(Scaled(), example)
    else:
        options = {"dynamic_shapes": ({0: torch.export.Dim("rows")},), "strict": tracer != "export"}
        traced = torch.export.export(Scaled(), (example,), **options).module()
    torch.testing.assert_close(traced(x), Scaled()(x))


@pytest.mark.parametrize("name", ["PReLU", "Softplus"])
def test_compile_under_autocast(device, name):
    x = torch.randn(2, 3, device=device, dtype=torch.bfloat16)
    ours, stock = (getattr(kit, name)().to(device) for kit in (torchops.nn, torch.nn))
    torch.compiler.reset()
    with torch.autocast(device, torch.bfloat16):
        found = torch.compile(ours, fullgraph=True, backend="aot_eager")(x)
        torch.testing.assert_close(found, stock(x))


@pytest.mark.parametrize("act", ["clamp", "threshold"])
@pytest.mark.slow
def test_inductor_follows_a_number_that_is_compared_and_selected(act):
    def function(x, limit):
        return torchops.activation(x, act, (-limit if act == "clamp" else limit, limit))

    torch.compiler.reset()
    compiled, x = torch.compile(function, fullgraph=True), torch.tensor([-4.0, 4])
    for limit in (1.0, 2.0, 3.0):
        torch.testing.assert_close(compiled(x, limit), function(x, limit))


BAD_WRITES = {
    "out has shape": lambda x: torchops.activation(x[0], "relu", out=x * 2, accumulate=True),
    "out is float64": lambda x: torchops.binary(x, 2, "add", out=x.double(), accumulate=True),
    "bias requires grad": lambda x: torchops.add_bias(x, LEARNED, out=x * 2),
    "but is int64": lambda x: torchops.fill_(x.long(), 2.5),
    "an 8-bit result": lambda x: torchops.bias_act(x.char(), None, residual=x, inplace=True),
}
LEARNED = torch.ones(4, requires_grad=True)


@pytest.mark.parametrize("message", BAD_WRITES)
@pytest.mark.parametrize("tracer", marked(TRACERS))
def test_a_destination_is_checked_as_in_eager_mode(tracer, message):
    class Model(torch.nn.Module):
        def forward(self, x):
            return write(x)

    torch.compiler.reset()
    write, x = BAD_WRITES[message], torch.ones(3, 4)
    with pytest.raises(RuntimeError, match=message):
        TRACERS[tracer](Model(), x)(x)


def test_the_older_onnx_exporter_does_not_lose_a_write_to_a_slice():
    class Model(torch.nn.Module):
        def forward(self, x):
            y = x * 2
            torchops.add_bias(y[1:], x[0], inplace=True)
            return y

    x = torch.randn(3, 2)
    with pytest.raises(RuntimeError, match="would lose this write"):
        torch.onnx.export(Model(), (x,), io.BytesIO(), dynamo=False)
    if hasattr(torch.jit, "trace"):  # which keeps the write
        torch.testing.assert_close(torch.jit.trace(Model(), x * 3)(x), Model()(x))
