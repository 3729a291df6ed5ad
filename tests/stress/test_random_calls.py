"""Seeded calls, valid and invalid, straight at every op in torch.ops.torchops.

Each gives its answer or raises, and writes nowhere but to the destination of a call that succeeds.
`check(seed, device)` repeats one.
"""

import collections
import sys

import pytest
import torch

import torchops
from tests.support.description import Near
from tests.support.drawing import WITHOUT_MEMORY, Odd, PerDevice
from tests.support.random_calls import OPS, answer, draw_call, find_op, updates

SHARD = 100  # small, because on a GPU most calls wait for a compiler, and workers should share that
SHORT, FULL = 4000, 100_000
# The bytes before and after each storage. They are random, so that no result that is computed from
# them has the same bits.
RED_ZONE = torch.randint(256, (512,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))

pytestmark = pytest.mark.stress


def pytest_generate_tests(metafunc):
    if "seeds" in metafunc.fixturenames:
        option = metafunc.config.getoption
        seeds = range(option("calls") or (FULL if option("stress") else SHORT))
        shards = [seeds[start : start + SHARD] for start in seeds[::SHARD]]
        metafunc.parametrize("seeds", shards, ids=lambda shard: f"{shard[0]}-{shard[-1]}")


def view_in(storage, like):
    empty = torch.empty(0, dtype=like.dtype, device=storage.device)
    return empty.set_(storage, like.storage_offset(), like.shape, like.stride())


class Memory:
    """Copies each storage of a call to the device, between two red zones."""

    def __init__(self, device, red_zone):
        self.device, self.red_zone = device, red_zone
        self.zones = {}  # by the original's address: the bytes it should have, has, and its storage
        self.odd = {}

    def inside(self, zone):
        return zone.untyped_storage()[len(self.red_zone) : len(zone) - len(self.red_zone)]

    def place(self, value):
        if isinstance(value, list):
            return [*map(self.place, value)]
        if isinstance(value, Odd):
            if value not in self.odd:
                self.odd[value] = self.make_odd(value.tensor, value.how)
            return self.odd[value]
        if not torch.is_tensor(value):
            return value.make(self.device) if isinstance(value, PerDevice) else value
        storage = value.untyped_storage()
        if storage.data_ptr() not in self.zones:
            content = torch.empty(0, dtype=torch.uint8).set_(storage)
            expected = torch.cat([self.red_zone, content, self.red_zone])
            zone = expected.to(self.device, copy=True)
            self.zones[storage.data_ptr()] = expected, zone, self.inside(zone)
        return view_in(self.zones[storage.data_ptr()][2], value)

    def make_odd(self, x, how):
        if how in WITHOUT_MEMORY:
            x = x.to(self.device, copy=True)
            x.untyped_storage().resize_(0 if how == "freed" else max(x.nbytes - 1, 0))
            return x
        if how == "sparse":
            return x.to_sparse().to(self.device)
        if how == "negated":
            return x.clone() if x.dtype == torch.bool else x.neg().to(self.device)._neg_view()
        if how == "needs a gradient":
            return self.place(x).requires_grad_(x.is_floating_point())
        if how == "inference":
            with torch.inference_mode():
                return self.place(x)
        return x.to("meta" if how == "meta" else "cpu", copy=True)

    def allow(self, original, result):
        """Takes the destination's new values as expected."""
        if zone := self.zones.get(original.untyped_storage().data_ptr()):
            view = view_in(self.inside(zone[0]), original)
            assert torch._debug_has_internal_overlap(view) != 1, "wrote to an expanded tensor"
            view.copy_(result.detach())

    def assert_untouched(self):
        for expected, zone, _ in self.zones.values():
            assert torch.equal(zone.cpu(), expected), "wrote where it must not"


def plain(value):
    if isinstance(value, list):
        return [*map(plain, value)]
    return value.tensor if isinstance(value, Odd) else value


def describe(value):
    if isinstance(value, list):
        return f"[{', '.join(map(describe, value))}]"
    if isinstance(value, Odd):
        return f"{describe(value.tensor)} ({value.how})"
    if torch.is_tensor(value):
        layout = f"strides {value.stride()}, offset {value.storage_offset()}"
        return f"<{value.dtype} {[*value.shape]}, {layout}, in {value.untyped_storage()._cdata:x}>"
    return f"<{value.make.__name__}>" if isinstance(value, PerDevice) else repr(value)


def check_results(name, call, results, memory, by_stock_ops):
    odd = {each.how for each in memory.odd if each.tensor.numel()}
    if OPS[name].blind and odd & {*WITHOUT_MEMORY}:
        return
    if OPS[name].may_decline and not (results and results[0] is not False):
        assert {each.how for each in memory.odd} & {"sparse", "meta", "negated"}, "did not fuse"
        return
    assert not odd & {*WITHOUT_MEMORY}, "took a tensor that has no memory"
    expected = answer(name, {key: plain(value) for key, value in call.items()})
    for result, expectation in zip(results, expected, strict=True):
        if isinstance(expectation, Near):
            expectation.check(result, by_stock_ops)
        elif callable(expectation):
            expectation(results)
        else:
            assert result == expectation


def run(name, call, spoiled, memory):
    op = find_op(name)
    placed = {key: memory.place(value) for key, value in call.items()}
    tensors = [each for each in placed.values() if torch.is_tensor(each)]
    owners, returned = [each._use_count() for each in tensors], []
    try:
        launches = torchops.explain(lambda: returned.append(op(**placed)))
    except Exception as error:
        if not spoiled or "INTERNAL ASSERT" in str(error) or "CUDA error" in str(error):
            raise
        if not OPS[name].stock:  # whose frames the traceback holds
            assert [each._use_count() for each in tensors] == owners, "lost count of references"
        return "refused"
    results = returned[0] if isinstance(returned[0], (tuple, list)) else returned
    if not (spoiled and OPS[name].stock):
        stock = OPS[name].stock or any(launch.kernel == "reference" for launch in launches)
        check_results(name, call, results, memory, stock)
        for key, expected in updates(name, {k: plain(v) for k, v in call.items()}).items():
            expected.check(placed[key], stock, key)
            if not isinstance(call[key], Odd) or call[key].how in ("inference", "needs a gradient"):
                memory.allow(plain(call[key]), placed[key])
    for argument in op._schema.arguments:
        if argument.alias_info and argument.alias_info.is_write and str(argument.type) == "Tensor":
            assert results[0] is placed[argument.name]
            given = call[argument.name]
            if not isinstance(given, Odd) or given.how in ("inference", "needs a gradient"):
                memory.allow(plain(given), results[0])
    return "answered"


def check(seed, device, red_zone=RED_ZONE):
    name, call, spoiled = draw_call(seed)
    if (device == "cuda" or name.startswith("_check")) and {*spoiled} & {*OPS[name].asserts_on}:
        return "left out"
    memory = Memory(device, red_zone)
    try:
        # The reference calls PyTorch's gelu, which fails in oneDNN on more than 12 axes.
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            outcome = run(name, call, spoiled, memory)
        if not (spoiled and OPS[name].stock and OPS[name].updates):
            memory.assert_untouched()
    except Exception as error:
        lines = [f"  {key} = {describe(value)}" for key, value in call.items()]
        heading = f"seed {seed}: torchops::{name} on {device}, with {spoiled or 'nothing'} spoiled"
        raise AssertionError("\n".join([f"{heading}: {error}", *lines])) from error
    return outcome


def test_every_op_is_drawn():
    names = (name.partition("::") for name in torch._C._dispatch_get_all_op_names())
    assert {op for namespace, _, op in names if namespace == "torchops"} == {*OPS}
    assert {draw_call(seed)[0] for seed in range(1000)} == {*OPS}


def test_random_calls(device, seeds, pytestconfig):
    red_zone = RED_ZONE[:0] if pytestconfig.getoption("no_red_zones") else RED_ZONE
    outcomes = collections.Counter()
    for seed in seeds:
        print(seed, end=" ", file=sys.stderr, flush=True)  # with -s, the last one before a crash
        outcomes[check(seed, device, red_zone)] += 1
    assert outcomes["answered"] >= len(seeds) / 3
