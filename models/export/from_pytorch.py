"""Exports a PyTorch model for training: BatchNorm and Dropout are kept, and the batch and the sizes left free.

python from_pytorch.py my_package.my_module:make_model model.onnx --shape 3 256 256 [--weights state.pt]
"""

import argparse
import copy
import importlib
import sys
from pathlib import Path

import onnx
import torch


def export(model: torch.nn.Module, example: torch.Tensor, path: Path | str, free_sizes: bool = True) -> None:
    """`example` is one batch, channels first. The model itself is left as it is."""
    # In training mode the trace would move BatchNorm's statistics, but only in training mode is Dropout traced.
    model = copy.deepcopy(model).eval()
    for layer in model.modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.train()
    free_axes = [0, *range(2, example.dim())] if free_sizes else [0]
    torch.onnx.export(
        model,
        (example,),
        path,
        dynamo=False,
        opset_version=17,
        training=torch.onnx.TrainingMode.PRESERVE,
        do_constant_folding=False,
        input_names=["input"],
        output_names=["output"],
        dynamic_axes={name: {axis: f"{name}_{axis}" for axis in free_axes} for name in ("input", "output")},
    )
    # Without its training_mode input, Dropout does nothing in other runtimes.
    exported = onnx.load(path)
    for node in exported.graph.node:
        if node.op_type == "Dropout":
            del node.input[2:]
    # As the dynamo exporter does, so that parameters train wherever they are used.
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for tensor in exported.graph.initializer:
        if tensor.name in parameters:
            info = onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, list(tensor.dims))
            info.metadata_props.add(key="pkg.torch.export.graph_signature.InputSpec.kind", value="PARAMETER")
            exported.graph.value_info.append(info)
    onnx.save(exported, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("factory", help="MODULE:NAME of a class or function that makes the model with no arguments")
    parser.add_argument("out", type=Path)
    parser.add_argument("--shape", type=int, nargs="+", required=True, help="of one sample, channels first")
    parser.add_argument("--weights", type=Path, help="a state_dict written by torch.save")
    parser.add_argument("--fixed-size", action="store_true", help="for a model that fails to export with free sizes")
    arguments = parser.parse_args()
    module, _, name = arguments.factory.partition(":")
    if not name:
        parser.error("name the model as MODULE:NAME")
    sys.path.insert(0, "")
    model = getattr(importlib.import_module(module), name)()
    if arguments.weights:
        model.load_state_dict(torch.load(arguments.weights, map_location="cpu", weights_only=True))
    export(model, torch.zeros(2, *arguments.shape), arguments.out, free_sizes=not arguments.fixed_size)


if __name__ == "__main__":
    main()
