"""Trains one MLP under DDP, FSDP2 and tensor parallelism, and in one process to compare.

torchrun --standalone --nproc-per-node 2 examples/parallel.py
"""

import argparse
import os
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import torchops

WIDTH, HIDDEN, ROWS_PER_RANK, STEPS = 32, 128, 32, 20


def mlp(device: str) -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(WIDTH, HIDDEN, bias=False),
        torchops.nn.BiasAct(HIDDEN, dim=-1, act="gelu"),
        nn.Linear(HIDDEN, WIDTH),
    ).to(device)


def split_hidden_units(model: nn.Sequential, mesh: DeviceMesh) -> nn.Module:
    """The activation is handed a DTensor, and its bias is cut as the hidden units are."""
    model[1].bias = nn.Parameter(distribute_tensor(model[1].bias.detach(), mesh, [Shard(0)]))
    plan = {"0": ColwiseParallel(use_local_output=False), "2": RowwiseParallel()}
    return parallelize_module(model, mesh, plan)


def train(model: nn.Module, device: str, mine: Callable[[Tensor], Tensor]) -> tuple[Tensor, str]:
    """The last loss, and the kernels that this rank ran. `mine` is its share of a batch."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    generator, losses = torch.Generator().manual_seed(1), []

    def step() -> None:
        batch = torch.randn(ROWS_PER_RANK * dist.get_world_size(), WIDTH, generator=generator)
        x = mine(batch).to(device)
        loss = nn.functional.mse_loss(model(x), x.sin())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())

    kernels = {launch.kernel for _ in range(STEPS) for launch in torchops.explain(step)}
    return losses[-1].clone(), " ".join(sorted(kernels))


def main() -> None:
    ranks = int(os.environ["LOCAL_WORLD_SIZE"])
    parser = argparse.ArgumentParser(description=__doc__)
    default = "cuda" if torch.cuda.device_count() >= ranks else "cpu"
    parser.add_argument("--device", choices=("cpu", "cuda"), default=default)
    device = parser.parse_args().device
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    mesh = init_device_mesh(device, (size,))

    def share(batch: Tensor) -> Tensor:
        return batch.chunk(size)[rank]

    single, _ = train(mlp(device), device, lambda batch: batch)
    if rank == 0:
        print("      loss      1 process kernels")
    for name, model, mine in (
        ("ddp", nn.parallel.DistributedDataParallel(mlp(device)), share),
        ("fsdp", fully_shard(mlp(device), mesh=mesh), share),
        ("tp", split_hidden_units(mlp(device), mesh), lambda batch: batch),
    ):
        loss, kernels = train(model, device, mine)
        dist.all_reduce(loss)
        if rank == 0:
            print(f"{name:5} {loss / size:.7f} {single:.7f} {kernels}")
    # A thread of gloo's frees the last tensor, and aborts the process if Python is already exiting.
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
