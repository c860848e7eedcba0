"""PyTorch's side of the race. It also exports the networks for the others."""

import argparse
import warnings

import torch
from networks import NETWORKS
from timing import report


def export(network: torch.nn.Module, image: torch.Tensor, training: bool, file: str) -> None:
    """For training the normalisations stay; for inference the exporter folds them into the convolutions."""
    mode = torch.onnx.TrainingMode.TRAINING if training else torch.onnx.TrainingMode.EVAL
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            network, (image,), file, dynamo=False, training=mode, do_constant_folding=not training, opset_version=20
        )


def race(network: torch.nn.Module, image: torch.Tensor, training: bool, job: str, steps: int) -> None:
    if job != "eager":
        layout = torch.channels_last if image.dim() == 4 else torch.channels_last_3d
        network, image = network.to(memory_format=layout), image.to(memory_format=layout)
    forward = torch.compile(network) if job == "compiled" else network
    if not training:
        with torch.inference_mode():
            return report(lambda: forward(image), steps)
    target = torch.rand(len(image), 1, *image.shape[2:]).round()
    adam = torch.optim.Adam(network.parameters(), fused=True)

    def step() -> None:
        adam.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(forward(image), target).backward()
        adam.step()

    return report(step, steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["eager", "channels-last", "compiled", "export"])
    parser.add_argument("--network", choices=NETWORKS)
    parser.add_argument("--shape", type=int, nargs="+")
    parser.add_argument("--mode", choices=["train", "infer"])
    parser.add_argument("--steps", type=int)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--file")
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(options.threads)
    training = options.mode == "train"
    network, image = NETWORKS[options.network]().train(training), torch.rand(options.shape)
    if options.job == "export":
        export(network, image, training, options.file)
        return print("{}")
    return race(network, image, training, options.job, options.steps)


if __name__ == "__main__":
    main()
