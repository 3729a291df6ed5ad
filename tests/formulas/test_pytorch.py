"""A user-defined op among PyTorch's other features, as a named op, and as a module."""

import concurrent.futures
import copy
import gc
import math
import pickle
import weakref
from typing import NamedTuple

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.nn.functional as F
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import torchops
from tests.support.bounds import assert_same
from tests.support.observing import launches
from tests.support.published_formulas import clamped_swiglu, lstm_cell, samples, snake
from tests.support.versions import marked

fused = torchops.elementwise(snake)


@torchops.elementwise(name="tests::scaled")
def scaled(x, alpha, gain=2.0):
    return gain * fused(x, alpha)


def operands(device="cpu", dtype=torch.float64):
    return samples([(2, 3, 4), (3, 1)], device, dtype)


def gradients(fn, *inputs):
    return torch.autograd.grad(fn(*inputs).sum(), inputs)


@pytest.mark.parametrize("fn", [snake, lstm_cell])
def test_gradcheck(device, fn):
    inputs = operands(device) if fn is snake else samples([(5,)] * 5, device, torch.float64)
    op = torchops.elementwise(fn)
    assert torch.autograd.gradcheck(op, inputs, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(op, inputs, check_fwd_over_rev=True)


def test_built_in_ops_take_every_argument_by_keyword(device):
    ops = torch.ops.torchops

    @torchops.elementwise
    def formula(x, y):
        gated = ops.gated(up=y, gate=ops.activation(act="elu", x=x, params=[0.5]))
        return ops.bias_act_(x=gated, bias=None, act="gelu", residual=gated)

    x, y = torch.randn(2, 5, dtype=torch.float64).to(device).requires_grad_()
    torch.testing.assert_close(formula(x, y), F.gelu(2 * F.silu(F.elu(x, 0.5)) * y))
    assert torch.autograd.gradgradcheck(formula, (x, y))


def test_second_order_when_arguments_come_from_one_another():
    (x,) = samples([(7,)], dtype=torch.float64)
    assert torch.autograd.gradgradcheck(lambda x: fused(x, x) + fused(x, x.exp()), [x])
    found, wanted = (
        torch.autograd.grad(f(x, x).sum(), x, create_graph=True) for f in (fused, snake)
    )
    torch.testing.assert_close(found, wanted)


def dual(fn, x, alpha):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(fn(forward_ad.make_dual(x, x), alpha)).tangent


def exported(fn, x, alpha):
    module = type("Module", (torch.nn.Module,), {"forward": lambda _, x, alpha: fn(x, alpha)})()
    program = torch.export.export(module, (x, alpha)).run_decompositions()
    assert "torchops" not in str(program.graph)
    return program.module()(x + 1, alpha)


def under_a_mode(fn, x, alpha):
    with FlopCounterMode(display=False):
        return gradients(fn, x, alpha)


def selectively_checkpointed(fn, x, alpha):
    def contexts():
        policy = checkpoint.CheckpointPolicy.MUST_SAVE
        return checkpoint.create_selective_checkpoint_contexts(lambda *_, **__: policy)

    y = checkpoint.checkpoint(fn, x, alpha, use_reentrant=False, context_fn=contexts)
    return torch.autograd.grad(y.sum(), (x, alpha))


USES = {
    "grad": lambda fn, x, a: torch.func.grad(lambda x: fn(x, a).sum())(x),
    "vmap": lambda fn, x, a: torch.vmap(fn, (0, None))(x, a),
    "vmap of a parameter": lambda fn, x, a: torch.vmap(fn, (None, 0))(x, a),
    "hessian": lambda fn, x, a: torch.func.hessian(lambda a: fn(x, a).sum())(a),
    "dual": dual,
    "compile": lambda fn, x, a: gradients(
        torch.compile(lambda x, a: fn(x, a), fullgraph=True, backend="aot_eager"), x, a
    ),
    "export": exported,
    "jit.trace": lambda fn, x, a: torch.jit.trace(lambda x, a: fn(x, a), (x, a))(x + 1, a),
    "fx": lambda fn, x, a: torch.fx.symbolic_trace(lambda x, a: fn(x, a))(x, a),
    "meta": lambda fn, x, a: tuple(fn(x.to("meta"), a.to("meta")).shape),
    "inference": lambda fn, x, a: torch.inference_mode()(fn)(x, a),
    "checkpoint": lambda fn, x, a: gradients(
        lambda *args: checkpoint.checkpoint(fn, *args, use_reentrant=False), x, a
    ),
    "selective checkpoint": selectively_checkpointed,
    "mode": under_a_mode,
    "anomaly": lambda fn, x, a: (
        torch.autograd.set_detect_anomaly(True).__enter__() or gradients(fn, x, a)
    ),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("use", marked(USES))
@pytest.mark.parametrize("named", [False, True], ids=["function", "torch.ops"])
def test_the_first_call_may_be_anywhere(device, use, named):
    op = torchops.elementwise(snake, name="tests::snake")
    x, alpha = operands(device)
    torch.compiler.reset()
    with torch.autograd.set_detect_anomaly(False):
        found = USES[use](torch.ops.tests.snake if named else op, x, alpha)
        torch.testing.assert_close(found, USES[use](snake, x, alpha))
    torch.testing.assert_close(gradients(op, x, alpha), gradients(snake, x, alpha))
    assert launches(lambda: op(x, alpha))[0]


def test_autocast_gives_the_dtype_of_the_plain_function(device):
    x, alpha = operands(device, torch.bfloat16)
    fused(x, alpha)
    with torch.autocast(device, torch.bfloat16):
        y, expected = fused(x, alpha), snake(x, alpha)
    torch.testing.assert_close(y, expected, rtol=0.02, atol=0.02)
    for create_graph in (True, False):
        found = torch.autograd.grad(y.sum(), x, retain_graph=True, create_graph=create_graph)[0]
        wanted = gradients(snake, x.double(), alpha.double())[0]
        torch.testing.assert_close(found, wanted.bfloat16(), rtol=0.03, atol=0.03)


def test_threads_share_an_op(device):
    op, inputs = torchops.elementwise(snake), operands(device)
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        for found in threads.map(lambda _: gradients(op, *inputs), range(16)):
            torch.testing.assert_close(found, gradients(snake, *inputs))


def test_a_graph_outlives_its_op_and_then_frees_the_trace():
    op, inputs = torchops.elementwise(snake), operands()
    y = op(*inputs)
    ((variant,),) = op._state[2].values()
    trace = weakref.ref(variant.trace)
    del op, variant
    gc.collect()
    torch.testing.assert_close(torch.autograd.grad(y.sum(), inputs), gradients(snake, *inputs))
    del y
    gc.collect()
    assert trace() is None


def test_named_op(device):
    x, alpha = operands(device)
    op = torch.ops.tests.scaled
    assert (
        str(op.default._schema)
        == "tests::scaled(Tensor x, Tensor alpha, Scalar? gain=2.) -> Tensor"
    )
    torch.testing.assert_close(op(x, alpha), 2 * snake(x, alpha))
    torch.testing.assert_close(op(x, 0.5, gain=3), 3 * snake(x, 0.5))
    assert launches(lambda: op(x, alpha))[0]
    gain = alpha.new_tensor(1.5).requires_grad_()  # which must not be taken for a Scalar
    assert torch.autograd.gradcheck(op, (x, alpha, gain))
    module = pickle.loads(pickle.dumps(torchops.nn.Elementwise(op, alpha=alpha)))
    assert_same(module(x), op(x, alpha))
    torch.library.opcheck(op.default, (x, alpha))


class Pair(NamedTuple):
    clipped: torch.Tensor
    cast: torch.Tensor


def test_a_named_op_gets_the_arguments_that_the_function_would():
    @torchops.elementwise(name="tests::options")
    def options(x, limit=7.0, dtype=torch.float16, low=-math.inf, sign="minus", eps=1e-9) -> Pair:
        clipped = (x if limit is None else x.clamp(max=limit)).clamp(min=low) + eps
        return Pair(-clipped if sign == "minus" else clipped, x.to(dtype))

    x = torch.tensor([0.0, 9])
    for arguments in ((), (None,), (7.0, torch.bfloat16, -math.inf, None), (x / 2,)):
        found, wanted = torch.ops.tests.options(x, *arguments), options.__wrapped__(x, *arguments)
        torch.testing.assert_close(found, tuple(wanted), rtol=0, atol=0)


def test_a_name_moves_to_its_latest_function():
    x = torch.tensor([1.0, 2])
    torchops.elementwise(lambda x: x * 2, name="tests::again")
    first = torch.ops.tests.again
    torchops.elementwise(lambda x: x * 3, name="tests::again")
    assert_same(first(x), [3, 6])
    torchops.elementwise(lambda x, *, k=1: (x * k, -x), name="tests::again")
    assert [y.tolist() for y in torch.ops.tests.again(x, k=4)] == [[4, 8], [-1, -2]]


@pytest.mark.parametrize(
    "op", [fused, scaled, torchops.elementwise(snake, name="tests::pickled")], ids=repr
)
def test_ops_and_modules_survive_pickling_and_deepcopy(op):
    x, alpha = operands()
    module = torchops.nn.Elementwise(op, alpha=alpha)
    expected = module(x)
    for clone in (copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))):
        assert_same(clone(op)(x, alpha), expected)
        twin = clone(module)
        assert twin.alpha is not module.alpha
        assert_same(twin(x), expected)
    assert b"torchops._" not in pickle.dumps(module)


def test_module(device):
    module = torchops.nn.Elementwise(
        snake, alpha=torch.ones(3, 1), device=device, dtype=torch.float64
    )
    assert repr(module) == "Elementwise(snake, alpha=[3, 1])"
    assert list(module.state_dict()) == ["alpha"]
    x, _ = operands(device)
    module(x).sum().backward()
    torch.testing.assert_close(module.alpha.grad, gradients(snake, x, module.alpha)[1])
    torch.optim.SGD(module.parameters(), 0.1).step()
    module.reset_parameters()
    assert_same(module.alpha.detach(), [[1.0]] * 3)


def test_module_on_the_meta_device():
    module = torchops.nn.Elementwise(snake, alpha=torch.full((3,), 0.5), device="meta")
    module.to_empty(device="cpu").reset_parameters()
    assert_same(module.alpha.detach(), [0.5] * 3)
    module = torchops.nn.Elementwise(snake, alpha=torch.ones(3, device="meta"))
    with pytest.raises(RuntimeError, match="'alpha' was given as a meta tensor"):
        module.to_empty(device="cpu").reset_parameters()


def test_module_leaves_a_frozen_parameter_frozen():
    frozen = torch.nn.Parameter(torch.ones(3), requires_grad=False)
    assert not torchops.nn.Elementwise(snake, alpha=frozen, dtype=torch.float64).alpha.requires_grad


def test_module_shares_a_parameter_and_keeps_numbers_as_attributes():
    shared = torch.nn.Parameter(torch.ones(2))
    module = torchops.nn.Elementwise(clamped_swiglu, up=shared, limit=7.0)
    assert module.up is shared
    x = torch.tensor([1.0, 9])
    module.limit = 3.0
    torch.testing.assert_close(module(x), clamped_swiglu(x, shared, limit=3.0))
    with pytest.raises(TypeError, match="beta"):
        torchops.nn.Elementwise(snake, beta=shared)


def test_linked_results_under_a_mode_that_wraps_them(device):
    class Tagged(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            return super().__torch_dispatch__(func, types, args, kwargs or {})

    class Wrap(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            is_forward = func is torch.ops.torchops._elementwise_forward.default
            return (
                [torch.Tensor._make_subclass(Tagged, y) for y in result] if is_forward else result
            )

    def cell(a, b):
        c = a * b
        return c, torch.tanh(c) * a

    a, b = torch.randn(2, 5, device=device, requires_grad=True).unbind()
    with Wrap():
        results = torchops.elementwise(cell)(a, b)
    for result, expected in zip(results, cell(a, b), strict=True):
        assert result.requires_grad
        with torch._C._DisableTorchDispatch():
            torch.testing.assert_close(result.as_subclass(torch.Tensor), expected)
