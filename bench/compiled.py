"""Times a compiled training step of networks that hold our modules, and of their torch.nn twins."""

import argparse
import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

import torchops
from bench import timing
from bench.report import report
from bench.rows import Recorder, add_out_argument

Pair = tuple[nn.Module, nn.Module, Tensor]  # stock, ours, and an input


def with_drop_ins(stock: nn.Sequential) -> nn.Sequential:
    ours = copy.deepcopy(stock)
    for layer in ours:
        layer.__class__ = getattr(torchops.nn, type(layer).__name__, type(layer))
    return ours


def conv_bn_relu() -> Pair:
    layers: list[nn.Module] = []
    for before, after, stride in [(3, 64, 2), (64, 64, 1), (64, 128, 2), (128, 128, 1)]:
        convolution = nn.Conv2d(before, after, 3, stride, 1, bias=False)
        layers += [convolution, nn.BatchNorm2d(after), nn.ReLU(inplace=True)]
    stock = nn.Sequential(*layers).to(memory_format=torch.channels_last)
    x = torch.randn(64, 3, 128, 128).contiguous(memory_format=torch.channels_last)
    return stock, with_drop_ins(stock), x


def mlp() -> Pair:
    blocks = [(nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024)) for _ in range(3)]
    stock = nn.Sequential(*(layer for block in blocks for layer in block))
    return stock, with_drop_ins(stock), torch.randn(8, 1024, 1024)


def mlp_with_bias_act() -> Pair:
    stock, ours, x = mlp()
    for i in range(0, len(ours), 3):
        ours[i + 1] = torchops.nn.BiasAct(4096, -1, "gelu")
        ours[i + 1].bias, ours[i].bias = ours[i].bias, None
    return stock, ours, x


NETWORKS: dict[str, Callable[[], Pair]] = {
    "Conv-BatchNorm-ReLU, `ReLU`": conv_bn_relu,
    "MLP, `GELU`": mlp,
    "MLP, `BiasAct`": mlp_with_bias_act,
}


def training_step(model: nn.Module, x: Tensor) -> Callable[[], Tensor]:
    compiled, parameters = torch.compile(model, fullgraph=True), list(model.parameters())

    def step() -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16):
            loss = compiled(x).mean()
        return torch.autograd.grad(loss, parameters)[0]

    return step


def timer(step: timing.Step, device: str) -> timing.Timer:
    """On a GPU the host is left out, as its time would hide a slower kernel."""
    return timing.graph_timer(step, 5) if device == "cuda" else timing.wall_timer(step, device)


def main() -> None:
    parser = argparse.ArgumentParser(f"python -m {__spec__.name}", description=__doc__)
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=("cpu", "cuda"), default=default)
    add_out_argument(parser)
    arguments = parser.parse_args()
    device = arguments.device
    recorder = Recorder(arguments.out, device)
    for name, make in NETWORKS.items():
        torch.manual_seed(0)
        torch.compiler.reset()
        *models, x = make()
        steps = [training_step(model.to(device), x.to(device)) for model in models]
        wanted, found = (step() for step in steps)
        if (found - wanted).norm() > 0.05 * wanted.norm():
            raise SystemExit(f"{name}: the two networks have different gradients")
        timers = {"compile": timer(steps[0], device), "torchops": timer(steps[1], device)}
        recorder.add("compiled", name, timing.medians(timers, 41))
    report(recorder.rows)


if __name__ == "__main__":
    main()
