"""Exports a PyTorch model for training: BatchNorm, dropout and frozen layers are kept, and batch and sizes left free.

python from_pytorch.py my_package.my_module:make_model model.onnx --shape 3 256 256 [--weights state.pt]
"""

import argparse
import copy
import importlib
import sys
from pathlib import Path

import onnx
import torch


class _WholeDropout(torch.nn.Module):
    """Drops whole channels or samples. Other runtimes pass a Dropout by, and so multiply by ones."""

    def __init__(self, rate: float, kept_axes: int) -> None:
        super().__init__()
        self.rate, self.kept_axes = rate, kept_axes

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        ones = torch.ones([x.shape[axis] if axis < self.kept_axes else 1 for axis in range(x.dim())])
        return x * torch.nn.functional.dropout(ones, self.rate, training=True)


def _traceable(layer: torch.nn.Module) -> torch.nn.Module:
    """In training mode the trace would move BatchNorm's statistics, but only in training mode is dropout traced."""
    kind = type(layer).__name__
    if isinstance(layer, torch.nn.Dropout):
        return layer.train()
    if isinstance(layer, torch.nn.Dropout1d | torch.nn.Dropout2d | torch.nn.Dropout3d):
        return _WholeDropout(layer.p, 2)
    if kind == "StochasticDepth" and hasattr(layer, "mode"):  # torchvision's
        return _WholeDropout(layer.p, 1 if layer.mode == "row" else 0)
    if kind == "DropPath" and hasattr(layer, "drop_prob"):  # timm's and MONAI's
        if layer.drop_prob and not getattr(layer, "scale_by_keep", True):
            raise ValueError("a DropPath with scale_by_keep=False cannot be exported. Set it to True.")
        return _WholeDropout(layer.drop_prob, 1) if layer.drop_prob else layer
    for name, child in layer.named_children():
        setattr(layer, name, _traceable(child))
    return layer


def _output_count(outputs: object) -> int:
    if isinstance(outputs, dict):
        outputs = list(outputs.values())
    return sum(map(_output_count, outputs)) if isinstance(outputs, tuple | list) else int(outputs is not None)


def _tag_parameters(graph: onnx.GraphProto, model: torch.nn.Module) -> None:
    """As the dynamo exporter does, so that parameters train wherever they are used. Frozen ones become buffers."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    stored = {tensor.name: tensor for tensor in graph.initializer}
    # The exporter keeps one of several equal tensors, of which only some may be frozen.
    for node in [node for node in graph.node if node.op_type == "Identity" and node.input[0] in stored]:
        if node.output[0] in parameters and parameters[node.output[0]] is not parameters.get(node.input[0]):
            graph.initializer.append(stored[node.input[0]])
            graph.initializer[-1].name = node.output[0]
            graph.node.remove(node)
    for tensor in graph.initializer:
        if tensor.name in parameters:
            info = onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, list(tensor.dims))
            kind = "PARAMETER" if parameters[tensor.name].requires_grad else "BUFFER"
            info.metadata_props.add(key="pkg.torch.export.graph_signature.InputSpec.kind", value=kind)
            graph.value_info.append(info)


def export(
    model: torch.nn.Module, example: torch.Tensor | tuple[torch.Tensor, ...], path: Path | str, free_sizes: bool = True
) -> None:
    """`example` is one batch, channels first, or one for each input. The model itself is left as it is."""
    examples = example if isinstance(example, tuple) else (example,)
    model = _traceable(copy.deepcopy(model).eval())
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        outputs = _output_count(model(*examples))
    inputs = {"input" if i == 0 else f"input{i + 1}": one.dim() for i, one in enumerate(examples)}
    results = {"output" if i == 0 else f"output{i + 1}": examples[0].dim() for i in range(outputs)}
    torch.onnx.export(
        model,
        examples,
        path,
        dynamo=False,
        opset_version=17,
        training=torch.onnx.TrainingMode.PRESERVE,
        do_constant_folding=False,
        input_names=list(inputs),
        output_names=list(results),
        dynamic_axes={
            name: {axis: f"{name}_{axis}" for axis in range(rank) if axis == 0 or (free_sizes and axis > 1)}
            for name, rank in (inputs | results).items()
        },
    )
    # Without its training_mode input, Dropout does nothing in other runtimes.
    exported = onnx.load(path)
    for node in exported.graph.node:
        if node.op_type == "Dropout":
            del node.input[2:]
    _tag_parameters(exported.graph, model)
    # MONAI's loaders give a volume as X, Y, Z: the transpose of how it is stored.
    if examples[0].dim() == 5 and any(kind.__module__.startswith("monai.") for kind in type(model).__mro__):
        exported.metadata_props.add(key="ortrain.preparation", value="axes=xyz")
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
