"""Trains a small convolutional network twice from one seed: with torch.nn, and with torchops.

The data is scikit-learn's copy of the UCI handwritten digits (E. Alpaydin and C. Kaynak).
"""

import statistics
import time

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn

import torchops

EPOCHS, BATCH = 20, 64


def stock_network() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 3, padding=1), nn.ReLU()),
        *(nn.Conv2d(32, 64, 3, padding=1), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(1024, 128), nn.GELU()),
        nn.Linear(128, 10),
    )


def fused_network() -> nn.Module:
    """The same, with each layer's bias moved into the step that follows it."""
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 3, padding=1, bias=False), torchops.nn.BiasAct(32, dim=1)),
        *(nn.Conv2d(32, 64, 3, padding=1, bias=False), torchops.nn.BiasAct(64, dim=1)),
        *(nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(1024, 128, bias=False), torchops.nn.BiasAct(128, dim=-1, act="gelu")),
        *(nn.Linear(128, 10, bias=False), torchops.nn.AddBias(10, dim=-1)),
    )


def initialise(network: nn.Module) -> None:
    for name, parameter in network.named_parameters():
        (nn.init.zeros_ if name.endswith("bias") else nn.init.kaiming_uniform_)(parameter)


def train(network: nn.Module, images: Tensor, labels: Tensor) -> tuple[float, float]:
    """Returns the mean loss over the last epoch, and the median seconds per step."""
    optimizer = torch.optim.Adam(network.parameters(), lr=2e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    seconds = []
    for _ in range(EPOCHS):
        losses = []
        for batch in torch.randperm(len(images)).to(images.device).split(BATCH):
            start = time.perf_counter()
            optimizer.zero_grad()
            loss = F.cross_entropy(network(images[batch]), labels[batch])
            loss.backward()
            optimizer.step()
            losses.append(loss.item())  # which waits for the GPU
            seconds.append(time.perf_counter() - start)
        schedule.step()
    return statistics.mean(losses), statistics.median(seconds)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    pixels, digits = load_digits(return_X_y=True)
    pixels = (pixels / 16).astype("float32").reshape(-1, 1, 8, 8)
    split = train_test_split(pixels, digits, test_size=0.25, random_state=0, stratify=digits)
    images, test_images, labels, test_labels = (torch.tensor(part, device=device) for part in split)

    print(f"{EPOCHS} epochs on {torch.cuda.get_device_name() if device == 'cuda' else 'the CPU'}")
    for name, network in (("torch.nn", stock_network()), ("torchops", fused_network())):
        torch.manual_seed(0)
        initialise(network)
        loss, seconds = train(network.to(device), images, labels)
        with torch.no_grad():
            accuracy = (network(test_images).argmax(1) == test_labels).float().mean().item()
        print(
            f"{name}  loss {loss:.5f}  test accuracy {accuracy:.1%}  {seconds * 1e3:.2f} ms a step"
        )


if __name__ == "__main__":
    main()
