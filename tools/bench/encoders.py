"""U-Nets of the blocks that today's encoders use. Each gives one channel of logits."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional

WIDTHS = [32, 64, 128, 256]
MakeBlock = Callable[[int], nn.Module]


def conv_norm(inputs: int, outputs: int, size: int = 1) -> nn.Module:
    """Pointwise, or with a size, depthwise."""
    convolution = nn.Conv2d(inputs, outputs, size, padding=size // 2, groups=inputs if size > 1 else 1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class InvertedResidual(nn.Module):
    """MobileNetV3's block, with squeeze and excitation."""

    def __init__(self, width: int) -> None:
        super().__init__()
        wide = 4 * width
        self.expand, self.filter = conv_norm(width, wide), conv_norm(wide, wide, 5)
        self.squeeze, self.excite = nn.Conv2d(wide, width, 1), nn.Conv2d(width, wide, 1)
        self.project = conv_norm(wide, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = functional.hardswish(self.filter(functional.hardswish(self.expand(x))))
        gate = self.excite(self.squeeze(functional.adaptive_avg_pool2d(y, 1)).relu())
        return x + self.project(y * functional.hardsigmoid(gate))


def perceptron(width: int) -> nn.Module:
    """On channels-last pixels."""
    return nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))


class ConvNeXt(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.filter, self.mix = nn.Conv2d(width, width, 7, padding=3, groups=width), perceptron(width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.mix(self.filter(x).movedim(1, 3)).movedim(3, 1)


class Transformer(nn.Module):
    """As in SegFormer: keys and values come from a map that is shrunk, to 8x8 for an image of 256x256."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = width // 32
        self.norm, self.mix = nn.LayerNorm(width), perceptron(width)
        self.shrink = nn.Conv2d(width, width, 512 // width, 512 // width)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))

    def by_heads(self, pixels: torch.Tensor) -> torch.Tensor:
        return pixels.reshape(len(pixels), -1, self.heads, 32).transpose(1, 2)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        pixels = x.movedim(1, 3)
        normal = self.norm(pixels)
        few = self.shrink(normal.movedim(3, 1)).movedim(1, 3)
        operands = map(self.by_heads, (self.query(normal), self.key(few), self.value(few)))
        mixed = functional.scaled_dot_product_attention(*operands)
        pixels = pixels + self.out(mixed.transpose(1, 2).reshape(pixels.shape))
        return (pixels + self.mix(pixels)).movedim(3, 1)


class ShuffleUnit(nn.Module):
    """ShuffleNetV2's: half of the channels pass by, and are then interleaved with the others."""

    def __init__(self, width: int) -> None:
        super().__init__()
        half = width // 2
        self.branch = nn.Sequential(
            conv_norm(half, half), nn.ReLU(), conv_norm(half, half, 3), conv_norm(half, half), nn.ReLU()
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        passing, working = x.chunk(2, dim=1)
        return torch.stack([passing, self.branch(working)], dim=2).reshape(x.shape)


class DiffusionBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.GroupNorm(8, width) for _ in range(2))
        self.convolutions = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in range(2))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = x
        for norm, convolution in zip(self.norms, self.convolutions, strict=True):
            y = convolution(functional.silu(norm(y)))
        return x + y


class BlockUNet(nn.Module):
    """A block at each of four levels below the image's size. Strides lead down, and bilinear resizing up."""

    def __init__(self, block: MakeBlock) -> None:
        super().__init__()
        steps = [nn.Conv2d(3, WIDTHS[0], 3, 2, 1), *(nn.Conv2d(a, b, 2, 2) for a, b in pairwise(WIDTHS))]
        self.encoder = nn.ModuleList(nn.Sequential(step, block(step.out_channels)) for step in steps)
        self.decoder = nn.ModuleList(
            nn.Sequential(nn.Conv2d(a + b, b, 1), block(b)) for a, b in pairwise(reversed(WIDTHS))
        )
        self.enlarge = nn.Upsample(scale_factor=2, mode="bilinear")
        self.head = nn.Conv2d(WIDTHS[0], 1, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        levels = [x := stage(x) for stage in self.encoder]
        for stage, skip in zip(self.decoder, reversed(levels[:-1]), strict=True):
            x = stage(torch.cat([skip, self.enlarge(x)], 1))
        return self.enlarge(self.head(x))


class VolumeUNet(nn.Module):
    """nnU-Net's plain 3-D network: instance normalisation, leaky ReLUs, and strides in place of pooling."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.ModuleList(self.stage(a, b, 1 if a == 1 else 2) for a, b in pairwise([1, *WIDTHS]))
        self.enlarge = nn.ModuleList(nn.ConvTranspose3d(a, b, 2, 2) for a, b in pairwise(reversed(WIDTHS)))
        self.decoder = nn.ModuleList(self.stage(2 * width, width, 1) for width in reversed(WIDTHS[:-1]))
        self.head = nn.Conv3d(WIDTHS[0], 1, 1)

    @staticmethod
    def stage(inputs: int, outputs: int, stride: int) -> nn.Module:
        layers: list[nn.Module] = []
        for channels, step in ((inputs, stride), (outputs, 1)):
            layers += [nn.Conv3d(channels, outputs, 3, step, 1), nn.InstanceNorm3d(outputs, affine=True)]
            layers.append(nn.LeakyReLU(inplace=True))
        return nn.Sequential(*layers)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        levels = [x := stage(x) for stage in self.encoder]
        for enlarge, stage, skip in zip(self.enlarge, self.decoder, reversed(levels[:-1]), strict=True):
            x = stage(torch.cat([skip, enlarge(x)], 1))
        return self.head(x)


ENCODERS: dict[str, Callable[[], nn.Module]] = {
    "mobile": lambda: BlockUNet(InvertedResidual),
    "convnext": lambda: BlockUNet(ConvNeXt),
    "transformer": lambda: BlockUNet(Transformer),
    "shuffle": lambda: BlockUNet(lambda width: nn.Sequential(ShuffleUnit(width), ShuffleUnit(width))),
    "diffusion": lambda: BlockUNet(DiffusionBlock),
    "nnunet": VolumeUNet,
}
