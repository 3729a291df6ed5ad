"""Published networks with random weights, each with a batch, made on the default device."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import diffusers
import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers
from torch import Tensor, nn

T = TypeVar("T")


class Size(enum.Enum):
    GPU = enum.auto()
    CPU = enum.auto()  # a step takes two cores about a second
    TINY = enum.auto()  # for a smoke test

    def pick(self, gpu: T, cpu: T, tiny: T) -> T:
        return {Size.GPU: gpu, Size.CPU: cpu, Size.TINY: tiny}[self]


@dataclass(frozen=True)
class Task:
    name: str
    sizes: str
    model: nn.Module
    batch: tuple[Tensor, ...]
    loss: Callable[..., Tensor]  # of a model and the batch
    autocast: bool = True  # on a GPU


def image_loss(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(model(images), labels)


def token_loss(model: nn.Module, tokens: Tensor) -> Tensor:
    loss: Tensor = model(input_ids=tokens, labels=tokens, use_cache=False).loss
    return loss


def noise_loss(model: nn.Module, images: Tensor, *conditions: Tensor) -> Tensor:
    loss: Tensor = model(images, *conditions).sample.float().square().mean()
    return loss


def image_batch(count: int, side: int) -> tuple[Tensor, Tensor]:
    return torch.randn(count, 3, side, side), torch.randint(1000, (count,))


def convolutional(name: str, model: nn.Module, size: Size, count: int) -> Task:
    count, side = size.pick((count, 224), (count // 16, 128), (2, 32))
    images, labels = image_batch(count, side)
    model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    batch = images.contiguous(memory_format=torch.channels_last), labels
    return Task(name, f"{count}×{side}²", model, batch, image_loss)


def vgg16(size: Size) -> Task:
    if size is Size.TINY:
        features = torchvision.models.vgg.make_layers([8, "M", 8, "M"])
        model = nn.Sequential(features, nn.Flatten(), nn.Linear(8 * 8 * 8, 1000))
    else:
        model = torchvision.models.vgg16()
    return convolutional("VGG-16", model, size, size.pick(128, 64, 2))


def resnet50(size: Size) -> Task:
    if size is Size.TINY:
        block = torchvision.models.resnet.Bottleneck(32, 8)
        stem = nn.Conv2d(3, 32, 8, stride=8)
        model = nn.Sequential(stem, block, nn.Flatten(), nn.Linear(32 * 4 * 4, 1000))
    else:
        model = torchvision.models.resnet50()
    return convolutional("ResNet-50", model, size, 256)


def efficientnet(size: Size) -> Task:
    model = timm.create_model("test_efficientnet" if size is Size.TINY else "efficientnet_b0")
    return convolutional("EfficientNet-B0", model, size, 256)


def unet(size: Size) -> Task:
    widths: tuple[int, ...]
    count, side, widths = size.pick(
        (64, 64, (128, 256, 256, 512)), (4, 32, (64, 128, 128, 256)), (2, 8, (32, 32))
    )
    model = diffusers.UNet2DModel(
        sample_size=side,
        block_out_channels=widths,
        down_block_types=("DownBlock2D",) * (len(widths) - 1) + ("AttnDownBlock2D",),
        up_block_types=("AttnUpBlock2D",) + ("UpBlock2D",) * (len(widths) - 1),
    ).to(memory_format=torch.channels_last)
    images = torch.randn(count, 3, side, side).contiguous(memory_format=torch.channels_last)
    batch = images, torch.randint(1000, (count,))
    return Task("Diffusion U-Net", f"width {widths[0]}, {count}×{side}²", model, batch, noise_loss)


def convnext(size: Size) -> Task:
    name = "test_convnext" if size is Size.TINY else "convnext_tiny"
    return convolutional("ConvNeXt-T", timm.create_model(name, drop_path_rate=0.1), size, 128)


def vit(size: Size) -> Task:
    count, side, layers, heads = size.pick((128, 224, 12, 12), (4, 224, 4, 12), (2, 32, 2, 1))
    model = timm.create_model(
        "vit_base_patch16_224", img_size=side, depth=layers, num_heads=heads, embed_dim=64 * heads
    )
    sizes = f"{layers} layers, {count}×{side}²"
    return Task("ViT-B/16", sizes, model, image_batch(count, side), image_loss)


def dit(size: Size) -> Task:
    count, side, layers, heads = size.pick((64, 32, 12, 16), (4, 32, 4, 8), (2, 8, 2, 2))
    model = diffusers.DiTTransformer2DModel(heads, num_layers=layers, sample_size=side)
    batch = torch.randn(count, 4, side, side), *torch.randint(1000, (2, count))
    sizes = f"{layers} layers, {heads} heads, {count}×{side}²"
    return Task("DiT", sizes, model, batch, noise_loss)


def language(name: str, model: nn.Module, count: int, length: int, autocast: bool = True) -> Task:
    config: transformers.PretrainedConfig = model.config  # type: ignore[assignment]
    tokens = torch.randint(config.vocab_size, (count, length))
    sizes = f"{config.num_hidden_layers} layers, width {config.hidden_size}, {count}×{length}"
    return Task(name, sizes, model, (tokens,), token_loss, autocast)


def gpt2(size: Size) -> Task:
    config = transformers.GPT2Config(n_layer=size.pick(12, 4, 2))
    if size is Size.TINY:
        config.update({"n_head": 2, "n_embd": 64, "vocab_size": 256})
    model = transformers.GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"  # the default, which transformers otherwise warns of
    return language("GPT-2", model, *size.pick((16, 1024), (2, 128), (2, 16)))


def bert(size: Size) -> Task:
    config = transformers.BertConfig(num_hidden_layers=size.pick(12, 4, 2))
    if size is Size.TINY:
        config.update({"hidden_size": 48, "intermediate_size": 96, "vocab_size": 256})
    model = transformers.BertForMaskedLM(config)
    return language("BERT", model, *size.pick((32, 512), (2, 128), (2, 16)))


def decoder(name: str, config: transformers.PretrainedConfig, size: Size) -> Task:
    dtype = torch.bfloat16 if torch.get_default_device().type == "cuda" else torch.float32
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    return language(name, model, *size.pick((4, 2048), (2, 256), (2, 16)), autocast=False)


def qwen3(size: Size) -> Task:
    layers, width, words = size.pick((14, 1024, 151936), (4, 256, 151936), (2, 128, 256))
    config = transformers.Qwen3Config(
        vocab_size=words,
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=3 * width,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=width // 8,
    )
    return decoder("Qwen3", config, size)


def llama(size: Size) -> Task:
    layers, width, words = size.pick((16, 2048, 32000), (4, 256, 32000), (2, 128, 256))
    config = transformers.LlamaConfig(
        vocab_size=words,
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=4 * width,
        num_attention_heads=size.pick(32, 8, 8),
        num_key_value_heads=size.pick(8, 2, 2),
    )
    return decoder("Llama", config, size)


_VISION = resnet50, efficientnet, unet, convnext, vgg16, vit, dit
TASKS = {make.__name__: make for make in (*_VISION, llama, qwen3, gpt2, bert)}
