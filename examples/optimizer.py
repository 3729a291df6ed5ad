"""Two optimizers whose steps are formulas. Run it to see AdamW train as PyTorch's does."""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

import torchops

Group = dict[str, Any]


@torchops.elementwise
def adamw_step(
    p: Tensor,
    grad: Tensor,
    mean: Tensor,
    square: Tensor,
    step: int,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
) -> None:
    mean.lerp_(grad, 1 - beta1)
    square.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
    # Arithmetic on numbers runs in Python on each call, so a new step or rate compiles nothing.
    step_size, correction = lr / (1 - beta1**step), math.sqrt(1 - beta2**step)
    p *= 1 - lr * weight_decay
    p -= step_size * mean / (square.sqrt() / correction + eps)


@torchops.elementwise
def lion_step(
    p: Tensor,
    grad: Tensor,
    mean: Tensor,
    lr: float,
    beta1: float,
    beta2: float,
    weight_decay: float,
) -> None:
    p *= 1 - lr * weight_decay
    p -= lr * torch.sign(beta1 * mean + (1 - beta1) * grad)
    mean.lerp_(grad, 1 - beta2)


class FormulaOptimizer(torch.optim.Optimizer):
    """Hands each group's parameters to `update` as lists."""

    moments: tuple[str, ...]  # the names of each parameter's state tensors, which start as zeros

    def update(self, group: Group, steps: list[int], *lists: list[Tensor]) -> None:
        """`lists` are the parameters, their gradients, and then each moment."""
        raise NotImplementedError

    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                self._step_group(group)
        return loss

    def _step_group(self, group: Group) -> None:
        params = [p for p in group["params"] if p.grad is not None]
        states = [self.state[p] for p in params]
        for p, state in zip(params, states, strict=True):
            if not state:
                state.update({name: torch.zeros_like(p) for name in self.moments}, step=0)
        steps = [int(state["step"]) + 1 for state in states]  # PyTorch's checkpoints have tensors
        moments = [[state[name] for state in states] for name in self.moments]
        self.update(group, steps, params, [p.grad for p in params], *moments)
        for state, step in zip(states, steps, strict=True):
            state["step"] = step


class AdamW(FormulaOptimizer):
    """Loshchilov and Hutter, 2019."""

    moments = ("exp_avg", "exp_avg_sq")

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults)

    def update(self, group: Group, steps: list[int], *lists: list[Tensor]) -> None:
        numbers = (group["lr"], *group["betas"], group["eps"], group["weight_decay"])
        adamw_step.foreach(*lists, steps, *numbers)


class Lion(FormulaOptimizer):
    """Chen et al., 2023."""

    moments = ("exp_avg",)

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    def update(self, group: Group, steps: list[int], *lists: list[Tensor]) -> None:
        lion_step.foreach(*lists, group["lr"], *group["betas"], group["weight_decay"])


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    start = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 1)).to(device)
    x = torch.randn(512, 2, device=device)
    y = x.prod(1, keepdim=True).sin()

    kinds = {"torch.optim.AdamW": torch.optim.AdamW, "AdamW": AdamW, "Lion": Lion}
    for name, kind in kinds.items():
        model = copy.deepcopy(start)
        optimizer = kind(model.parameters(), lr=0.01)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 300)
        for _ in range(300):
            optimizer.zero_grad()
            loss = (model(x) - y).square().mean()
            loss.backward()
            optimizer.step()
            schedule.step()
        print(f"{name:18} loss {loss.item():.5f}")


if __name__ == "__main__":
    main()
