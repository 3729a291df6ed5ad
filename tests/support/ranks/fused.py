"""Checks of `fuse` on sharded models. Each takes the mesh, and runs on each rank."""

import functools
from unittest import mock

import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import torchops
from tests.support.ranks.training import train, with_its_share_of_the_batch
from torchops._fuse import sizes


class GatedMlp(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = torch.nn.Linear(8, 12), torch.nn.Linear(8, 12)
        self.act, self.down = torch.nn.SiLU(), torch.nn.Linear(12, 8)

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))


def to_be_fused(device):
    torch.manual_seed(0)
    nn = torch.nn
    convolution = nn.Unflatten(1, (2, 4)), nn.Conv1d(2, 2, 3, padding=1), nn.ReLU(), nn.Flatten()
    return nn.Sequential(nn.Sequential(*convolution), GatedMlp()).to(device, torch.float64)


@mock.patch.object(sizes, "BUILT_IN", sizes.ANY_SIZE)  # or a GPU would skip such small sites
def fuse_and_shard(mesh, shard, run):
    """In either order, and then unfused, it trains as one stock process does."""
    expected = train(to_be_fused(mesh.device_type))
    for recompute in (False, True):
        fuse = functools.partial(torchops.fuse, recompute=recompute)
        for actions in [(fuse, shard), (shard, fuse), (fuse, shard, torchops.unfuse)]:
            model, found = to_be_fused(mesh.device_type), []
            for action in actions:
                action(model)
            with mock.patch("torchops._fuse.products.adds_bias_apart", torch.is_tensor):
                launches = torchops.explain(lambda m=model, to=found: to.append(run(m)))
            torch.testing.assert_close(found[0], expected, rtol=1e-9, atol=1e-12)
            if actions == (fuse, shard):
                assert "gated(silu)" in {launch.op for launch in launches}
            if torchops.unfuse in actions:
                assert not launches


def fuse_with_sharded_blocks(mesh):
    def shard(model):
        for module in (*model, model):
            fully_shard(module, mesh=mesh)

    fuse_and_shard(mesh, shard, with_its_share_of_the_batch)


def fuse_with_sharded_layers(mesh):
    def shard(model):
        for module in (model[0][1], model[1].gate, model[1].up, model[1].down, model):
            fully_shard(module, mesh=mesh)

    fuse_and_shard(mesh, shard, with_its_share_of_the_batch)


def fuse_with_tensor_parallelism(mesh):
    def shard(model):
        plan = {"gate": ColwiseParallel(), "up": ColwiseParallel(), "down": RowwiseParallel()}
        parallelize_module(model[1], mesh, plan)

    fuse_and_shard(mesh, shard, train)


CHECKS = {
    check.__name__: check
    for check in (fuse_with_sharded_blocks, fuse_with_sharded_layers, fuse_with_tensor_parallelism)
}
