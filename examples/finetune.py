"""Fine-tunes the pretrained DistilGPT2 twice from one seed: as it comes, and after torchops.fuse.

The text is this project's README. The exit status is 1 if the two loss curves part.
"""

import copy
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import torchops

MODEL = "distilbert/distilgpt2"
TEXT = Path(__file__).resolve().parents[1] / "README.md"
STEPS, BATCH, LENGTH = 10, 2, 32
TOLERANCE = 1e-4  # on the loss, in nats a token


def sample_batches(tokens: Tensor) -> Tensor:
    """Random windows of the text, of shape [STEPS, BATCH, LENGTH]."""
    windows = tokens.unfold(0, LENGTH, 1)
    generator = torch.Generator().manual_seed(0)
    return windows[torch.randint(len(windows), (STEPS, BATCH), generator=generator)]


def fine_tune(model: nn.Module, batches: Tensor) -> Tensor:
    """Returns the loss of each step."""
    torch.manual_seed(0)  # both runs draw the same dropout masks
    model.train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    losses = []
    for batch in batches:
        loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokens = tokenizer(TEXT.read_text(encoding="utf-8"), verbose=False).input_ids
    batches = sample_batches(torch.tensor(tokens)).to(device)

    stock = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    stock.loss_type = "ForCausalLM"  # the default, which transformers otherwise warns of
    fused = copy.deepcopy(stock.to(device))
    report = torchops.fuse(fused, recompute=True)
    print(report)
    if not report.fused:
        raise SystemExit("Nothing was fused, so there is nothing to compare")

    print(f"\n{STEPS} steps on {torch.cuda.get_device_name() if device == 'cuda' else 'the CPU'}")
    stock_losses, fused_losses = fine_tune(stock, batches), fine_tune(fused, batches)
    gaps = (stock_losses - fused_losses).abs()
    print("step     stock     fused      gap")
    for i in range(STEPS):
        print(f"{i + 1:4}  {stock_losses[i]:8.6f}  {fused_losses[i]:8.6f}  {gaps[i]:.1e}")
    print(f"Largest gap: {gaps.max():.1e} (allowed: {TOLERANCE:.0e})")
    if not (gaps <= TOLERANCE).all():  # which a NaN fails too
        raise SystemExit("The loss curves disagree")


if __name__ == "__main__":
    main()
