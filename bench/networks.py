"""Published networks with random weights, each with a batch, made on the default device."""

from collections.abc import Callable
from dataclasses import dataclass

import diffusers
import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers
from torch import Tensor, nn


@dataclass(frozen=True)
class Task:
    title: str
    model: nn.Module
    batch: tuple[Tensor, ...]
    loss: Callable[..., Tensor]  # of a model and the batch
    autocast: bool = True


def image_loss(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(model(images), labels)


def token_loss(model: nn.Module, tokens: Tensor) -> Tensor:
    loss: Tensor = model(input_ids=tokens, labels=tokens, use_cache=False).loss
    return loss


def noise_loss(model: nn.Module, images: Tensor, times: Tensor) -> Tensor:
    loss: Tensor = model(images, times).sample.float().square().mean()
    return loss


def image_batch(small: bool, count: int = 128) -> tuple[Tensor, Tensor]:
    count, side = (2, 32) if small else (count, 224)
    return torch.randn(count, 3, side, side), torch.randint(1000, (count,))


def convolutional(name: str, model: nn.Module, small: bool, count: int = 128) -> Task:
    images, labels = image_batch(small, count)
    model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    batch = images.contiguous(memory_format=torch.channels_last), labels
    return Task(f"{name}, batch {len(images)}, channels_last", model, batch, image_loss)


def vgg16(small: bool) -> Task:
    if small:
        features = torchvision.models.vgg.make_layers([8, "M", 8, "M"])
        model = nn.Sequential(features, nn.Flatten(), nn.Linear(8 * 8 * 8, 1000))
    else:
        model = torchvision.models.vgg16()
    return convolutional("VGG-16", model, small)


def resnet50(small: bool) -> Task:
    if small:
        block = torchvision.models.resnet.Bottleneck(32, 8)
        stem = nn.Conv2d(3, 32, 8, stride=8)
        model = nn.Sequential(stem, block, nn.Flatten(), nn.Linear(32 * 4 * 4, 1000))
    else:
        model = torchvision.models.resnet50()
    return convolutional("ResNet-50", model, small, 256)


def efficientnet(small: bool) -> Task:
    model = timm.create_model("test_efficientnet" if small else "efficientnet_b0")
    return convolutional("EfficientNet-B0", model, small, 256)


def unet(small: bool) -> Task:
    count, side, widths = (2, 8, (32, 32)) if small else (64, 64, (128, 256, 256, 512))
    model = diffusers.UNet2DModel(
        sample_size=side,
        block_out_channels=widths,
        down_block_types=("DownBlock2D",) * (len(widths) - 1) + ("AttnDownBlock2D",),
        up_block_types=("AttnUpBlock2D",) + ("UpBlock2D",) * (len(widths) - 1),
    ).to(memory_format=torch.channels_last)
    images = torch.randn(count, 3, side, side).contiguous(memory_format=torch.channels_last)
    batch = images, torch.randint(1000, (count,))
    return Task(f"Diffusion U-Net, batch {count}, channels_last", model, batch, noise_loss)


def vit(small: bool) -> Task:
    if small:
        model = torchvision.models.VisionTransformer(
            image_size=32, patch_size=16, num_layers=2, num_heads=2, hidden_dim=64, mlp_dim=256
        )
    else:
        model = torchvision.models.vit_b_16()
    model.heads.head.reset_parameters()  # it starts at zero, and so would every gradient below it
    batch = image_batch(small)
    return Task(f"ViT-B/16, batch {len(batch[0])}", model, batch, image_loss)


def gpt2(small: bool) -> Task:
    config = transformers.GPT2Config()
    if small:
        config.update({"n_layer": 2, "n_head": 2, "n_embd": 64, "vocab_size": 256})
    count, length = (2, 16) if small else (16, 1024)
    model = transformers.GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"  # the default, which transformers otherwise warns of
    tokens = torch.randint(config.vocab_size, (count, length))
    return Task(f"GPT-2 small, {count}×{length}", model, (tokens,), token_loss)


def llama(small: bool) -> Task:
    layers, width, count, length = (2, 128, 2, 16) if small else (16, 2048, 4, 2048)
    config = transformers.LlamaConfig(
        vocab_size=256 if small else 32000,
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=4 * width,
        num_attention_heads=32,
        num_key_value_heads=8,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    tokens = torch.randint(config.vocab_size, (count, length))
    title = f"Llama, {layers} layers, {width}/{4 * width}, {count}×{length}"
    return Task(title, model, (tokens,), token_loss, autocast=False)


TASKS = {make.__name__: make for make in (vgg16, gpt2, llama, resnet50, efficientnet, unet, vit)}
