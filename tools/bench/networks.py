"""The networks of the race, in PyTorch. Each gives one channel of logits."""

from collections.abc import Callable
from itertools import pairwise

import torch
from encoders import ENCODERS
from torch import nn

Block = Callable[[int, int], nn.Module]


class UNet(nn.Module):
    """Max pooling on the way down, transposed convolutions on the way up."""

    def __init__(self, block: Block, channels: int, widths: list[int], dimensions: int = 2) -> None:
        super().__init__()
        transposed = nn.ConvTranspose2d if dimensions == 2 else nn.ConvTranspose3d
        self.pool = nn.MaxPool2d(2) if dimensions == 2 else nn.MaxPool3d(2)
        self.encoder = nn.ModuleList(block(a, b) for a, b in pairwise([channels, *widths]))
        self.enlarge = nn.ModuleList(transposed(a, b, 2, 2) for a, b in pairwise(reversed(widths)))
        self.decoder = nn.ModuleList(block(2 * width, width) for width in reversed(widths[:-1]))
        self.head = (nn.Conv2d if dimensions == 2 else nn.Conv3d)(widths[0], 1, 1)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        levels = [self.encoder[0](image)]
        for block in self.encoder[1:]:
            levels.append(block(self.pool(levels[-1])))
        x = levels.pop()
        for enlarge, block in zip(self.enlarge, self.decoder, strict=True):
            x = block(torch.cat([levels.pop(), enlarge(x)], 1))
        return self.head(x)


def normalized(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


def batch_norm_block(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(normalized(inputs, outputs), nn.ReLU(True), normalized(outputs, outputs), nn.ReLU(True))


def keras_block(inputs: int, outputs: int) -> nn.Module:
    """As Keras U-Nets are usually written: biases, and no normalisation."""
    first, second = nn.Conv2d(inputs, outputs, 3, padding=1), nn.Conv2d(outputs, outputs, 3, padding=1)
    for layer in (first, second):
        # Without it the signal fades to denormal numbers, which would slow the peers down.
        nn.init.kaiming_normal_(layer.weight)
    return nn.Sequential(first, nn.ReLU(True), second, nn.ReLU(True))


def volume_block(inputs: int, outputs: int) -> nn.Module:
    def half(channels: int) -> list[nn.Module]:
        return [nn.Conv3d(channels, outputs, 3, padding=1, bias=False), nn.BatchNorm3d(outputs), nn.ReLU(True)]

    return nn.Sequential(*half(inputs), *half(outputs))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(normalized(inputs, outputs, 3, stride), nn.ReLU(True), normalized(outputs, outputs))
        self.shortcut = normalized(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.body(x) + self.shortcut(x))


class ResNetUNet(nn.Module):
    """A ResNet-18 encoder, and a decoder that enlarges by the nearest neighbour."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(normalized(3, 64, 7, 2), nn.ReLU(True))
        self.pool = nn.MaxPool2d(3, 2, 1)
        self.stages = nn.ModuleList(
            nn.Sequential(Residual(a, b), Residual(b, b)) for a, b in pairwise([64, 64, 128, 256, 512])
        )
        self.enlarge = nn.Upsample(scale_factor=2)
        joined = [(512 + 256, 256), (256 + 128, 128), (128 + 64, 64), (64 + 64, 32)]
        self.decoder = nn.ModuleList(batch_norm_block(a, b) for a, b in joined)
        self.head = nn.Sequential(batch_norm_block(32, 16), nn.Conv2d(16, 1, 3, padding=1))

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        levels = [self.stem(image)]
        x = self.pool(levels[0])
        for stage in self.stages:
            levels.append(x := stage(x))
        x = levels.pop()
        for block in self.decoder:
            x = block(torch.cat([self.enlarge(x), levels.pop()], 1))
        return self.head(self.enlarge(x))


NETWORKS: dict[str, Callable[[], nn.Module]] = {
    "unet": lambda: UNet(batch_norm_block, 1, [32, 64, 128, 256, 512]),
    "resnet": ResNetUNet,
    "volume": lambda: UNet(volume_block, 1, [16, 32, 64, 128], dimensions=3),
    "keras": lambda: UNet(keras_block, 3, [32, 64, 128, 256, 512, 1024]),
    **ENCODERS,
}
