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


class Run:
    """One network in training, with the loss and the seconds of each step."""

    def __init__(self, network: nn.Module, device: str) -> None:
        torch.manual_seed(0)
        for name, parameter in network.named_parameters():
            (nn.init.zeros_ if name.endswith("bias") else nn.init.kaiming_uniform_)(parameter)
        self.network = network.to(device)
        self.optimizer = torch.optim.Adam(network.parameters(), lr=2e-3)
        self.schedule = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, EPOCHS)
        self.losses: list[float] = []
        self.seconds: list[float] = []

    def step(self, images: Tensor, labels: Tensor) -> None:
        start = time.perf_counter()
        self.optimizer.zero_grad()
        loss = F.cross_entropy(self.network(images), labels)
        loss.backward()
        self.optimizer.step()
        self.losses.append(loss.item())  # which waits for the GPU
        self.seconds.append(time.perf_counter() - start)

    @torch.no_grad()
    def report(self, images: Tensor, labels: Tensor) -> str:
        """The last epoch's mean loss, the accuracy on these images, and the median step."""
        loss = statistics.mean(self.losses[-len(self.losses) // EPOCHS :])
        accuracy = (self.network(images).argmax(1) == labels).float().mean().item()
        milliseconds = 1e3 * statistics.median(self.seconds)
        return f"loss {loss:.5f}  test accuracy {accuracy:.1%}  {milliseconds:.2f} ms a step"


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    pixels, digits = load_digits(return_X_y=True)
    pixels = (pixels / 16).astype("float32").reshape(-1, 1, 8, 8)
    split = train_test_split(pixels, digits, test_size=0.25, random_state=0, stratify=digits)
    images, test_images, labels, test_labels = (torch.tensor(part, device=device) for part in split)

    print(f"{EPOCHS} epochs on {torch.cuda.get_device_name() if device == 'cuda' else 'the CPU'}")
    runs = {"torch.nn": Run(stock_network(), device), "torchops": Run(fused_network(), device)}
    for _ in range(EPOCHS):
        # The two take turns, so that a drift in the machine's speed hits both alike.
        for batch in torch.randperm(len(images)).to(device).split(BATCH):
            for run in runs.values():
                run.step(images[batch], labels[batch])
        for run in runs.values():
            run.schedule.step()
    for name, run in runs.items():
        print(f"{name}  {run.report(test_images, test_labels)}")


if __name__ == "__main__":
    main()
