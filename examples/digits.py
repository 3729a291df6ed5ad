"""Trains torchvision's MobileNetV2 twice from one seed: as it is, and after `torchops.fuse`.

The data is scikit-learn's copy of the UCI handwritten digits (E. Alpaydin and C. Kaynak), enlarged.
"""

import copy
import itertools
import statistics
import time

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from torchvision.models import mobilenet_v2

import torchops

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    SIDE, BATCH, STEPS = 64, 32, 150
else:  # `fuse` gains only where the GPU is kept busy, so a batch takes up to a third of its memory.
    SIDE, BATCH, STEPS = 224, min(512, torch.cuda.mem_get_info()[0] // (140 * 2**20)), 150


def as_images(pixels: Tensor) -> Tensor:
    images = F.interpolate(pixels.view(-1, 1, 8, 8) / 16, SIDE, mode="bilinear")
    return images.expand(-1, 3, -1, -1).contiguous(memory_format=torch.channels_last)


class Run:
    """One network in training, with the loss and the seconds of each step."""

    def __init__(self, network: nn.Module) -> None:
        self.network = network
        self.optimizer = torch.optim.AdamW(network.parameters(), fused=True)
        self.schedule = torch.optim.lr_scheduler.OneCycleLR(
            self.optimizer, 3e-3, STEPS, pct_start=0.15
        )
        self.losses: list[float] = []
        self.seconds: list[float] = []

    def logits(self, images: Tensor) -> Tensor:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
            return self.network(images).float()  # type: ignore[no-any-return]

    def step(self, images: Tensor, labels: Tensor) -> None:
        torch.manual_seed(len(self.losses))  # so that both networks drop the same units
        start = time.perf_counter()
        loss = F.cross_entropy(self.logits(images), labels)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.schedule.step()
        self.losses.append(loss.item())  # which waits for the GPU
        self.seconds.append(time.perf_counter() - start)

    def saved_bytes(self, images: Tensor) -> int:
        """The memory that a forward keeps for its backward, which is most of a step's."""
        sizes = {}

        def note(x: Tensor) -> Tensor:
            sizes[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
            return x.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            self.logits(images)
        return sum(sizes.values())

    @torch.no_grad()
    def accuracy(self, pixels: Tensor, labels: Tensor) -> float:
        self.network.eval()
        logits = torch.cat([self.logits(as_images(part)) for part in pixels.split(BATCH)])
        return (logits.argmax(1) == labels).float().mean().item()


def main() -> None:
    pixels, digits = load_digits(return_X_y=True)
    split = train_test_split(pixels.astype("float32"), digits, random_state=0, stratify=digits)
    pixels, test_pixels, labels, test_labels = (torch.tensor(x, device=DEVICE) for x in split)

    torch.manual_seed(0)
    stock = mobilenet_v2(num_classes=10).to(DEVICE, memory_format=torch.channels_last)
    fused = copy.deepcopy(stock)
    report = torchops.fuse(fused)  # This is the only difference.
    runs = {"stock": Run(stock), "fused": Run(fused)}

    where = torch.cuda.get_device_name() if DEVICE == "cuda" else "the CPU"
    print(f"MobileNetV2, {STEPS} steps of {BATCH} images of {SIDE}×{SIDE}, on {where}")
    epochs = (torch.randperm(len(labels)) for _ in range(STEPS * BATCH // len(labels) + 1))
    for batch in itertools.islice(torch.cat([*epochs]).to(DEVICE).split(BATCH), STEPS):
        images = as_images(pixels[batch])
        for run in runs.values():  # in turns, so that a drift in the machine's speed hits both
            run.step(images, labels[batch])

    print(f"{sum(site.runs > 0 for site in report.sites)} sites ran fused kernels\n")
    print("       last loss  test accuracy  median step  first step  saved for backward")
    figures = {}
    for name, run in runs.items():
        figures[name] = step, saved = statistics.median(run.seconds), run.saved_bytes(images)
        loss, accuracy = statistics.mean(run.losses[-10:]), run.accuracy(test_pixels, test_labels)
        print(
            f"{name}  {loss:9.4f}  {accuracy:13.1%}  {1e3 * step:8.1f} ms  {run.seconds[0]:8.1f} s"
            f"  {saved / 2**20:14,.0f} MiB"
        )
    speed, memory = (a / b for a, b in zip(figures["stock"], figures["fused"], strict=True))
    print(f"\nFused, a step is {speed:.2f}× as fast, and keeps {1 - 1 / memory:.0%} less memory.")


if __name__ == "__main__":
    main()
