"""What each process of test_distributed.py runs. It saves every result, or error."""

import datetime
import functools
import traceback

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DeviceMesh

from tests.support.networks import build, column_of
from tests.support.paths import Watcher
from tests.support.ranks import dtensors, fused
from tests.support.ranks.training import NETWORKS, STRATEGIES

CHECKS = dtensors.CHECKS | fused.CHECKS
FOR_TWO = {"partial_sums_are_added_before_relu", "running_statistics_must_be_whole"}


def collectives_by_way_of_the_host():
    """gloo lacks the CUDA forms of three that DTensors use. Ours hold while the result is kept."""
    plain, of_dtensors = (
        torch.library.Library(name, "IMPL") for name in ("_c10d_functional", "_dtensor")
    )
    ops = torch.ops._c10d_functional

    def on_the_host(op, x, *args):
        return ops.wait_tensor(op(x.cpu(), *args)).to(x.device)

    def all_to_all(x, gathered, cut, name):
        group = dist.distributed_c10d._resolve_process_group(name)
        parts = ops.all_gather_into_tensor(x.contiguous(), group.size(), name).chunk(group.size())
        return torch.cat(parts, gathered).chunk(group.size(), cut)[group.rank()].contiguous()

    for name in ("all_gather_into_tensor", "reduce_scatter_tensor"):
        plain.impl(name, functools.partial(on_the_host, getattr(ops, name)), "CUDA")
    of_dtensors.impl("shard_dim_alltoall", all_to_all, "CUDA")
    return plain, of_dtensors


def main(store, backend, device, size, rank, file):
    wait = datetime.timedelta(minutes=3)  # for a rank that an error has put out of step
    if device == "cuda":
        torch.cuda.set_device(0)
        torch.backends.cudnn.allow_tf32 = False
    _kept = (backend, device) == ("gloo", "cuda") and collectives_by_way_of_the_host()
    dist.init_process_group(backend, store, wait, world_size=int(size), rank=int(rank))
    mesh, results = DeviceMesh.from_group(dist.group.WORLD, device), {}

    def run_strategy(name, kind, dtype):
        watcher = Watcher(column_of(kind))
        return watcher.run(STRATEGIES[name], build(kind, True, device, dtype), mesh), watcher.path()

    runs = [(name, *network) for name in STRATEGIES for network in NETWORKS]
    jobs = {key: functools.partial(run_strategy, *key) for key in runs}
    jobs.update({name: functools.partial(function, mesh) for name, function in CHECKS.items()})
    for key, job in jobs.items():
        torch.manual_seed(0)
        try:
            results[key] = job()
        except (Exception, pytest.fail.Exception):
            results[key] = traceback.format_exc()
    torch.save(results, file)
    dist.destroy_process_group()
