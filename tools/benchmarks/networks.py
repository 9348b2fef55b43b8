"""The models of torch_models.py, with random data."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional

NAMES = ["gpt2", "gpt-small", "resnet50", "resnet-small", "lora"]


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.inner, self.outer = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: torch.Tensor) -> Any:
        heads = self.inner(x).unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        query, key, value = heads
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.outer(mixed.transpose(1, 2).flatten(2))


class Residual(nn.Module):
    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.body = nn.Sequential(*layers)

    def forward(self, x: torch.Tensor) -> Any:
        return x + self.body(x)


class Gpt(nn.Module):
    def __init__(self, words: int, length: int, width: int, layers: int) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(words, width), nn.Embedding(length, width)
        for table in (self.words, self.places):
            nn.init.normal_(table.weight, std=0.02)
        blocks: list[nn.Module] = []
        for _ in range(layers):
            wide = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
            blocks.append(Residual(nn.LayerNorm(width), Attention(width), nn.Dropout(0.1)))
            blocks.append(Residual(nn.LayerNorm(width), *wide, nn.Dropout(0.1)))
        self.body = nn.Sequential(*blocks, nn.LayerNorm(width))

    def forward(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        logits = self.body(self.words(x) + self.places.weight) @ self.words.weight.T
        return functional.cross_entropy(logits.flatten(0, 1), y.flatten())


def convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            convolution(inputs, width, 1),
            nn.ReLU(inplace=True),
            convolution(width, width, 3, stride),
            nn.ReLU(inplace=True),
            convolution(width, 4 * width, 1),
        )
        fits = inputs == 4 * width and stride == 1
        self.skip = nn.Identity() if fits else convolution(inputs, 4 * width, 1, stride)

    def forward(self, x: torch.Tensor) -> Any:
        return (self.body(x) + self.skip(x)).relu_()


class ResNet(nn.Module):
    def __init__(self, width: int, depths: list[int], classes: int) -> None:
        super().__init__()
        layers = [convolution(3, width, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
        inputs = width
        for stage, depth in enumerate(depths):
            for block in range(depth):
                layers.append(Bottleneck(inputs, width << stage, 2 if stage and not block else 1))
                inputs = 4 * width << stage
        self.body, self.head = nn.Sequential(*layers), nn.Linear(inputs, classes)

    def forward(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(self.head(self.body(x).mean((2, 3))), y)


class Lora(nn.Module):
    """distilgpt2, frozen, with adapters on its attention."""

    def __init__(self) -> None:
        import peft
        import transformers

        super().__init__()
        base = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        self.model = peft.get_peft_model(base, peft.LoraConfig(fan_in_fan_out=True)).train()

    def forward(self, x: torch.Tensor, y: torch.Tensor) -> Any:
        return self.model(input_ids=x, labels=y).loss


def workload(name: str, samples: int) -> tuple[nn.Module, torch.Tensor, torch.Tensor]:
    if name == "lora":
        text = torch.randint(50257, (samples, 64))
        return Lora(), text, text.clone()
    if name.startswith("gpt"):
        words, length, width, layers = (
            (50304, 1024, 768, 12) if name == "gpt2" else (1024, 64, 256, 4)
        )
        text = torch.randint(words, (samples, length + 1))
        return (
            Gpt(words, length, width, layers),
            text[:, :-1].contiguous(),
            text[:, 1:].contiguous(),
        )
    size = (224, 64, [3, 4, 6, 3], 1000) if name == "resnet50" else (64, 16, [2, 2, 2], 10)
    edge, width, depths, classes = size
    images = torch.randn(samples, 3, edge, edge)
    return ResNet(width, depths, classes), images, torch.randint(classes, (samples,))
