"""Twenty steps of training, in one process or spread over the ranks by each strategy."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.support.networks import COLUMNS, KINDS, sample

STEPS = 20


def train(model, batch_of=lambda x: x):
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.01, foreach=False), []
    for step in range(STEPS):
        x = batch_of(sample(torch.nn.Linear(1, 1).double(), 6, seed=step).detach())
        x = x.to(next(model.parameters()).device, next(model.parameters()).dtype)
        loss = F.mse_loss(model(x), x.flip(-1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach().cpu())
    return torch.stack(losses), [whole(p.grad).cpu() for p in model.parameters()]


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def with_its_share_of_the_batch(model):
    losses, gradients = train(model, lambda x: x.chunk(dist.get_world_size())[dist.get_rank()])
    dist.all_reduce(losses := losses.to(next(model.parameters()).device))
    return losses.cpu() / dist.get_world_size(), gradients


def ddp(model, mesh):
    return with_its_share_of_the_batch(torch.nn.parallel.DistributedDataParallel(model))


def fsdp(model, mesh):
    return with_its_share_of_the_batch(fully_shard(model, mesh=mesh))


def tensor_parallel(model, mesh):
    plan = {"up": ColwiseParallel(use_local_output=False), "down": RowwiseParallel()}
    parallelize_module(model, mesh, plan)
    for module in model.modules():
        for name, value in list(module.named_parameters(recurse=False)):
            if not isinstance(value, DTensor):
                shard = distribute_tensor(value.detach(), mesh, [Shard(0)])
                module.register_parameter(name, torch.nn.Parameter(shard))
    return train(model)


STRATEGIES = {"DDP": ddp, "FSDP2": fsdp, "tensor parallelism": tensor_parallel}
# What each strategy trains: every network in float32, and those of the columns in float64 too.
NETWORKS = [
    *((kind, torch.float64) for kind in COLUMNS),
    *((kind, torch.float32) for kind in KINDS),
]
