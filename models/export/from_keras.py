"""Exports a Keras model for training: BatchNormalization is kept, with its momentum. Needs TensorFlow and tf2onnx.

python from_keras.py model.keras model.onnx
"""

import argparse
import re
from pathlib import Path
from typing import Any
from unittest import mock

import keras
import onnx
import tensorflow as tf
import tf2onnx
import tf2onnx.optimizer


def fused_batch_norm(layer: Any, inputs: Any, training: Any = None, mask: Any = None) -> Any:
    """Keras writes the layer out as a product and a sum. Only TensorFlow's fused op becomes BatchNormalization."""
    rank, ones = len(inputs.shape), tf.ones_like(layer.moving_mean)
    gamma, beta = layer.gamma if layer.scale else ones, layer.beta if layer.center else 0 * ones
    moments = layer.moving_mean, layer.moving_variance
    axis = layer.axis % rank
    if rank not in (4, 5) or axis not in (1, rank - 1):
        return keras.ops.batch_normalization(inputs, *moments, axis, beta, gamma, layer.epsilon)
    spatial = "DHW"[5 - rank :]
    layout = f"NC{spatial}" if axis == 1 else f"N{spatial}C"
    # The op has no momentum, so that travels in its name.
    name = f"momentum_{layer.momentum:f}_"
    return tf.compat.v1.nn.fused_batch_norm(inputs, gamma, beta, *moments, layer.epsilon, layout, False, name)[0]


def embed_captures(graph: onnx.GraphProto, traced: Any) -> None:
    """tf2onnx makes inputs of the plain tensors that a layer holds, such as a Normalization's mean."""
    captured = {inner.name: outer for outer, inner in traced.graph.captures}
    for port in [port for port in graph.input if port.name in captured]:
        graph.input.remove(port)
        value = onnx.numpy_helper.from_array(captured[port.name].numpy())
        graph.node.insert(0, onnx.helper.make_node("Constant", [], [port.name], value=value))


def export(model: Any, path: Path | str) -> None:
    def forward(*inputs: Any) -> Any:
        # Keras wraps grouped convolutions in a compiled function, which tf2onnx cannot look into.
        with mock.patch.object(tf, "function", lambda body=None, **_: body or (lambda later: later)):
            return model(inputs[0] if len(inputs) == 1 else list(inputs), training=False)

    function = tf.function(forward)
    signature = [tf.TensorSpec(tensor.shape, tensor.dtype, tensor.name) for tensor in model.inputs]
    # This optimiser would fold each BatchNormalization into the convolution before it.
    optimizers = {name: each for name, each in tf2onnx.optimizer._optimizers.items() if name != "remove_back_to_back"}
    with (
        mock.patch.object(keras.layers.BatchNormalization, "call", fused_batch_norm),
        mock.patch.object(tf2onnx.optimizer, "_optimizers", optimizers),
    ):
        exported, _ = tf2onnx.convert.from_function(function, signature, opset=17)
    embed_captures(exported.graph, function.get_concrete_function(*signature))

    for node in exported.graph.node:
        if node.op_type == "BatchNormalization" and (momentum := re.search(r"momentum_([0-9.]+)_", node.name)):
            node.attribute.append(onnx.helper.make_attribute("momentum", float(momentum[1])))
    onnx.save(exported, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="a .keras or .h5 file")
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    export(keras.saving.load_model(arguments.model, compile=False), arguments.out)


if __name__ == "__main__":
    main()
