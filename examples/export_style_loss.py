"""Exports a style-transfer loss on VGG-19's features, for `ortrain optimize`.

    python export_style_loss.py painting.jpg style_loss.onnx --weights vgg19.pth
    ortrain optimize style_loss.onnx photo.jpg --input content=photo.jpg --optimizer lbfgs --out styled.png

The graph takes `image` and `content`, of any one size, and gives a scalar. The painting's Gram matrices are constants
in it. `--weights` is the state dict of torchvision's vgg19; without it the weights are random, which serves for
`ortrain profile` but paints nothing.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

# The widths of the convolutions up to relu5_1, block by block.
BLOCKS = [[64] * 2, [128] * 2, [256] * 4, [512] * 4, [512]]
# Positions in torchvision's `features`: relu1_1 to relu5_1, and relu4_2.
STYLE_LAYERS = [1, 6, 11, 20, 29]
CONTENT_LAYER = 22


def vgg19_features() -> nn.Sequential:
    layers: list[nn.Module] = []
    channels = 3
    for widths in BLOCKS:
        for width in widths:
            layers += [nn.Conv2d(channels, width, 3, padding=1), nn.ReLU()]
            channels = width
        layers.append(nn.MaxPool2d(2))
    return nn.Sequential(*layers[:-1])


def gram(features: Tensor) -> Tensor:
    rows = features.flatten(2)
    return rows @ rows.transpose(1, 2) / (rows.shape[1] * rows.shape[2])


class StyleLoss(nn.Module):
    def __init__(self, features: nn.Sequential, painting: Tensor, style_weight: float) -> None:
        super().__init__()
        self.features = features
        self.style_weight = style_weight
        self.mean = torch.tensor([0.485, 0.456, 0.406]).view(1, 3, 1, 1)
        self.std = torch.tensor([0.229, 0.224, 0.225]).view(1, 3, 1, 1)
        with torch.no_grad():
            seen = self.activations(painting, STYLE_LAYERS[-1])
            self.grams = {layer: gram(seen[layer]) for layer in STYLE_LAYERS}

    def activations(self, image: Tensor, last: int) -> list[Tensor]:
        seen = [(image - self.mean) / self.std]
        for layer in list(self.features)[: last + 1]:
            seen.append(layer(seen[-1]))
        return seen[1:]

    def forward(self, image: Tensor, content: Tensor) -> Tensor:
        wanted = self.activations(content, CONTENT_LAYER)[-1]
        seen = self.activations(image, STYLE_LAYERS[-1])
        loss = (seen[CONTENT_LAYER] - wanted).square().mean()
        for layer, target in self.grams.items():
            loss = loss + self.style_weight * (gram(seen[layer]) - target).square().mean()
        return loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("painting", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--weights", type=Path)
    parser.add_argument("--style-weight", type=float, default=1e6)
    arguments = parser.parse_args()

    features = vgg19_features()
    if arguments.weights:
        stored = torch.load(arguments.weights, weights_only=True)
        features.load_state_dict({name: stored[f"features.{name}"] for name in features.state_dict()})
    pixels = np.array(Image.open(arguments.painting).convert("RGB"), np.float32) / 255
    loss = StyleLoss(features, torch.from_numpy(pixels).permute(2, 0, 1)[None], arguments.style_weight).eval()

    names = ["image", "content"]
    torch.onnx.export(
        loss,
        (torch.rand(1, 3, 64, 64), torch.rand(1, 3, 64, 64)),
        str(arguments.out),
        input_names=names,
        output_names=["loss"],
        dynamic_axes={name: {0: "batch", 2: "height", 3: "width"} for name in names},
        opset_version=17,
        dynamo=False,
    )


if __name__ == "__main__":
    main()
