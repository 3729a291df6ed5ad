"""What each of the two processes of test_distributed.py runs. It saves every result, or error."""

import datetime
import functools
import traceback

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import init_device_mesh

from tests.support.networks import build, column_of
from tests.support.paths import Watcher
from tests.support.ranks import dtensors, fused
from tests.support.ranks.training import NETWORKS, STRATEGIES

CHECKS = dtensors.CHECKS | fused.CHECKS


def main(store, rank, device, file):
    wait = datetime.timedelta(minutes=3)  # for a rank that an error has put out of step
    dist.init_process_group("gloo", store, wait, world_size=2, rank=int(rank))
    mesh, results = init_device_mesh(device, (2,)), {}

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
