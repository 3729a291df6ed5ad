"""The rows of docs/features.md that need one process.

Each returns what it got from a model. It hands the part that its row is about to a `Watcher`, which
finds the path. One that takes no watcher is watched as a whole.
"""

import concurrent.futures
import copy
import inspect
import io
import pickle
from contextlib import nullcontext
from typing import NamedTuple

import onnxruntime
import torch
from torch import func
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import torchops
from tests.support.networks import WIDTH, sample, step


class Feature(NamedTuple):
    use: object  # of a model and a watcher
    dtype: torch.dtype | None  # the only one that it works in, if so
    tolerance: float | None  # in that dtype


FEATURES = {}


def feature(name, *, dtype=None, tolerance=None):
    def register(use):
        def as_a_whole(model, watcher):
            return watcher.run(use, model)

        takes_watcher = "watcher" in inspect.signature(use).parameters
        FEATURES[name] = Feature(use if takes_watcher else as_a_whole, dtype, tolerance)
        return use

    return register


def weights(model):
    return {name: parameter.detach() for name, parameter in model.named_parameters()}


def loss_of(model):
    return lambda weights, x: func.functional_call(model, weights, x).square().sum()


def device_of(model):
    return model.up.weight.device.type


def operations_of(module):
    """By name alone: nn.Sigmoid calls torch.sigmoid, where its drop-in calls F.sigmoid."""
    targets = [node.target for node in module.graph.nodes if node.op.startswith("call")]
    return [getattr(target, "__name__", target) for target in targets]


def seen_by_dynamo(model, **options):
    graphs = []

    def record(module, inputs):
        graphs.append(operations_of(module))
        return module

    torch.compiler.reset()
    torch.compile(model, fullgraph=True, **options | {"backend": record})(sample(model, 3, 5))
    return graphs


def compiled(model, watcher, **options):
    """The stock model is its own oracle in eager mode, which saves compiling it."""
    watcher.traced(lambda: seen_by_dynamo(model, **options))
    torch.compiler.reset()
    return torch.compile(model, fullgraph=True, **options) if model.ours else model


@feature("torch.compile")
def inductor(model, watcher):
    return watcher.run(step, model, None, compiled(model, watcher))


@feature("dynamic shapes")
def dynamic_shapes(model, watcher):
    run = compiled(model, watcher, dynamic=True, backend="aot_eager")
    first = watcher.run(step, model, sample(model, 3, 5), run)
    with torch.compiler.set_stance("fail_on_recompile"):
        return first, watcher.run(step, model, sample(model, 7, 4), run)


@feature("compiled autograd")
def compiled_autograd(model):
    torch.compiler.reset()
    found = []
    # The float64 run shows that a graph serves other sizes, which takes one more compilation.
    for rows in (5, 3, 7) if model.up.weight.dtype == torch.float64 else (5,):
        x = sample(model, rows)
        loss = model(x).square().sum()
        compiler = torch.compile(backend="aot_eager", fullgraph=True)
        with torch._dynamo.compiled_autograd._enable(compiler) if model.ours else nullcontext():
            found.append((loss, torch.autograd.grad(loss, [x, *model.parameters()])))
    return found


def exported(model, **options):
    batch = ({0: torch.export.Dim("batch", min=2, max=1000)},)
    return torch.export.export(model, (sample(model).detach(),), dynamic_shapes=batch, **options)


@feature("torch.export")
def export(model, watcher):
    modules = [exported(model, strict=strict).module() for strict in (False, True)]
    namespaces = {getattr(n.target, "namespace", "aten") for m in modules for n in m.graph.nodes}
    assert namespaces == {"aten"}
    watcher.traced(lambda: [*map(operations_of, modules)])
    return [watcher.run(step, module, sample(model, 7)) for module in modules]


@feature("ONNX", dtype=torch.float32, tolerance=1e-4)
def onnx(model, watcher):
    def convert():
        return torch.onnx.export(exported(model.eval()), verbose=False).model_proto

    x, proto = sample(model, 7).detach(), convert() if model.ours else None
    watcher.traced(lambda: [node.op_type for node in (proto or convert()).graph.node])
    if not model.ours:
        return model(x).detach().cpu()
    assert {node.domain for node in proto.graph.node} == {""}
    session = onnxruntime.InferenceSession(
        proto.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    inputs = {proto.graph.input[0].name: x.cpu().numpy()}
    return torch.from_numpy(watcher.run(session.run, None, inputs)[0])


@feature("torch.fx")
def symbolic_trace(model, watcher):
    def trace_and_run():
        traced = torch.fx.symbolic_trace(model)
        return step(model, run=traced), pickle.loads(pickle.dumps(traced))(sample(model))

    found = []
    if getattr(model, "by_name", False):  # a call through torch.ops stays one node, and is fused
        launches = torchops.explain(lambda: found.append(trace_and_run()))
        assert not model.ours or {launch.kernel for launch in launches} - {"reference"}
        model.by_name = False
    return *found, watcher.run(trace_and_run)


@feature("torch.jit.trace")
def jit_trace(model, watcher):
    traced = torch.jit.trace(model, sample(model))
    assert all(n.kind().startswith(("aten::", "prim::")) for n in traced.inlined_graph.nodes())
    watcher.traced(lambda: [node.kind() for node in traced.inlined_graph.nodes()])
    return watcher.run(step, model, sample(model, 2, 3), traced)


@feature("grad, vmap, per-sample gradients")
def per_sample(model):
    gradient, x = func.grad_and_value(loss_of(model), (0, 1)), sample(model).detach()
    return gradient(weights(model), x), func.vmap(gradient, (None, 0))(weights(model), x)


@feature("jvp, jacrev, hessian")
def derivatives(model):
    x = sample(model, 2).detach()
    return (
        func.jvp(loss_of(model), (weights(model), x), (weights(model), x)),
        func.jacrev(model)(x),
        func.hessian(loss_of(model), 1)(weights(model), x),
    )


@feature("forward mode")
def forward_mode(model):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(sample(model), sample(model, seed=3))
        return tuple(forward_ad.unpack_dual(model(dual)))


@feature("gradient penalty")
def gradient_penalty(model, watcher):
    """The row is about the backward that makes a graph. An ordinary one follows it."""

    def slope(x):
        return torch.autograd.grad(model(x).square().sum(), x, create_graph=True)[0]

    return step(model, run=lambda x: watcher.run(slope, x))


@feature("autocast, GradScaler", dtype=torch.float32, tolerance=0.02)
def mixed_precision(model):
    """The first scale overflows float16, so that step must be skipped, and the scale lowered."""
    scaler = torch.amp.GradScaler(device_of(model), init_scale=2.0**30, backoff_factor=2.0**-26)
    optimizer, found = torch.optim.SGD(model.parameters(), 0.01), []
    for _ in range(2):
        optimizer.zero_grad()
        with torch.autocast(device_of(model), torch.float16):
            out = model(sample(model))
        scaler.scale(out.float().square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == 16
        found.append((out, copy.deepcopy(weights(model))))
    return found, [parameter.grad for parameter in model.parameters()]


@feature("inference_mode")
def inference(model):
    with torch.inference_mode():
        return model(sample(model))


@feature("checkpointing")
def checkpointing(model):
    x = sample(model)
    checkpoint(model, x, use_reentrant=True).square().sum().backward()
    reentrant = [leaf.grad for leaf in (x, *model.parameters())]
    return reentrant, step(model, run=lambda x: checkpoint(model, x, use_reentrant=False))


@feature("saved-tensor hooks")
def hooks(model):
    with torch.autograd.graph.save_on_cpu():
        offloaded = step(model)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: [x.clone()], lambda box: box[0]):
        return offloaded, step(model)


@feature("retain_graph")
def retain_graph(model):
    out = model(sample(model))
    leaves = list(model.parameters())
    return out, [torch.autograd.grad(out, leaves, out * k, retain_graph=True) for k in (1, 2)]


@feature("anomaly mode")
def anomaly(model):
    with torch.autograd.set_detect_anomaly(True):
        return step(model)


@feature("deterministic mode")
def deterministic(model):
    torch.use_deterministic_algorithms(True)
    try:
        first, second = step(model), step(model)
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    return first


@feature("meta and fake tensors")
def without_data(model):
    def layouts(weights, x):
        leaves = [leaf.requires_grad_() for leaf in (x, *weights.values())]
        out = func.functional_call(model, weights, x)
        found = [out, *torch.autograd.grad(out.sum(), leaves)]
        return [(*each.shape, *each.stride(), each.itemsize) for each in found]

    def converted(convert):
        return {name: convert(x) for name, x in weights(model).items()}, convert(real)

    real, mode = sample(model).detach(), FakeTensorMode()
    fakes = converted(mode.from_tensor)
    with mode:
        fake = layouts(*fakes)
    return fake, layouts(*converted(lambda x: x.to("meta")))


@feature("nested tensors")
def jagged(model):
    def run(values):
        offsets = torch.tensor([0, 2, 5], device=values.device)
        return model(torch.nested.nested_tensor_from_jagged(values, offsets)).values()

    return step(model, run=run if model.ours else None)


class Tagged(torch.Tensor):
    pass


class Intercepting(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return super().__torch_function__(function, types, args, kwargs)


@feature("tensor subclasses")
def subclasses(model, watcher):
    tagged = watcher.run(step, model, sample(model).as_subclass(Tagged))
    assert type(tagged[0]) is Tagged
    intercepted = watcher.run(step, model, sample(model).as_subclass(Intercepting))
    pair = TwoTensor(sample(model).detach(), sample(model, seed=3).detach()).requires_grad_()
    out, gradients = watcher.run(step, model, pair)
    return tagged, intercepted, [(each.a, each.b) for each in (out, *gradients)]


@feature("negative bit")
def negated(model, watcher):
    """A result has no negative bit, so the row is about the run in which each op is given one."""

    def negative(h):
        view = torch.complex(h, h).conj().imag
        assert view.is_neg()
        return view

    def at_the_start(x):
        return model.down(model.middle(negative(model.up(x))))

    def at_each_op(x):
        return model.down(model.middle(model.up(x), lambda h: negative(-h)))

    return step(model, run=at_the_start), watcher.run(step, model, None, at_each_op)


@feature("deepcopy, pickle")
def copies(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return step(copy.deepcopy(model)), step(torch.load(file, weights_only=False))


@feature("threads")
def threads(model, watcher):
    def work(i):
        x = inputs[i]
        return watcher.run(step, model, x) if i % 4 == 0 else step(model, x)

    inputs = [sample(model, 100 + i, seed=i) for i in range(16)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        others = pool.map(work, range(len(inputs)))
        return watcher.run(step, model), list(others)


@feature("CUDA graphs")
def graphs(model):
    x, stream, graph = sample(model), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(model, x)  # a formula is compiled at its first call
    with torch.cuda.graph(graph, stream=stream):
        captured = step(model, x)
    x.detach().copy_(sample(model, seed=3))
    graph.replay()
    torch.cuda.synchronize()
    return captured


@feature("side streams")
def side_stream(model):
    """The stream is kept busy, so a kernel on any other would read its input too early."""
    x, stream = sample(model, 300), torch.cuda.Stream()
    step(model, torch.zeros(300, WIDTH).to(x).requires_grad_())
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)
        found = step(model, x)
    stream.synchronize()
    return found


ON_A_GPU_ONLY = ("CUDA graphs", "side streams")
