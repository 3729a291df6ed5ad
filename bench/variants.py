"""A model as it is run by eager PyTorch, torchops, torch.compile or Liger."""

import copy
import gc
import sys
import time
from unittest import mock

import torch
from torch import Tensor, nn

from bench import timing
from bench.networks import Task


class Variant:
    """One copy of a task's model. Between steps it holds its weights and nothing else."""

    def __init__(self, task: Task, model: nn.Module, sites: int | None = None) -> None:
        self.task, self.model, self.sites = task, model, sites
        self.device = task.batch[0].device.type

    def forward(self) -> Tensor:
        is_mixed = self.task.autocast and self.device == "cuda"
        with torch.autocast(self.device, torch.bfloat16, enabled=is_mixed):
            return self.task.loss(self.model, *self.task.batch)

    def step(self) -> Tensor | None:
        """Returns the first weight's gradient, which has come through every layer."""
        self.forward().backward()
        first = next(weight for weight in self.model.parameters() if weight.dim() > 1).grad
        self.model.zero_grad()
        return first

    def seeded_gradient(self) -> Tensor:
        torch.manual_seed(0)
        gradient = self.step()
        assert gradient is not None
        return gradient.float()

    def first_step(self) -> float:
        """The seconds that a step takes, with any wait for a compiler."""
        start = time.perf_counter()
        self.seeded_gradient().sum().item()
        seconds = time.perf_counter() - start
        torch.cuda.empty_cache()  # for the models in other processes
        return seconds

    def busy(self) -> float:
        """Microseconds for which the GPU works in a step. In the rest, it waits for the host."""
        return 1e6 * timing.busy_timer(self.step)()

    def memory(self) -> tuple[int, int]:
        """Bytes at the step's peak, as if this model were alone, and bytes saved by its forward."""
        own = (*self.model.parameters(), *self.model.buffers(), *self.task.batch)
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        loss = self.forward()
        # Saved-tensor hooks cannot count this: under them, recompute is switched off.
        saved = torch.cuda.memory_allocated() - before
        loss.backward()
        peak = torch.cuda.max_memory_allocated() - before + sum(tensor.nbytes for tensor in own)
        self.model.zero_grad()
        return peak, saved


class WithLiger(Variant):
    """With all of Liger's patches. Those of the model's Python module hold in its forward alone."""

    def __init__(self, task: Task, name: str) -> None:
        from liger_kernel import transformers as liger

        super().__init__(task, copy.deepcopy(task.model))
        self._globals = vars(sys.modules[type(task.model).__module__])
        with mock.patch.dict(self._globals):
            getattr(liger, f"apply_liger_kernel_to_{name}")(model=self.model)
            self._patched = dict(self._globals)

    def forward(self) -> Tensor:
        stock = dict(self._globals)
        self._globals.update(self._patched)
        try:
            return super().forward()
        finally:
            self._globals.update(stock)
