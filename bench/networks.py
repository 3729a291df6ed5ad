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


def noise_loss(model: nn.Module, images: Tensor, *conditions: Tensor) -> Tensor:
    loss: Tensor = model(images, *conditions).sample.float().square().mean()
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


def convnext(small: bool) -> Task:
    model = timm.create_model("test_convnext" if small else "convnext_tiny", drop_path_rate=0.1)
    return convolutional("ConvNeXt-T", model, small)


def vit(small: bool) -> Task:
    sizes = {"img_size": 32, "depth": 2, "num_heads": 2, "embed_dim": 64} if small else {}
    model = timm.create_model("vit_base_patch16_224", **sizes)
    batch = image_batch(small)
    return Task(f"ViT-B/16, batch {len(batch[0])}", model, batch, image_loss)


def dit(small: bool) -> Task:
    count, side, layers, heads = (2, 8, 2, 2) if small else (64, 32, 12, 16)
    model = diffusers.DiTTransformer2DModel(heads, num_layers=layers, sample_size=side)
    batch = torch.randn(count, 4, side, side), *torch.randint(1000, (2, count))
    return Task(f"DiT, {layers} layers, batch {count}", model, batch, noise_loss)


def gpt2(small: bool) -> Task:
    config = transformers.GPT2Config()
    if small:
        config.update({"n_layer": 2, "n_head": 2, "n_embd": 64, "vocab_size": 256})
    count, length = (2, 16) if small else (16, 1024)
    model = transformers.GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"  # the default, which transformers otherwise warns of
    tokens = torch.randint(config.vocab_size, (count, length))
    return Task(f"GPT-2 small, {count}×{length}", model, (tokens,), token_loss)


def bert(small: bool) -> Task:
    config = transformers.BertConfig()
    if small:
        config.update({"num_hidden_layers": 2, "hidden_size": 48, "intermediate_size": 96})
        config.vocab_size = 256
    count, length = (2, 16) if small else (32, 512)
    tokens = torch.randint(config.vocab_size, (count, length))
    model = transformers.BertForMaskedLM(config)
    return Task(f"BERT base, {count}×{length}", model, (tokens,), token_loss)


def decoder(name: str, config: transformers.PretrainedConfig, small: bool) -> Task:
    count, length = (2, 16) if small else (4, 2048)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    tokens = torch.randint(config.vocab_size, (count, length))
    sizes = f"{config.num_hidden_layers} layers, {config.hidden_size}/{config.intermediate_size}"
    return Task(f"{name}, {sizes}, {count}×{length}", model, (tokens,), token_loss, autocast=False)


def qwen3(small: bool) -> Task:
    layers, width = (2, 128) if small else (14, 1024)
    config = transformers.Qwen3Config(
        vocab_size=256 if small else 151936,
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=3 * width,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=width // 8,
    )
    return decoder("Qwen3", config, small)


def llama(small: bool) -> Task:
    layers, width = (2, 128) if small else (16, 2048)
    config = transformers.LlamaConfig(
        vocab_size=256 if small else 32000,
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=4 * width,
        num_attention_heads=32,
        num_key_value_heads=8,
    )
    return decoder("Llama", config, small)


_VISION = vgg16, resnet50, efficientnet, convnext, unet, vit, dit
TASKS = {make.__name__: make for make in (*_VISION, gpt2, bert, llama, qwen3)}
