"""Times PyTorch's training step of the network that `ortrain new unet` makes, channels-last and in mixed precision."""

import argparse
import json
import resource
import time

import torch
from torch import Tensor, nn
from torch.nn import functional


def stage(before: int, after: int) -> nn.Module:
    def unit(channels: int) -> list[nn.Module]:
        return [nn.Conv2d(channels, after, 3, padding=1, bias=False), nn.BatchNorm2d(after), nn.ReLU(inplace=True)]

    return nn.Sequential(*unit(before), *unit(after))


class Level(nn.Module):
    """One level of the U, with `depth` more below it."""

    def __init__(self, channels: int, filters: int, depth: int) -> None:
        super().__init__()
        self.encode = stage(channels, filters)
        self.below = nn.Sequential(
            nn.MaxPool2d(2),
            Level(filters, 2 * filters, depth - 1) if depth > 1 else stage(filters, 2 * filters),
            nn.ConvTranspose2d(2 * filters, filters, 2, stride=2),
        )
        self.decode = stage(2 * filters, filters)

    def forward(self, x: Tensor) -> Tensor:
        skip = self.encode(x)
        return self.decode(torch.cat((skip, self.below(skip)), dim=1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["eager", "compiled"])
    parser.add_argument("device", choices=["cuda", "cpu"])
    parser.add_argument("precision", choices=["bf16", "fp16"])
    parser.add_argument("size", type=int, nargs=3, help="samples, height and width")
    options = parser.parse_args()
    on_gpu = options.device == "cuda"
    torch.backends.cudnn.benchmark = True
    place = {"device": options.device, "memory_format": torch.channels_last}
    network = nn.Sequential(Level(1, 32, 4), nn.Conv2d(32, 1, 1)).to(**place)
    if options.mode == "compiled":
        network = torch.compile(network, backend="inductor" if on_gpu else "eager")
    images = torch.rand(options.size[0], 1, *options.size[1:]).to(**place)
    masks = images.round()
    optimizer = torch.optim.Adam(network.parameters(), fused=True)

    def seconds_for(steps: int) -> float:
        began = time.perf_counter()
        for _ in range(steps):
            optimizer.zero_grad()
            with torch.autocast(options.device, torch.bfloat16 if options.precision == "bf16" else torch.float16):
                loss = functional.binary_cross_entropy_with_logits(network(images), masks)
            loss.backward()
            optimizer.step()
        loss.item()
        return (time.perf_counter() - began) / steps

    seconds_for(3 if on_gpu else 1)
    if on_gpu:
        # What cuDNN's search for algorithms took is no part of a step.
        torch.cuda.empty_cache()
        seconds_for(1)
        torch.cuda.reset_peak_memory_stats()
    seconds = seconds_for(10 if on_gpu else 1)
    peak = torch.cuda.max_memory_allocated() if on_gpu else 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(json.dumps({"seconds": seconds, "bytes": peak}))


if __name__ == "__main__":
    main()
